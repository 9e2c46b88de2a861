#include "ops/gemm/loop_nest.h"

#include <cstdlib>

#include "plan/cost/plan_cost.h"

namespace tilemul {
namespace {

// Cache blocks follow the largest operand through memory.
AxisList result_order(const Plan& plan, bool has_strips) {
  AxisList order;
  for (int i = 0; i < plan.axes.size(); ++i) {
    if (plan.axes[i].role != Role::k && plan.axes[i].cache_block < plan.axes[i].extent)
      order.push_back(i);
  }
  if (order.size() < 2) return order;
  int largest = C;
  for (int operand : {A, B}) {
    if (plan.footprint(operand).bytes > plan.footprint(largest).bytes) largest = operand;
  }
  order.sort_by([&](int i) {
    const Axis& axis = plan.axes[i];
    const bool is_reused = plan.cache_blocks_of(Role::m) > 1 || plan.cache_blocks_of(Role::n) > 1;
    const int rank =
        axis.role == Role::batch && is_reused ? 2 : has_strips && axis.role != plan.strip_role();
    return std::pair(rank, std::abs(axis.stride[largest]));
  });
  return order;
}

}  // namespace

LoopNest::LoopNest(const Plan& plan)
    : has_strips_(plan.quantizes_a() ||
                  (plan.cache_blocks_of(Role::m) > 1 &&
                   (plan.window ? plan.kernel == Kernel::outer : needs_strips(plan)))),
      grid_(plan, result_order(plan, has_strips_)),
      splits_(plan.split_k) {
  if (has_strips_) {
    column_cache_blocks_ = plan.cache_blocks_of(plan.strip_role());
    const Int cache_block_bytes =
        std::max(view_of(plan, C).bytes, plan.footprint(C).elements * plan.element_bytes());
    const Int strip_bytes = plan.quantizes_a() ? kQuantizedStripBytes : kStripBytes;
    strip_cache_blocks_ = std::clamp<Int>(strip_bytes / cache_block_bytes, 1, column_cache_blocks_);
    strip_cache_blocks_ =
        ceil_div(column_cache_blocks_, ceil_div(column_cache_blocks_, strip_cache_blocks_));
  }
  if (plan.is_triangle) cut_triangle(plan);
}

void LoopNest::cut_triangle(const Plan& plan) {
  constexpr Int kMostRanges = 4096;
  const CacheBlockShape cache_block = plan.cache_block();
  const Int columns = cache_block.columns * (plan.kernel == Kernel::dot ? 1 : cache_block.lanes);
  const Int cache_blocks = grid_.result.count();
  triangle_rows_ = cache_block.rows;
  // The columns of its middle row that a cache block computes.
  const auto work_of = [&](Int index) {
    const Position position = grid_.result.at(index);
    return omits(position)
               ? 0
               : std::clamp<Int>(position.below_diagonal + cache_block.rows / 2, 1, columns);
  };
  Int total = 0, kept = 0;
  for (Int index = 0; index < cache_blocks; ++index)
    total += work_of(index), kept += work_of(index) > 0;
  const Int ranges = std::min(kept, kMostRanges);
  for (Int index = 0, done = 0; index < cache_blocks; done += work_of(index++)) {
    while (Int(cuts_.size()) < ranges && part_start(total, ranges, cuts_.size()) <= done)
      cuts_.push_back(index);
  }
  cuts_.resize(ranges + 1, cache_blocks);
}

LoopNest::Iterator::Iterator(const LoopNest& nest, Int first_cache_block, Int end_cache_block,
                             Int of_split)
    : split(of_split),
      cache_block(first_cache_block),
      nest_(&nest),
      end_(end_cache_block),
      first_sum_(part_start(nest.grid_.sum.count(), nest.splits_, split)),
      end_sum_(part_start(nest.grid_.sum.count(), nest.splits_, split + 1)) {
  start_strip(), settle();
}

void LoopNest::Iterator::start_strip() {
  sum = first_sum_, strip_ = cache_block, strip_end_ = cache_block + 1;
  const Int length = nest_->strip_cache_blocks_, column = nest_->column_cache_blocks_;
  if (end_sum_ - first_sum_ == 1 || length == 1) return;
  const Int in_column = cache_block % column;
  strip_end_ =
      std::min(end_, cache_block + std::min(length - in_column % length, column - in_column));
}

void LoopNest::Iterator::step() {
  if (++cache_block != strip_end_) return;
  if (++sum == end_sum_) return start_strip();
  cache_block = strip_;
}

void LoopNest::Iterator::settle() {
  for (; has_position(); step()) {
    const Grid& grid = nest_->grid_;
    position = {};
    grid.result.move(position, cache_block), grid.sum.move(position, sum);
    if (is_past_end() || !nest_->omits(position)) return;
  }
}

void LoopNest::Iterator::advance() { step(), settle(); }

}  // namespace tilemul
