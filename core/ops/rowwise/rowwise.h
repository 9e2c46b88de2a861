// Operations that pass over arrays, and multiply no matrices.
#pragma once

#include "base/operation.h"
#include "plan/problem.h"

namespace tilemul {

struct RowProblem;

// Its `out` is the problem's first output, and it takes no alpha or beta. A run throws
// std::out_of_range at an index that is not in its table, and may by then have written other rows.
SharedOperation make_rowwise(const RowProblem& problem);

// Copies the problem's A to its C, which has the same shape and type, bit for bit.
SharedOperation make_copy(const Problem& problem);

// The largest magnitude, or the L2 norm, of each block along the middle axis of an array.
// The input is (outer, length, inner), of a real floating type, with its last axis that is longer
// than 1 contiguous. The result is (outer, blocks, inner) in C order, of its accumulator's type.
SharedOperation make_block_norms(Format format, const Int* shape, const Int* strides, Int block,
                                 bool l2);

}  // namespace tilemul
