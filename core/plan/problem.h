// What every product comes down to: a list of axes.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/short_list.h"
#include "plan/post_ops.h"
#include "plan/window.h"

namespace tilemul {

// Operands, as indices. The bias is added to C's finished sums, and so is never packed.
constexpr int A = 0, B = 1, C = 2, kBias = 3;

inline double real(Int x) { return static_cast<double>(x); }

enum class Role : std::uint8_t { batch, m, n, k };

// The role once A and B have changed places.
constexpr Role swapped_role(Role role) {
  return role == Role::m ? Role::n : role == Role::n ? Role::m : role;
}

// Whether the operand has axes of this role.
constexpr bool has(int operand, Role role) {
  return role != (operand == A ? Role::n : operand == B ? Role::m : Role::k);
}

struct Axis {
  Int extent;
  Int stride[4];    // in bytes
  Int cache_block;  // the extent within a cache block, which the plan chooses
  Role role;
  std::uint8_t tag;  // lets a caller find an axis again after a plan has reordered them
  // For each operand, 0 or else 1 + the index of its offsets in `Problem::tables`. With a table,
  // the stride is only a typical one, for the planner.
  std::uint8_t table[3] = {0, 0, 0};
  std::uint8_t window = 0;  // or 1 + the index of the axis of `Problem::window` that it moves along

  Int cache_blocks() const { return ceil_div(extent, cache_block); }
  bool is_cut() const { return cache_block < extent; }
  bool has_table() const { return table[A] | table[B] | table[C]; }
};
constexpr int kMaxAxesWithTables = 4;  // of a problem that has any table
using Axes = ShortList<Axis>;
using OffsetTables = std::vector<std::vector<Int>>;  // in bytes; each starts with 0

struct Types {
  Format format[3];
  DType result = DType::float32;  // what the product is before it is cast to C's format
  bool conj[2] = {false, false};
  PostOps post_ops = {};
  bool keeps_subnormals = false;  // which rules out the bfloat16 dot-product instructions
  bool takes_maximum = false;     // of a window's elements, in place of a sum of products

  DType accumulator() const { return accumulator_of(result); }
};

// The steps of K that a dot-product instruction takes as one element. The axes count such K-packs.
struct KPack {
  Int size = 1;
  Int stride[2] = {0, 0};  // in A and B
};

struct Problem {
  Axes axes;
  KPack k_pack;
  Types types;
  std::shared_ptr<const OffsetTables> tables;
  std::shared_ptr<const Window> window;  // of the caller's first operand, in a convolution
  bool has_planes = false;               // see `as_three_products`
  bool no_output = false;                // C is empty
  bool no_terms = false;                 // the sum is empty: A and B are not read

  const Int* table_of(const Axis& axis, int operand) const {
    return axis.table[operand] ? (*tables)[axis.table[operand] - 1].data() : nullptr;
  }
  // Whether the steps of a K-pack lie apart in the operand.
  bool is_interleaved(int operand) const {
    return k_pack.size > 1 && operand != C &&
           k_pack.stride[operand] != size_of(types.format[operand].type);
  }
  // Of an element in the operand, or of a K-pack whose steps are adjacent.
  Int stored_bytes(int operand) const {
    const Int steps = operand == C || is_interleaved(operand) ? 1 : k_pack.size;
    return steps * size_of(types.format[operand].type);
  }
  Int extent_of(Role role) const;
  double terms() const;
  double flops() const;
  Problem swapped() const;  // B times A
  std::string key() const;  // equal for problems that plan alike
};

// Gives the axes that are not summed their roles, sorts all by stride, and fuses neighbours. On
// entry it only matters whether a role is K. The axes of a window stay as they are.
void normalise(Axes& axes);

const char* name_of(Role role);

}  // namespace tilemul
