// The largest magnitude, or the sum of squares, of each block along the middle axis of an array.
#pragma once

#include "base/dtype.h"

namespace tilemul {

// x is (outer, length, inner), of a real floating type, with its last axis that is longer than 1
// contiguous. out is (outer, blocks, inner) in C order, of x's accumulator type.
void block_norms(const char* x, DType type, const Int (&shape)[3], const Int (&strides)[3],
                 Int block, bool l2, char* out);

}  // namespace tilemul
