// Lowers a row-wise problem to passes: calls of row kernels, over one block of rows after another.
#pragma once

#include "ops/rowwise/row_problem.h"

namespace tilemul {

struct RowPass {
  enum class Over : std::uint8_t {
    each_row,
    first_row,      // its result is the same for all the rows of a block
    joined_rows,    // in all its operands the rows follow each other, and so make one long row
    gathered_rows,  // in[0] is a table, and in[1] has each row's index into it
  };
  RowKernel kernel;
  RowArgs args;
  Int length;
  Over over;
  DType index_type = DType::int64;
  Int table_rows = 0;
};

// The bases of its operands are the inputs, the outputs, the scratch and the constants, in order.
struct RowPlan {
  explicit RowPlan(const RowProblem& problem);

  // The merged outer axes, innermost first; there is at least one. A block is at most `block_rows`
  // rows along `block_axis`.
  Ints extents;
  ShortList<Int, 32> strides;  // for each axis, those of all arrays
  int array_count, block_axis = 0;
  Int block_rows = 1;

  std::vector<RowPass> passes;
  ShortList<float> constants;
  Int scratch_bytes = 0;
  double cycles = 0;

  Int scratch_base() const { return array_count; }
  Int constants_base() const { return array_count + 1; }
};

}  // namespace tilemul
