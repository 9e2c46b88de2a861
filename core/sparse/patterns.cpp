#include "sparse/patterns.h"

#include <atomic>
#include <stdexcept>

#include "run/work.h"
#include "sparse/column_set.h"

namespace tilemul {
namespace {

Pattern rows_of_product(const Oriented& a, const Oriented& b, Int row, Int end_row, Worker& worker) {
  const BlockIndex::Rows &left = a.rows(), &right = b.rows();
  const auto column_of = [columns = right.columns.view()](Int i) { return number_at(columns, i); };
  ColumnSet set(b.side(1).blocks());
  Pattern pattern;
  for (; row < end_row && !worker.should_stop(); ++row) {
    for (Int entry = left.starts[row], end = left.starts[row + 1]; entry < end; ++entry) {
      const Int inner = left.columns[entry];
      set.insert(right.starts[inner], right.starts[inner + 1], column_of);
    }
    set.move_to_row(pattern, row);
  }
  return pattern;
}

}  // namespace

void check_inner_sides(const Oriented& a, const Oriented& b) {
  if (a.side(1).size != b.side(0).size || a.side(1).block != b.side(0).block) {
    throw std::invalid_argument("the inner sides of two sparse factors differ");
  }
}

std::vector<Pattern> pattern_of_product(const Oriented& a, const Oriented& b, int threads) {
  constexpr double kPerPair = 15, kPairsPerPart = 1 << 15;  // whose columns stay in the cache
  check_inner_sides(a, b);
  const Int height = a.side(0).blocks();
  const double pairs = static_cast<double>(a.index->count()) * static_cast<double>(b.index->count()) /
                       static_cast<double>(std::max<Int>(b.side(0).blocks(), 1));
  // Each part makes a set as wide as the result.
  const double most = pairs / std::max(kPairsPerPart, static_cast<double>(b.side(1).blocks()) / 8);
  std::vector<Pattern> parts(Int(std::min(std::max(most, double(threads)), double(height))));
  a.rows(), b.rows();  // listing them may throw
  std::atomic<bool> lacks_memory = false;
  const Int count = parts.size();
  Work{count, kPerPair * pairs}.share(threads, 0, [&](Int part, Int end, Worker& worker) {
    try {
      for (; part < end && !lacks_memory; ++part) {
        parts[part] = rows_of_product(a, b, part_start(height, count, part),
                                      part_start(height, count, part + 1), worker);
      }
    } catch (const std::bad_alloc&) {
      lacks_memory = true;
    }
  });
  if (lacks_memory) throw std::bad_alloc();
  return parts;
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
