// The one form that every product takes: a list of axes.
#pragma once

#include <string>

#include "base/short_list.h"

namespace tilemul {

// Operands, as indices.
constexpr int A = 0, B = 1, C = 2;

enum class Role : std::uint8_t { batch, m, n, k };

constexpr bool has(int operand, Role role) {
  return role != (operand == A ? Role::n : operand == B ? Role::m : Role::k);
}

struct Axis {
  Int extent;
  Int stride[3];  // in bytes
  Int tile;       // the extent within a box, which the plan chooses
  Role role;
  std::uint8_t tag;  // lets a caller find an axis again after a plan has reordered them
};
using Axes = ShortList<Axis>;

struct Types {
  Format format[3];
  DType result = DType::float32;  // what the product is before it is cast to C's format
  bool conj[2] = {false, false};

  DType accumulator() const { return accumulator_of(result); }
  // Whether the operand's bits are the accumulator's, or those of a half that kernels widen.
  bool is_plain(int operand) const;
  bool is_widened(int operand) const;
};

struct Problem {
  Axes axes;
  Types types;
  bool no_output = false;  // C is empty
  bool no_terms = false;   // the sum is empty: A and B are not read

  Int extent_of(Role role) const;
  double terms() const;
  double flops() const;
  Problem swapped() const;  // B times A
  std::string key() const;  // equal for problems that plan alike
};

// Drops nothing: gives roles, sorts by stride and fuses. On entry, the role is k or anything else.
void normalise(Axes& axes);

const char* name_of(Role role);

}  // namespace tilemul
