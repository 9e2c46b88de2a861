#include "sparse/patterns.h"

#include <stdexcept>

#include "sparse/column_set.h"

namespace tilemul {

void check_inner_sides(const Oriented& a, const Oriented& b) {
  if (a.side(1).size != b.side(0).size || a.side(1).block != b.side(0).block) {
    throw std::invalid_argument("the inner sides of two sparse factors differ");
  }
}

Pattern pattern_of_product(const Oriented& a, const Oriented& b,
                           const std::function<void()>& poll) {
  constexpr Int kPairsPerPoll = 1 << 22;
  check_inner_sides(a, b);
  const BlockIndex::Rows &left = a.rows(), &right = b.rows();
  ColumnSet set(b.side(1).blocks());
  Pattern pattern;
  for (Int row = 0, height = a.side(0).blocks(), pairs = 0; row < height; ++row) {
    for (Int entry = left.starts[row], end = left.starts[row + 1]; entry < end; ++entry) {
      const Int inner = left.columns[entry];
      const Int first = right.starts[inner], last = right.starts[inner + 1];
      set.insert(first, last, [&](Int i) { return right.columns[i]; });
      pairs += last - first;
    }
    set.move_to_row(pattern, row);
    if (pairs > kPairsPerPoll) poll(), pairs = 0;
  }
  return pattern;
}

template <class Column>
Pattern pattern_of_entries(const Entries<Column>& entries, Side rows, Side columns, Int* places,
                           bool& may_repeat) {
  rows.check(), columns.check();
  const Divider block_of(columns.block);
  const Int area = rows.block * columns.block;
  ColumnSet set(columns.blocks());
  // Where each block of this block row lies, less its first column.
  const std::unique_ptr<Int[]> origins(new Int[columns.blocks()]);
  Pattern pattern;
  bool is_unsorted = false;
  for (Int first = 0, end = 0; first < entries.row_count; first = end) {
    const Int row = entries.rows[first] / rows.block, top = row * rows.block;
    while (end < entries.row_count && entries.rows[end] < top + rows.block) ++end;
    set.insert(entries.starts[first], entries.starts[end],
               [&](Int e) { return block_of(entries.columns[e]); });
    Int block = pattern.columns.size();
    set.move_to_row(pattern, row);
    if (Int bytes; __builtin_mul_overflow(Int(pattern.columns.size()), 16 * area, &bytes)) {
      throw std::bad_alloc();
    }
    for (; block < Int(pattern.columns.size()); ++block) {
      origins[pattern.columns[block]] = block * area - pattern.columns[block] * columns.block;
    }
    for (Int i = first; i < end; ++i) {
      const Int line = (entries.rows[i] - top) * columns.block;
      for (Int e = entries.starts[i], last = entries.starts[i + 1], previous = -1; e < last; ++e) {
        const Int column = entries.columns[e];
        places[e] = origins[block_of(column)] + line + column;
        is_unsorted |= column <= previous, previous = column;
      }
    }
  }
  may_repeat = is_unsorted;
  return pattern;
}

template Pattern pattern_of_entries(const Entries<std::int32_t>&, Side, Side, Int*, bool&);
template Pattern pattern_of_entries(const Entries<Int>&, Side, Side, Int*, bool&);

}  // namespace tilemul
