// How a row kernel walks over its operands.
#pragma once

#include "microkernels/rows/args.h"
#include "microkernels/storage.h"

namespace tilemul {
namespace {

// A copy of an operand, which the compiler can keep in registers while the kernel stores.
struct RowCursor {
  TILEMUL_INLINE RowCursor(const RowOperand& operand, char* const* bases)
      : row(bases[operand.base] + operand.offset), stride(operand.stride), step(operand.step) {}
  TILEMUL_INLINE char* at(Int element) const { return row + element * step; }
  TILEMUL_INLINE void next_row() { row += stride; }

  char* row;
  Int stride, step;
};

// Fewer floats than a vector has; the other lanes hold anything. A single one goes as a scalar,
// since a masked load would have to wait for the store before it to reach the cache.
TILEMUL_INLINE F32 load_tail(const char* from, Int count) {
  return count == 1 ? splat<F32>(load<float>(from)) : load_partial(from, 4 * count);
}
TILEMUL_INLINE void store_tail(char* to, F32 value, Int count) {
  count == 1 ? store(to, value[0]) : store_partial(to, value, 4 * count);
}

}  // namespace
}  // namespace tilemul
