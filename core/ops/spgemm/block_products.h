// For SpGEMM's numeric phase: finds the products of two blocks that add to each block of the
// result, row by row as in Gustavson's algorithm.
#pragma once

#include "ops/spgemm/spgemm.h"

namespace tilemul {

// How many products of two blocks add to a result. These are upper bounds, and exact if the result
// has every nonzero block of a * b.
struct ProductCounts {
  Int all = 0, most_in_a_row = 0;
  Int longest_row = 0;  // of the result, in blocks
};
// Throws std::invalid_argument unless the three are cut into blocks that match.
void check_sides(const SpgemmProblem& problem, const BlockIndex& result);
ProductCounts count_products(const SpgemmProblem& problem, const BlockIndex& result);

// Whether the factors and the result all have the accumulator's type.
bool has_plain_types(const SpgemmProblem& problem);

// make_spgemm for single elements, or null if the problem has others or must convert them.
SharedOperation make_csr_spgemm(std::shared_ptr<const BlockIndex> index,
                                const SpgemmProblem& problem);
// make_spgemm on the small-block micro-kernels, or null if they cannot take the problem.
SharedOperation make_small_spgemm(std::shared_ptr<const BlockIndex> index,
                                  const SpgemmProblem& problem);

class ProductFinder {
 public:
  static Int scratch_bytes(const BlockIndex& result) {
    return round_up(result.side(1).blocks() * sizeof(std::uint32_t), 64);
  }

  ProductFinder(const BlockIndex& result, const SpgemmProblem& problem, char* scratch)
      : stored_(result.rows(false)),
        left_(problem.factors[A].rows()),
        right_(problem.factors[B].rows()),
        slots_(reinterpret_cast<std::uint32_t*>(scratch)) {}

  // For the result's entries from `first` to `end`, all in one block row. Goes through A's blocks
  // in that row from last to first. For each it calls enter(its block column), and then for each of
  // its products visit(position in A, position in B, the result's entry less `first`).
  template <class Enter, class Visit>
  void each_product(Int row, Int first, Int end, Enter enter, Visit visit) const {
    // Local copies, which no store can alias.
    const NarrowView made = stored_.columns.view(), columns = right_.columns.view();
    std::uint32_t* const slots = slots_;
    const Int count = end - first;
    for (Int i = 0; i < count; ++i)
      slots[small_number_at(made, first + i)] = static_cast<std::uint32_t>(i);
    for (Int entry = left_.starts[row + 1] - 1, top = left_.starts[row]; entry >= top; --entry) {
      const Int inner = left_.columns[entry], in_a = left_.position(entry);
      enter(inner);
      for (Int e = right_.starts[inner], last = right_.starts[inner + 1]; e < last; ++e) {
        // Slots are never cleared, so one counts only if it leads back to its column.
        const Int column = small_number_at(columns, e), slot = slots[column];
        if (slot < count && small_number_at(made, first + slot) == column)
          visit(in_a, right_.position(e), slot);
      }
    }
  }

 private:
  const BlockIndex::Rows &stored_, &left_, &right_;
  std::uint32_t* slots_;  // by block column: the result's entry there, less `first`
};

}  // namespace tilemul
