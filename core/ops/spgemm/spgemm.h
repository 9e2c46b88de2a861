// SpGEMM: sparse times sparse. The symbolic phase finds the result's nonzero blocks from the
// factors' indices, and the numeric phase computes them.
#pragma once

#include "base/operation.h"
#include "operand/block_index.h"

namespace tilemul {

// A factor of the product: a matrix or its transpose.
struct SparseFactor {
  std::shared_ptr<const BlockIndex> index;
  bool transposed;

  const BlockIndex::Rows& rows() const { return index->rows(transposed); }
  Side side(int axis) const { return index->side(axis ^ transposed); }
};

// About how many products of two blocks a * b has, by a sample of a's.
double expected_products(const SparseFactor& a, const SparseFactor& b);

// Of the blocks within a block row. SciPy has the order in which the products meet them for BSR,
// and its reverse for CSR.
enum class BlockOrder { sorted, as_met, reversed };

// The nonzero blocks of a * b, in parts that follow each other.
std::vector<Pattern> pattern_of_product(const SparseFactor& a, const SparseFactor& b,
                                        BlockOrder order, int threads);

struct SpgemmProblem {
  SparseFactor factors[2];
  Int value_strides[3][3] = {};  // by operand; block, row, column, as stored
  Types types;
  bool has_all_blocks = false;  // whether the result is known to list every block of a * b
  bool* has_zeros = nullptr;  // if given, a product of single elements says whether any sum is zero

  // To the next row (0) or column of a block, as the product sees it.
  Int stride(int operand, int axis) const {
    return value_strides[operand][1 + (axis ^ (operand != C && factors[operand].transposed))];
  }
  Int index_bytes() const { return factors[A].index->bytes() + factors[B].index->bytes(); }
};

// Computes the blocks that `index` lists, and clears what ragged ones hold beyond the matrix. The
// inputs are the values of both factors.
SharedOperation make_spgemm(std::shared_ptr<const BlockIndex> index, const SpgemmProblem& problem);

}  // namespace tilemul
