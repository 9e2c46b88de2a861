#include "operand/block_index.h"

#include <numeric>

#include "threads/work.h"

namespace tilemul {
namespace {

[[noreturn]] void refuse_block(Int block, const char* fault) { refuse("block ", block, fault); }
constexpr const char* kOutside = " lies outside the matrix";
constexpr const char* kUnsorted = " is not in row-major order";

// No byte beyond the numbers is written, as another thread may own it.
template <class NumberOf>
void write_numbers(const NarrowView& to, Int count, NumberOf number_of) {
  char* const data = const_cast<char*>(to.data);
  const auto write = [&](auto width) {
    for (Int i = 0; i < count; ++i) {
      const std::uint64_t number = number_of(i);
      std::memcpy(data + i * width, &number, width);
    }
  };
  switch (to.width) {
    case 2:
      return write(std::integral_constant<Int, 2>());
    case 3:
      return write(std::integral_constant<Int, 3>());
    case 4:
      return write(std::integral_constant<Int, 4>());
    case 8:
      return write(std::integral_constant<Int, 8>());
    default:
      return write(to.width);
  }
}

}  // namespace

Int block_count(const std::vector<Pattern>& parts) {
  Int count = 0;
  for (const Pattern& part : parts) count += Int(part.columns.size());
  return count;
}

void join_parts(const std::vector<Pattern>& parts, const NarrowInts& starts,
                const NarrowInts& columns, int threads) {
  // Each part writes the starts from the row after the last one before it, up to its own last.
  std::vector<Int> first_rows{0}, first_entries{0};
  for (const Pattern& part : parts) {
    first_rows.push_back(part.rows.empty() ? first_rows.back() : part.rows.back() + 1);
    first_entries.push_back(first_entries.back() + Int(part.columns.size()));
  }
  first_rows.back() = starts.size();
  const Work copying{Int(parts.size()), kPerCopiedElement * double(columns.size() + starts.size()),
                     kScanTasks};
  copying.share(threads, 0, [&](Int i, Int end, Worker&) {
    for (; i < end; ++i) {
      const Pattern& part = parts[i];
      write_numbers(view_from(columns.view(), first_entries[i]), Int(part.columns.size()),
                    [given = part.columns.data()](Int entry) { return given[entry]; });
      Int entry = first_entries[i], row = first_rows[i];
      std::size_t run = 0;
      write_numbers(view_from(starts.view(), row), first_rows[i + 1] - row, [&](Int) {
        if (run < part.rows.size() && part.rows[run] < row) entry += part.lengths[run++];
        return ++row, entry;
      });
    }
  });
}

NarrowPattern pattern_of(Side rows, Side columns, const Int* block_rows, const Int* block_columns,
                         Int count) {
  rows.check(), columns.check();
  if (count < 0) refuse("the number of blocks is negative");
  const Int height = rows.blocks(), width = columns.blocks();
  Int runs = 0;
  for (Int i = 0; i < count; ++i) {
    const Int row = block_rows[i], column = block_columns[i];
    if (row < 0 || row >= height || column < 0 || column >= width) refuse_block(i, kOutside);
    if (i > 0 && row < block_rows[i - 1]) refuse_block(i, kUnsorted);
    runs += i == 0 || row > block_rows[i - 1];
  }
  NarrowPattern pattern{{runs, height}, {runs, count}, {count, width}};
  for (Int i = 0, run = -1; i < count; ++i) {
    if (i == 0 || block_rows[i] > block_rows[i - 1]) pattern.rows.set(++run, block_rows[i]);
    pattern.lengths.set(run, pattern.lengths[run] + 1);
    pattern.columns.set(i, block_columns[i]);
  }
  return pattern;
}

BlockIndex::BlockIndex(Side rows, Side columns, NarrowPattern pattern, NarrowInts positions)
    : shape_{{rows, columns}, pattern.columns.size()} {
  rows.check(), columns.check();
  const Int count = pattern.columns.size(), height = rows.blocks(), width = columns.blocks();
  const NarrowView given = pattern.columns.view();
  NarrowInts starts(height + 1, count);
  Int entry = 0, next_row = 0;
  for (Int run = 0; run < std::min(pattern.rows.size(), pattern.lengths.size()); ++run) {
    const Int row = pattern.rows[run], end = std::min(entry + pattern.lengths[run], count);
    if (row >= height || row < next_row) refuse_block(entry, row >= height ? kOutside : kUnsorted);
    while (next_row <= row) starts.set_in_order(next_row++, entry);
    shape_.longest_row = std::max(shape_.longest_row, end - entry);
    for (Int previous = -1; entry < end; ++entry) {
      const Int column = number_at(given, entry);
      if (column >= width) refuse_block(entry, kOutside);
      if (column <= previous) refuse_block(entry, kUnsorted);
      previous = column;
    }
  }
  if (entry < count) refuse_block(entry, " is in no row");
  while (next_row <= height) starts.set_in_order(next_row++, count);

  std::vector<bool> is_taken(positions.size() ? count : 0);
  for (entry = 0; entry < Int(is_taken.size()); ++entry) {
    const Int position = positions.size() == count ? positions[entry] : count;
    if (position >= count || is_taken[position]) refuse_block(entry, " has no position of its own");
    is_taken[position] = true;
  }
  rows_[0].positions = std::move(positions);
  rows_[0].starts = std::move(starts);

  // The columns are stored in as few bytes as the width allows.
  const Int last_column = std::max<Int>(width - 1, 0);
  if (given.width == NarrowInts::width_for(last_column)) {
    rows_[0].columns = std::move(pattern.columns);
    return;
  }
  NarrowInts narrowest(count, last_column);
  for (Int i = 0; i < count; ++i) narrowest.set_in_order(i, number_at(given, i));
  rows_[0].columns = std::move(narrowest);
}

BlockIndex::BlockIndex(Side rows, Side columns, const std::vector<Pattern>& parts, int threads)
    : shape_{{rows, columns}, block_count(parts)} {
  const Int last_column = std::max<Int>(columns.blocks() - 1, 0);
  rows_[0].starts = NarrowInts::unset(rows.blocks() + 1, NarrowInts::width_for(count()));
  rows_[0].columns = NarrowInts::unset(count(), NarrowInts::width_for(last_column));
  join_parts(parts, rows_[0].starts, rows_[0].columns, threads);
  for (const Pattern& part : parts) {
    for (Int length : part.lengths) shape_.longest_row = std::max(shape_.longest_row, length);
  }
}

std::shared_ptr<BlockIndex> BlockIndex::borrow(Side rows, Side columns, NarrowInts starts,
                                               NarrowInts block_columns) {
  rows.check(), columns.check();
  const Int count =
      starts.size() == rows.blocks() + 1 && starts[0] == 0 ? starts[rows.blocks()] : -1;
  if (count < 0 || count > block_columns.size()) refuse("the rows do not cover the index");
  return std::shared_ptr<BlockIndex>(new BlockIndex(
      {{rows, columns}, count, count, true}, {std::move(starts), std::move(block_columns), {}}));
}

void BlockIndex::check_rows(Int first, Int end) const {
  const NarrowInts& starts = rows_[0].starts;
  if (!shape_.is_borrowed) return;
  if (starts[end] > count() ||
      !isa().index->rises_from_zero(view_from(starts.view(), first), end - first + 1))
    refuse("the rows' starts do not rise");
}

Span BlockIndex::span_of(Span entries, Span block_rows) const {
  const Rows& stored = rows_[0];
  if (shape_.is_borrowed) {
    const Span span = isa().index->span(view_from(stored.columns.view(), entries.first),
                                        entries.end - entries.first);
    if (span.end > side(1).blocks()) refuse("a column lies outside the matrix");
    return span;
  }
  Span span{INT64_MAX, 0};
  for (Int row = block_rows.first, first = entries.first; row < block_rows.end; ++row) {
    const Int end = std::min(stored.starts[row + 1], entries.end);
    if (first == end) continue;
    span.first = std::min(span.first, stored.columns[first]);
    span.end = std::max(span.end, stored.columns[end - 1] + 1), first = end;
  }
  return span;
}

void BlockIndex::check() const {
  const Int height = side(0).blocks();
  if (shape_.is_borrowed) check_rows(0, height), span_of({0, count()}, {0, height});
}

template <class Visit>
void BlockIndex::each_sample(Int rows, Visit visit) const {
  constexpr Int kSamples = 16;
  const Int runs = side(0).blocks() / rows, samples = std::min(kSamples, runs);
  for (Int i = 0; i < samples; ++i) {
    const Int row = sampled_entry(runs, samples, i) * rows;
    const Span entries{rows_[0].starts[row], rows_[0].starts[row + rows]};
    check_rows(row, row + rows);
    if (entries.first < entries.end) visit(row, entries);
  }
}

bool BlockIndex::is_scattered() const {
  constexpr Int kNear = 16;
  const Rows& stored = rows_[0];
  Int votes = 0;
  each_sample(2, [&](Int row, Span entries) {
    const Int second = stored.starts[row + 1];
    const Int both = std::min(second - entries.first, entries.end - second);
    const auto middle = [&](Int first) { return stored.columns[first + both / 2]; };
    votes += both > 0 && std::abs(middle(second) - middle(entries.first)) <= kNear ? -1 : 1;
  });
  return votes >= 0;
}

double BlockIndex::spanned_share() const {
  constexpr Int kRows = 4, kSteps = 8;
  double spanned = 0, samples = 0;
  each_sample(kRows, [&](Int, Span entries) {
    Span span{INT64_MAX, INT64_MIN};
    for (Int i = 0; i <= kSteps; ++i) {
      const Int column =
          rows_[0].columns[entries.first + (entries.end - 1 - entries.first) * i / kSteps];
      span = {std::min(span.first, column), std::max(span.end, column)};
    }
    spanned += double(span.end) - double(span.first) + 1, ++samples;
  });
  return samples ? std::min(spanned / samples / double(side(1).blocks()), 1.0) : 1;
}

const BlockIndex::Rows& BlockIndex::rows(bool transposed) const {
  if (transposed) std::call_once(lists_transposed_, [this] { list_transposed(); });
  return rows_[transposed];
}

void BlockIndex::list_transposed() const {
  const Rows& stored = rows_[0];
  const Int height = side(0).blocks(), width = side(1).blocks();
  std::vector<Int> next(width + 2);
  for (Int entry = 0; entry < count(); ++entry) ++next[stored.columns[entry] + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  Rows flipped{{width + 1, count()}, {count(), height}, {count(), count()}};
  for (Int column = 0; column <= width; ++column) flipped.starts.set_in_order(column, next[column]);
  for (Int row = 0, entry = 0; row < height; ++row) {
    for (const Int end = stored.starts[row + 1]; entry < end; ++entry) {
      const Int place = next[stored.columns[entry]]++;
      flipped.columns.set(place, row), flipped.positions.set(place, stored.position(entry));
    }
  }
  rows_[1] = std::move(flipped);
}

void clear_overhang(const BlockIndex& index, char* values, const Int (&strides)[3],
                    Int element_bytes) {
  const Side rows = index.side(0), columns = index.side(1);
  const BlockIndex::Rows& stored = index.rows(false);
  const auto clear = [&](Int entry, Int first_row, Int first_column) {
    for (Int row = first_row; row < rows.block; ++row) {
      char* const line = values + stored.position(entry) * strides[0] + row * strides[1];
      for (Int column = first_column; column < columns.block; ++column) {
        std::memset(line + column * strides[2], 0, element_bytes);
      }
    }
  };
  const Int height = rows.blocks(), last_column = columns.blocks() - 1;
  if (const Int inside = rows.size % rows.block) {
    for (Int entry = stored.starts[height - 1]; entry < index.count(); ++entry) {
      clear(entry, inside, 0);
    }
  }
  if (const Int inside = columns.size % columns.block) {
    for (Int row = 0; row < height; ++row) {
      const Int last = stored.starts[row + 1] - 1;
      if (last >= stored.starts[row] && stored.columns[last] == last_column) clear(last, 0, inside);
    }
  }
}

}  // namespace tilemul
