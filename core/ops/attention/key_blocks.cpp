#include "ops/attention/key_blocks.h"

#include <numeric>

namespace tilemul {
namespace {

// The bits from `first` up to `end`, as far as they lie below `count`.
std::uint32_t bits_between(Int first, Int end, Int count) {
  const auto below = [&](Int bit) {
    return (std::uint64_t{1} << std::clamp<Int>(bit, 0, count)) - 1;
  };
  return static_cast<std::uint32_t>(below(end) & ~below(first));
}

}  // namespace

KeyBlocks::KeyBlocks(const Blocking& blocking, const QueryBlock& block, KeyRange range,
                     const char* key_mask)
    : blocking_(blocking), block_(block) {
  const AttentionProblem& problem = blocking.problem;
  remaining_ = range.within(blocking.visible_range(block.first_row, block.rows));
  if (key_mask) key_mask_ = key_mask + block.batch * problem.key_mask->strides[0];
  if (problem.layouts.empty()) {
    column_.end = remaining_.end;
    std::fill_n(column_.rows, kMaxSubBlocks, ~0u);
  } else if (remaining_.first < remaining_.end) {
    layout_ = problem.layouts[problem.layouts.size() > 1 ? block.first_head : 0].get();
    place_cursors();
  }
}

void KeyBlocks::place_cursors() {
  const BlockIndex::Rows& index = layout_->rows(false);
  const Int height = layout_->side(0).block * blocking_.fused_heads;
  const Int first_column = remaining_.first / layout_->side(1).block;
  for (Int i = block_.first_row / height; i * height < block_.first_row + block_.rows; ++i) {
    const Int end = index.starts[i + 1], first_row = i * height - block_.first_row;
    cursors_.push_back({index.columns.first_at_least(first_column, index.starts[i], end), end,
                        std::max<Int>(first_row, 0), std::min(first_row + height, block_.rows)});
  }
}

bool KeyBlocks::next_column() {
  const NarrowInts& columns = layout_->rows(false).columns;
  Int column = INT64_MAX;
  for (const Cursor& at : cursors_) {
    if (at.entry < at.end) column = std::min(column, columns[at.entry]);
  }
  if (column == INT64_MAX) return false;
  const Int width = layout_->side(1).block, height = blocking_.sub_block_rows;
  column_ = {column * width, (column + 1) * width, {}};
  for (Cursor& at : cursors_) {
    if (at.entry == at.end || columns[at.entry] != column) continue;
    ++at.entry;
    for (Int sub_block = at.first_row / height; sub_block * height < at.end_row; ++sub_block) {
      column_.rows[sub_block] |=
          bits_between(at.first_row - sub_block * height, at.end_row - sub_block * height, height);
    }
  }
  remaining_.first = std::max(remaining_.first, column_.first);
  return true;
}

bool KeyBlocks::next() {
  size_ = 0;
  spans_.truncate(0);
  const Int step = key_mask_ ? blocking_.problem.key_mask->strides[1] : 0;
  while (size_ < blocking_.block_keys && remaining_.first < remaining_.end) {
    if (remaining_.first >= column_.end) {
      if (!next_column()) remaining_.first = remaining_.end;
      continue;
    }
    Int first = remaining_.first, end = std::min(remaining_.end, column_.end);
    while (key_mask_ && first < end && !key_mask_[first * step]) ++first;
    end = std::min(end, first + blocking_.block_keys - size_);
    for (Int key = first; key_mask_ && key < end; ++key) {
      if (!key_mask_[key * step]) end = key;
    }
    remaining_.first = end;
    if (first == end) continue;
    Span span = column_;
    span.first = size_, span.end = size_ += end - first;
    std::iota(keys_ + span.first, keys_ + span.end, first);
    spans_.push_back(span);
  }
  const auto is_spent = [](const Cursor& at) { return at.entry == at.end; };
  if (remaining_.first >= column_.end && std::all_of(cursors_.begin(), cursors_.end(), is_spent))
    remaining_.first = remaining_.end;
  return size_ > 0;
}

void KeyBlocks::find_mask(Int sub_block, SubBlockMask& mask) const {
  const Int first_row = block_.first_row + sub_block * blocking_.sub_block_rows;
  const Int rows = blocking_.rows_of(block_, sub_block), fused = blocking_.fused_heads;
  const Int first_query = first_row / fused, last_query = (first_row + rows - 1) / fused;
  const KeyRange band = blocking_.band;
  const std::uint32_t all_rows = bits_between(0, rows, rows);
  mask.visible.truncate(0), mask.masked.truncate(0);
  for (const Span& span : spans_) {
    const std::uint32_t shown = span.rows[sub_block] & all_rows;
    const Int shift = span.first - keys_[span.first];  // from a key's index to its position
    const Int first = std::max(span.first, first_query + band.first + shift);
    const Int end = std::min(span.end, last_query + band.end + shift);
    if (!shown || first >= end) continue;

    auto& ranges = mask.visible;
    const bool continues = !ranges.empty() && ranges.back().end == first &&
                           (!blocking_.reads_keys_once || keys_[first - 1] + 1 == keys_[first]);
    if (!continues) ranges.push_back({first, end});
    ranges.back().end = end;

    // The keys in the bands of all the rows need no mask, unless the layout hides them from some.
    const Int first_common = last_query + band.first + shift;
    const Int end_common = first_query + band.end + shift;
    for (Int i = first; i < end; ++i) {
      if (shown == all_rows && i >= first_common && i < end_common) {
        i = end_common - 1;
        continue;
      }
      const Int after = keys_[i] + 1;
      const std::uint32_t in_band = bits_between((after - band.end) * fused - first_row,
                                                 (after - band.first) * fused - first_row, rows);
      mask.masked.push_back({static_cast<std::uint32_t>(i), shown & in_band});
    }
  }
}

}  // namespace tilemul
