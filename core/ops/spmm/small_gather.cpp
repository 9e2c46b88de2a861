// W x on the small-block micro-kernels. Threads take equal shares of the entries. Where a row is so
// long that it is cut, each part but its first has a partial sum, and these are added in order.
#include "ops/spmm/small_spmm.h"

namespace tilemul {
namespace {

using namespace sparse_costs;

class SmallGather final : public SmallSpmm {
 public:
  SmallGather(std::shared_ptr<const BlockIndex> index, SmallSpmmPlan plan)
      : SmallSpmm(std::move(index), std::move(plan)) {
    if (index_->shape().longest_row <= plan_.cuts.part) return;
    parts_ = ceil_div(index_->count(), plan_.cuts.part);
    partial_bytes_ =
        round_up(rows_.block * plan_.panel_vectors * size_of(plan_.types.accumulator()), 64);
    scratch_bytes += parts_ * partial_bytes_;
  }

 private:
  // By the multiple of the plan's `part` at which they start.
  struct PartialSums {
    MatrixRegion::Layout layout;
    char* buffers;
    std::optional<Int> rows[kMostRowParts + 1];  // nothing where no row is cut
  };

  Int work_items() const override { return rows_.blocks() + parts_; }

  MatrixRegion sums_of(const Panel& panel, Span rows) const {
    return panel.sums.rows(rows.first * rows_.block, std::min(rows.end * rows_.block, rows_.size));
  }
  MatrixRegion partial_sum(const PartialSums& partial, Int part) const {
    return {partial.layout, rows_.size_of_block(*partial.rows[part]), 0,
            partial.buffers + part * partial_bytes_};
  }

  void multiply_panel(const Panel& panel, char* buffers, int threads) const override {
    PartialSums partial{panel.layout, buffers, {}};
    partial.layout.in_buffer = packed_strides(rows_.block, panel.layout.columns);
    const Work products{
        cuts_.work(), panel.cycles,
        std::clamp<Int>(Int(panel.cycles / (threads * kGatherTaskCycles)), 1, kProductTasks)};
    products.share(threads, task_bytes_, [&](Int first, Int end, Worker& worker) {
      for (RowCut from = cuts_.at(first), to = cuts_.at(end); from < to && !worker.should_stop();)
        multiply(panel, cuts_.take(from, to), partial, worker);
    });
    for (Int part = 1; part < parts_; ++part) {
      const std::optional<Int> row = partial.rows[part];
      if (!row) continue;
      const MatrixRegion total = sums_of(panel, {*row, *row + 1});
      total.add(panel.output, partial_sum(partial, part));
      if (partial.rows[part + 1] != row) total.close(panel.output);
    }
  }

  void multiply(const Panel& panel, const RowBlock& block, PartialSums& partial,
                Worker& worker) const {
    const Int row = block.rows.first, first = block.entries.first, start = stored_.starts[row];
    const bool is_cut = !block.is_whole && cuts_.is_cut(row);
    const Int part = is_cut ? first / plan_.cuts.part : 0;
    const Int sum_start = std::max(start, part * plan_.cuts.part);
    const bool leads = sum_start == start;
    if (!leads) partial.rows[part] = row;
    const MatrixRegion sums = leads ? sums_of(panel, block.rows) : partial_sum(partial, part);
    Int starts[2];
    SpmmArgs args = arguments_for(panel, block, starts, worker.scratch);
    args.epilogue = first == sum_start ? panel.output.open(sums, leads) : panel.output.resume();
    run_tiles(panel, block, sums, args);
    if (!is_cut && block.entries.end == stored_.starts[block.rows.end]) sums.close(panel.output);
  }

  Int parts_ = 0, partial_bytes_ = 0;
};

}  // namespace

SharedOperation make_small_gather(std::shared_ptr<const BlockIndex> index, SmallSpmmPlan plan) {
  return std::make_shared<SmallGather>(std::move(index), std::move(plan));
}

}  // namespace tilemul
