#include "run/grid.h"

namespace tilemul {

Grid::Grid(const Plan& plan, const AxisList& order) {
  Odometer::Wheel wheels[kMaxAxes];
  const auto is_cut = [&](int i) {
    return plan.axes[i].box < plan.axes[i].extent && !plan.axes[i].tag;
  };
  // The batch is the slowest part of an id, so that a pack cache turns over batch by batch.
  for (bool is_batch : {false, true}) {
    for (int i = 0; i < plan.axes.size(); ++i) {
      const Axis& axis = plan.axes[i];
      if (!is_cut(i) || (axis.role == Role::batch) != is_batch) continue;
      Odometer::Wheel& wheel = wheels[i];
      wheel = {ceil_div(axis.extent, axis.box), axis.box, {}, {}, 0,
               axis.has_table() ? i : -1,       {},       0};
      wheel.below_diagonal = axis.role == Role::m ? axis.box : axis.role == Role::n ? -axis.box : 0;
      for (int operand : {A, B, C, kBias}) {
        if (operand != kBias && (wheel.table[operand] = plan.table_of(axis, operand))) continue;
        wheel.offset[operand] = axis.stride[operand] * axis.box;
      }
      for (int operand : {A, B}) {
        // A ragged box of a broadcast operand is still another box.
        const bool moves = axis.stride[operand] != 0 || axis.extent % axis.box != 0;
        if (!has(operand, axis.role) || !moves) continue;
        wheel.id[operand] = boxes[operand];
        boxes[operand] *= wheel.count;
        if (!is_batch) distinct[operand] = boxes[operand];
      }
      if (axis.extent % axis.box != 0) wheel.last_shape = shapes(), ragged.push_back(i);
      if (axis.role == Role::k) sum.add(wheel);
    }
  }
  for (int i : order) {
    if (is_cut(i)) result.add(wheels[i]);
  }
}

Extents Grid::extents(const Plan& plan, Int shape) const {
  Extents box;
  for (const Axis& axis : plan.axes) box.push_back(axis.box);
  for (int bit = 0; bit < ragged.size(); ++bit) {
    const Axis& axis = plan.axes[ragged[bit]];
    if (shape >> bit & 1) box[ragged[bit]] = axis.extent % axis.box;
  }
  return box;
}

}  // namespace tilemul
