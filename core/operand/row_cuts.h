// Cuts a sparse index into shares of equal work, and those into cache blocks. It searches the rows'
// starts as it goes and lists nothing, so that a borrowed index needs no pass before its product.
#pragma once

#include "operand/block_index.h"
#include "plan/sparse/small_spmm_plan.h"

namespace tilemul {

// The place before an entry: at the start of a block row, or within a long one.
struct RowCut {
  Int row, entry;

  bool operator<(const RowCut& other) const {
    return row < other.row || (row == other.row && entry < other.entry);
  }
};

// Whole block rows, or a run of entries in one.
struct RowBlock {
  Span rows, entries;
  bool is_whole;
};

class RowCuts {
 public:
  RowCuts(const BlockIndex& index, const RowCutSizes& sizes)
      : index_(index),
        starts_(index.rows(false).starts),
        sizes_(sizes),
        height_(index.side(0).blocks()),
        usual_rows_(Int(0.9 * double(height_) * double(sizes.cache_block_bytes) / double(work())) +
                    1) {}

  Int work() const { return work_before(height_); }
  // The last cut with at most so much work before it.
  RowCut at(Int work) const;

  // Whether a row is so long that cuts may fall within it.
  bool is_cut(Int row) const { return starts_[row + 1] - starts_[row] > sizes_.part; }

  // The cache block that starts at `from` and ends by `to`, with its rows checked. It moves `from`
  // on. A long row's runs are the same wherever the shares begin.
  RowBlock take(RowCut& from, const RowCut& to) const;

  // Bounds on one cache block.
  Int most_entries() const { return std::min(sizes_.run, index_.count()); }
  Int most_rows() const { return usual_rows_; }

 private:
  // Unsigned, since the starts of a borrowed index could be anything.
  Int work_before(Int row) const {
    return Int(std::uint64_t(starts_[row]) * sizes_.block_bytes +
               row * sparse_costs::kRowOverheadBytes);
  }
  // The last row from `first` to `last` that has at most so much work before it, or else `first`.
  Int last_row_within(Int work, Int first, Int last) const;

  const BlockIndex& index_;
  const NarrowInts& starts_;
  RowCutSizes sizes_;
  Int height_;
  Int usual_rows_;  // that nearly fill a cache block, if they have the mean length
};

}  // namespace tilemul
