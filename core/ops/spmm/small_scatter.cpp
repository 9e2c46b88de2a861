// W^T x on the small-block micro-kernels. Threads take ranges of the block columns, or parts of the
// rows with a partial sum each, or both.
#include "ops/spmm/small_spmm.h"

namespace tilemul {
namespace {

using namespace sparse_costs;

class SmallScatter final : public SmallSpmm {
 public:
  SmallScatter(std::shared_ptr<const BlockIndex> index, SmallSpmmPlan plan)
      : SmallSpmm(std::move(index), std::move(plan)), value_bytes_(task_bytes_) {
    if (index_->shape().is_borrowed) {
      const Int bytes = (3 * cuts_.most_entries() + cuts_.most_rows() + 4) * sizeof(std::int32_t);
      task_bytes_ += bytes, scratch_bytes += bytes;
    }
    shares_ = share_scatter(plan_, index_->shape(), index_->spanned_share(), scratch_bytes,
                            available_threads());
    list_parts(), list_ranges();
    partial_bytes_ = plan_.panel_bytes(plan_.out);
    scratch_bytes += (shares_.split_k - 1) * partial_bytes_;
    table_bytes += bytes_of(parts_) + bytes_of(ranges_);
  }

 private:
  // Some of the entries, and the block columns that they span.
  struct Part {
    RowCut start;
    Span columns;
  };

  Int part_count() const { return Int(parts_.size()) - 1; }
  Int work_items() const override { return shares_.split_k * (Int(ranges_.size()) - 1); }

  // Each split has as many parts. Their spans matter only to ranges.
  void list_parts() {
    const Int work = cuts_.work(), splits = shares_.split_k;
    if (!shares_.has_ranges) {
      for (Int i = 0; i <= splits; ++i)
        parts_.push_back({cuts_.at(part_start(work, splits, i)), {0, columns_.blocks()}});
      return;
    }
    const Int count = shares_.parts;
    parts_.assign(count + 1, {cuts_.at(work), {}});
    const Int bytes = index_->shape().is_borrowed ? index_->bytes() : 0;
    const Work scan{count, double(bytes) / kScannedIndexBytesPerCycle, kScanTasks};
    scan.share(available_threads(), 0, [&](Int i, Int end, Worker&) {
      for (RowCut from = cuts_.at(part_start(work, count, i)), to; i < end; ++i, from = to) {
        to = cuts_.at(part_start(work, count, i + 1));
        const Span rows{from.row, to.row + (to.entry > stored_.starts[to.row])};
        index_->check_rows(rows.first, rows.end);
        parts_[i] = {from, index_->span_of({from.entry, to.entry}, rows)};
      }
    });
  }

  // Cuts the block columns into ranges with about as many blocks each, judged by a sample.
  void list_ranges() {
    const Int count = index_->count();
    Int samples = std::min(kRangeSamples, count);
    if (index_->shape().is_borrowed) {
      samples =
          std::min(samples, std::max(Int(cycles / kCyclesPerRangeSample), kLeastRangeSamples));
    }
    std::vector<Int> sample(shares_.has_ranges ? samples : 0);
    for (Int i = 0; i < Int(sample.size()); ++i)
      sample[i] = stored_.columns[sampled_entry(count, samples, i)];
    std::sort(sample.begin(), sample.end());
    ranges_ = {0};
    for (Int i = 1; i < kMostColumnRanges && !sample.empty(); ++i)
      ranges_.push_back(sample[samples * i / kMostColumnRanges]);
    ranges_.push_back(columns_.blocks());
  }

  void multiply_panel(const Panel& panel, char* partial_sums, int threads) const override {
    const auto sums_of = [&](Int split) {
      MatrixRegion sums = panel.sums;
      if (split > 0) sums.buffer = partial_sums + (split - 1) * partial_bytes_;
      return sums;
    };
    const Int splits = shares_.split_k, ranges = Int(ranges_.size()) - 1;
    const Int tasks = Work{splits * ranges, panel.cycles, shares_.tasks_per_thread}.task_count(
        threads_worth(panel.cycles, threads));
    const Int across = std::min(ceil_div(tasks, splits), ranges);
    const Work products{splits * across, panel.cycles, kMostScatterSplits};
    products.share(threads, task_bytes_, [&](Int item, Int end, Worker& worker) {
      for (; item < end; ++item) {
        const Int split = item / across, i = item % across;
        scatter_ranges(panel, sums_of(split), split, part_start(ranges, across, i),
                       part_start(ranges, across, i + 1), worker);
      }
    });
    if (splits == 1) return;
    const Work additions{ceil_div(plan_.out.rows, kAddedRows),
                         kPerAddedByte * double((splits - 1) * partial_bytes_), kRepackingTasks};
    additions.share(threads, 0, [&](Int item, Int end_item, Worker&) {
      const Int first = item * kAddedRows, end = std::min(end_item * kAddedRows, plan_.out.rows);
      const MatrixRegion total = panel.sums.rows(first, end);
      for (Int split = 1; split < splits; ++split)
        total.add(panel.output, sums_of(split).rows(first, end));
      total.close(panel.output);
    });
  }

  void scatter_ranges(const Panel& panel, const MatrixRegion& sums, Int split, Int first_range,
                      Int end_range, Worker& worker) const {
    // Where it can, a range starts at the next cache line of the sums, to avoid false sharing.
    const auto start_of = [&](Int range) {
      const Int wanted = ranges_[range];
      for (Int column = wanted; range > 0 && column < wanted + 16; ++column) {
        if (column >= columns_.blocks()) return columns_.blocks();
        const char* const start =
            panel.output.sums(sums) + column * columns_.block * sums.strides().row;
        if (reinterpret_cast<std::uintptr_t>(start) % 64 == 0) return column;
      }
      return wanted;
    };
    const Span range{start_of(first_range), start_of(end_range)};
    if (range.first >= range.end) return;
    const MatrixRegion own = sums.rows(range.first * columns_.block,
                                       std::min(range.end * columns_.block, columns_.size));
    own.open_for_adding(panel.output, split == 0);
    // Whether the range takes none (0), some (1) or all (2) of a part's columns.
    const auto share_of = [&](Int part) {
      const auto [first, end] = parts_[part].columns;
      return end <= range.first || first >= range.end ? 0
             : first < range.first || end > range.end ? 1
                                                      : 2;
    };
    const Int end = part_start(part_count(), shares_.split_k, split + 1);
    for (Int i = part_start(part_count(), shares_.split_k, split); i < end;) {
      const int share = share_of(i);
      RowCut from = parts_[i].start;
      while (i < end && share_of(i) == share) ++i;
      for (const RowCut to = parts_[i].start; share > 0 && from < to;) {
        if (worker.should_stop()) return;
        const RowBlock block = cuts_.take(from, to);
        Int starts[2];
        SpmmArgs args = arguments_for(panel, block, starts, worker.scratch);
        args.epilogue = panel.output.resume();
        if (share == 1) keep_to(range, block, args, worker.scratch + value_bytes_);
        run_tiles(panel, block, sums, args);
      }
    }
    if (shares_.split_k == 1) own.close(panel.output);
  }

  // The kernels find a range in a sorted row by themselves. For other rows, this packs an index of
  // the entries in the range, without a branch.
  void keep_to(Span range, const RowBlock& block, SpmmArgs& args, char* scratch) const {
    if (!index_->shape().is_borrowed) {
      args.first_column = range.first, args.end_column = range.end;
      return;
    }
    const Int count = block.entries.end - block.entries.first;
    // Stores bound this loop, so an entry's column and its position share one.
    std::uint64_t* const __restrict pairs = reinterpret_cast<std::uint64_t*>(scratch);
    std::uint32_t* const __restrict kept_before =
        reinterpret_cast<std::uint32_t*>(pairs + count + 1);
    std::uint32_t* const __restrict starts = kept_before + count + 1;
    const NarrowView given = args.columns, given_starts = args.starts;
    Int kept = 0;
    _Pragma("GCC unroll 4") for (Int entry = 0; entry < count; ++entry) {
      const std::uint64_t column =
          small_number_at({given.data, given.width, ~std::uint64_t{0}}, entry);
      pairs[kept] = column | entry << 32, kept_before[entry] = std::uint32_t(kept);
      kept += column - range.first < std::uint64_t(range.end - range.first);
    }
    kept_before[count] = std::uint32_t(kept);
    for (Int row = 0; row <= args.row_count; ++row)
      starts[row] = kept_before[number_at(given_starts, row) - block.entries.first];
    args.starts = borrowed_view(starts), args.entry_count = args.entries_left = kept;
    args.columns = args.positions = borrowed_view(pairs), args.positions.data += 4;
  }

  std::vector<Part> parts_;  // and one more, where the entries end
  ScatterShares shares_;
  std::vector<Int> ranges_;  // the first block column of each, and the end
  Int value_bytes_, partial_bytes_ = 0;
};

}  // namespace

SharedOperation make_small_scatter(std::shared_ptr<const BlockIndex> index, SmallSpmmPlan plan) {
  return std::make_shared<SmallScatter>(std::move(index), std::move(plan));
}

}  // namespace tilemul
