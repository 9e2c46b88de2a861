#include "ops/gemm/grid.h"

#include "plan/patch.h"

namespace tilemul {

Grid::Grid(const Plan& plan, const AxisList& order) {
  Loops::Loop loops[kMaxAxes];
  const auto is_cut = [&](int i) {
    return plan.axes[i].cache_block < plan.axes[i].extent && !plan.axes[i].tag;
  };
  // The batch is the slowest part of an id, so that a pack cache turns over batch by batch.
  for (bool is_batch : {false, true}) {
    for (int i = 0; i < plan.axes.size(); ++i) {
      const Axis& axis = plan.axes[i];
      if (!is_cut(i) || (axis.role == Role::batch) != is_batch) continue;
      Loops::Loop& loop = loops[i];
      loop = {ceil_div(axis.extent, axis.cache_block),
              axis.cache_block,
              {},
              {},
              0,
              axis.has_table() || plan.weights.format ? i : -1,
              {},
              0};
      if (axis.window) loop.axis = axis.window - 1, loop.cache_block *= window_step(plan, axis);
      loop.below_diagonal = axis.role == Role::m   ? axis.cache_block
                            : axis.role == Role::n ? -axis.cache_block
                                                   : 0;
      for (int operand : {A, B, C, kBias}) {
        if (operand != kBias && (loop.table[operand] = plan.table_of(axis, operand))) continue;
        loop.offset[operand] = axis.stride[operand] * axis.cache_block;
      }
      for (int operand : {A, B}) {
        // A ragged cache block of a broadcast operand is still another cache block.
        const bool moves = axis.stride[operand] != 0 || (axis.window && plan.is_window(operand)) ||
                           axis.extent % axis.cache_block != 0;
        if (!has(operand, axis.role) || !moves) continue;
        loop.id[operand] = cache_blocks[operand];
        cache_blocks[operand] *= loop.count;
        if (!is_batch) distinct[operand] = cache_blocks[operand];
      }
      if (axis.extent % axis.cache_block != 0) loop.last_shape = shapes(), ragged.push_back(i);
      if (axis.role == Role::k) sum.add(loop);
    }
  }
  for (int i : order) {
    if (is_cut(i)) result.add(loops[i]);
  }
}

Extents Grid::extents(const Plan& plan, Int shape) const {
  Extents cache_block;
  for (const Axis& axis : plan.axes) cache_block.push_back(axis.cache_block);
  for (int bit = 0; bit < ragged.size(); ++bit) {
    const Axis& axis = plan.axes[ragged[bit]];
    if (shape >> bit & 1) cache_block[ragged[bit]] = axis.extent % axis.cache_block;
  }
  return cache_block;
}

}  // namespace tilemul
