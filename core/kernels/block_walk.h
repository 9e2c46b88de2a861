// For blocks so small that listing them as segments would take longer than multiplying them,
// kernels walk the index themselves, and read the values in order.
#pragma once

#include "kernels/numbers.h"

namespace tilemul {
namespace {

constexpr int kValuesAhead = 1536;

// Through the blocks of a sweep. A copy of its own, which no store to the result can alias.
struct BlockWalk {
  const NarrowView starts, columns;
  const Int block_bytes;
  Int row_end;  // the entry
  const char* column;
  const char* block;
  Int left = 0;    // of the blocks to multiply in this row
  Int passed = 0;  // those that follow them in it

  TILEMUL_INLINE BlockWalk(const BlockSweep& s, Int bytes)
      : starts(s.starts),
        columns(s.columns),
        block_bytes(bytes),
        row_end(number_at(starts, s.first_row)),
        column(columns.data + row_end * columns.width),
        block(s.values) {}

  TILEMUL_INLINE Int column_at(Int ahead) const {
    return load<std::uint32_t>(column + ahead * columns.width) & std::uint32_t(columns.mask);
  }
  TILEMUL_INLINE void skip(Int count) {
    column += count * columns.width, block += count * block_bytes, left -= count;
    // Or GCC works out afresh where each loop ends, which takes longer than a short row.
    asm("" : "+r"(column), "+r"(block), "+r"(left));
  }
  // Rows come in order, and each is walked to its end.
  TILEMUL_INLINE void enter(Int row) {
    if (__builtin_expect(passed, 0)) skip(passed), passed = 0;
    left = -row_end, row_end = number_at(starts, row + 1), left += row_end;
  }
  // Only the blocks within the sweep's range of columns.
  TILEMUL_INLINE void enter(Int row, Int first_column, Int end_column) {
    enter(row);
    if (end_column < 0 || left == 0) return;
    if (column_at(left - 1) >= end_column) passed = left - count_before(end_column), left -= passed;
    if (column_at(0) < first_column) skip(count_before(first_column));
  }
  // Whether the row ends in this column; if so, that block is left out.
  TILEMUL_INLINE bool sets_aside(Int ragged_column) {
    if (ragged_column < 0 || left == 0 || column_at(left - 1) != ragged_column) return false;
    return --left, ++passed, true;
  }

 private:
  TILEMUL_INLINE Int count_before(Int bound) const {
    Int first = 0;
    for (Int count = left; count > 1; count -= count / 2) {
      first = column_at(first + count / 2 - 1) < bound ? first + count / 2 : first;
    }
    return first + (left > 0 && column_at(first) < bound);
  }
};

}  // namespace
}  // namespace tilemul
