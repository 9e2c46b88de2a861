// How the small-block kernels read a BSR index. They do so themselves, as listing each block for a
// dense micro-kernel would take longer than multiplying it.
#pragma once

#include "microkernels/sparse/args.h"
#include "microkernels/sparse/numbers.h"

namespace tilemul {
namespace {

constexpr int kValuesAhead = 1536;  // the prefetch distance, in bytes

TILEMUL_INLINE Int position_at(const NarrowView& positions, Int entry) {
  return load<std::uint32_t>(positions.data + entry * positions.width) &
         std::uint32_t(positions.mask);
}

// How many of `count` rising columns lie below a bound.
template <class ColumnAt>
TILEMUL_INLINE Int count_below(Int bound, Int count, ColumnAt column_at) {
  Int first = 0;
  for (Int left = count; left > 1; left -= left / 2) {
    first = column_at(first + left / 2 - 1) < bound ? first + left / 2 : first;
  }
  return first + (count > 0 && column_at(first) < bound);
}

// The number of blocks in one row after another. The low 32 bits of the starts suffice for that.
class RowLengths {
 public:
  TILEMUL_INLINE explicit RowLengths(const SpmmArgs& s) : starts_(s.starts) {}

  TILEMUL_INLINE Int next() {
    const auto start = load<std::uint32_t>(starts_.data);
    starts_.data += starts_.width;
    return (load<std::uint32_t>(starts_.data) - start) & std::uint32_t(starts_.mask);
  }

 private:
  NarrowView starts_;
};

// Steps through the nonzero blocks of a kernel call. It copies the arguments, so that no store to
// the result can alias them. Unless `IsReordered`, the values lie in the order of the index, and
// `positions` is not read.
template <bool IsReordered>
struct BsrCursor {
  RowLengths lengths;
  const NarrowView columns, positions;
  const Int block_bytes;
  const Int lead;                // from a place in `positions` to that of the block to prefetch
  const char* const last_place;  // in `positions`
  const char* const values;
  const char* column;
  const char* place;  // the next block, or if reordered its place in `positions`
  Int left = 0;       // blocks still to multiply in this row
  Int passed = 0;     // blocks at the end of this row that are left out

  TILEMUL_INLINE BsrCursor(const SpmmArgs& s, Int bytes)
      : lengths(s),
        columns(s.columns),
        positions(s.positions),
        block_bytes(bytes),
        lead(IsReordered ? (kValuesAhead / (bytes > 64 ? bytes : 64) + 1) * positions.width : 0),
        last_place(IsReordered ? positions.data + (s.entries_left - 1) * positions.width : nullptr),
        values(s.values),
        column(columns.data),
        place(IsReordered ? positions.data : s.values) {}

  TILEMUL_INLINE Int column_at(Int ahead) const {
    return small_number_at({column, columns.width, columns.mask}, ahead);
  }
  TILEMUL_INLINE const char* block_at(Int ahead) const {
    return IsReordered ? listed(place + ahead * positions.width) : place + ahead * block_bytes;
  }
  // What to prefetch while the next block is read.
  TILEMUL_INLINE const char* upcoming() const {
    if constexpr (!IsReordered) return place + kValuesAhead;
    // Even reordered, most blocks follow their neighbour. For blocks smaller than a cache line,
    // that guess costs less than a look at `positions`.
    if (block_bytes < 64) return block_at(0) + kValuesAhead;
    return listed(last_place - place > lead ? place + lead : last_place);
  }
  TILEMUL_INLINE void skip(Int count) {
    column += count * columns.width, place += count * (IsReordered ? positions.width : block_bytes);
    left -= count;
    // Without this barrier GCC works out afresh where each loop ends, which takes longer than a
    // short row.
    asm("" : "+r"(column), "+r"(place), "+r"(left));
  }
  // Starts the next block row. The one before must have no block left.
  TILEMUL_INLINE void enter() {
    if (__builtin_expect(passed, 0)) skip(passed), passed = 0;
    left = lengths.next();
  }
  // The same, but leaves out the blocks beyond a range of block columns.
  TILEMUL_INLINE void enter(Int first_column, Int end_column) {
    enter();
    if (end_column < 0 || left == 0) return;
    if (column_at(left - 1) >= end_column) passed = left - count_before(end_column), left -= passed;
    if (column_at(0) < first_column) skip(count_before(first_column));
  }
  // Whether the row ends in the ragged column. If so, that block is left for the caller.
  TILEMUL_INLINE bool sets_aside(Int ragged_column) {
    if (ragged_column < 0 || left == 0 || column_at(left - 1) != ragged_column) return false;
    return --left, ++passed, true;
  }

 private:
  TILEMUL_INLINE const char* listed(const char* at) const {
    return values + position_at({at, 0, positions.mask}, 0) * block_bytes;
  }
  TILEMUL_INLINE Int count_before(Int bound) const {
    return count_below(bound, left, [&](Int ahead) { return column_at(ahead); });
  }
};

}  // namespace
}  // namespace tilemul
