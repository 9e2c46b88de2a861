// Products by their definition, and the comparison of the library's with them.
#pragma once

#include <array>
#include <functional>

#include "array.h"

struct Labelled {
  std::string labels;
  Sizes extents;
  Numbers values;
};

// The sum, term by term. An extent of 1 broadcasts.
Numbers contract(const Labelled& a, const Labelled& b, const std::string& labels,
                 const Sizes& extents);

// Calls `multiply` with random alpha and beta, and expects alpha * product + beta * c in c.
void expect_scaled(const Array& c, const Numbers& product,
                   const std::function<void(Number alpha, Number beta)>& multiply);

// The same for every candidate of a plan, which it then destroys.
void expect_candidates(tilemul_plan* plan, const Array& a, const Array& b, const Array& c,
                       const Numbers& product);

// `labels` is like "ij,jk,ik".
std::array<std::string, 3> split(const std::string& labels);
tilemul_plan* plan_contraction(const std::string& labels, const Array& a, const Array& b,
                               const Array& c);
Numbers contract(const std::string& labels, const Array& a, const Array& b, const Array& c);
void expect_contraction(const std::string& labels, const Array& a, const Array& b, const Array& c);
