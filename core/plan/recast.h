// The same product, as a problem that cheaper kernels can take.
#pragma once

#include "kernels/kernels.h"
#include "plan/problem.h"

namespace tilemul {

// Real times complex as a real product, with the parts of a number as one more axis. It leaves out
// any conjugation, and takes only a real alpha and beta.
std::optional<Problem> as_real(const Problem& problem);

struct Grouped {
  Problem problem;
  GroupFamily kernels;
};
// For the fastest dot-product instruction that holds the operands, and whose group divides a K
// axis.
std::optional<Grouped> as_groups(const Problem& problem, const Isa& target);

}  // namespace tilemul
