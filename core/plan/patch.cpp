#include "plan/patch.h"

#include <numeric>

namespace tilemul {
namespace {

// The two axes of a problem that move along one axis of the window.
struct SlidingPair {
  int kept = -1, other = -1;  // the first stands for both in a patch
  Int unit = 1;               // the positions that they reach are so far apart
  Int kept_step = 0, other_step = 0;

  SlidingPair(const Plan& plan, int window_axis) {
    for (int i = 0; i < plan.axes.size(); ++i) {
      if (plan.axes[i].window == window_axis + 1) (kept < 0 ? kept : other) = i;
    }
    if (other < 0) return;
    if (plan.patch_lanes.contains(other)) std::swap(kept, other);
    kept_step = window_step(plan, plan.axes[kept]);
    other_step = window_step(plan, plan.axes[other]);
    unit = std::gcd(kept_step, other_step), kept_step /= unit, other_step /= unit;
  }

  Int positions(Int of_kept, Int of_other) const {
    return (of_kept - 1) * kept_step + (of_other - 1) * other_step + 1;
  }
};

template <class Visit>
void for_each_overlap(const Plan& plan, Visit visit) {
  for (int d = 0; d < plan.window->axes.size(); ++d) {
    if (plan.overlapped >> d & 1) visit(d, SlidingPair(plan, d));
  }
}

}  // namespace

Int window_step(const Plan& plan, const Axis& axis) {
  const WindowAxis& along = plan.window->axes[axis.window - 1];
  return axis.role == Role::k ? along.sum_step : along.result_step;
}

void pack_as_patch(Plan& plan, const AxisList& lanes) {
  plan.packs_patch = plan.packed[plan.window_operand()] = true;
  plan.patch_lanes = lanes, plan.overlapped = 0;
  for (int d = 0; d < plan.window->axes.size(); ++d) {
    const SlidingPair pair(plan, d);
    if (pair.other < 0) continue;
    if (lanes.contains(pair.kept) && (pair.kept != lanes.back() || pair.kept_step != 1)) continue;
    const Int kept = plan.axes[pair.kept].cache_block, other = plan.axes[pair.other].cache_block;
    if (pair.positions(kept, other) < kept * other) plan.overlapped |= 1 << d;
  }
}

bool has_rows_a_step_apart(const Plan& plan) {
  const int row = plan.first_row_axis(), step = plan.step_axis();
  if (row < 0 || step < 0) return false;
  const Axis &m = plan.axes[row], &k = plan.axes[step];
  return m.window && m.window == k.window && window_step(plan, m) == window_step(plan, k) &&
         (!plan.packed[A] || plan.overlapped >> (m.window - 1) & 1);
}

Plan patch_plan(const Plan& plan, const Ints& extents) {
  Plan patch = plan;
  for (int i = 0; i < plan.axes.size(); ++i) patch.axes[i].cache_block = extents[i];
  if (!plan.overlapped) return patch;
  const auto window = std::make_shared<Window>(*plan.window);
  patch.window = window, patch.overlapped = 0;
  for_each_overlap(plan, [&](int d, const SlidingPair& pair) {
    Axis &kept = patch.axes[pair.kept], &other = patch.axes[pair.other];
    kept.cache_block = pair.positions(kept.cache_block, other.cache_block);
    kept.extent = pair.positions(kept.extent, other.extent);
    other.cache_block = other.extent = 1;
    WindowAxis& along = window->axes[d];
    along.result_step = along.sum_step = pair.unit;
    kept.stride[plan.window_operand()] = pair.unit * along.stride;
  });
  return patch;
}

Plan patch_plan(const Plan& plan) {
  Ints extents;
  for (const Axis& axis : plan.axes) extents.push_back(axis.cache_block);
  return patch_plan(plan, extents);
}

void overlap_strides(const Plan& plan, ShortList<Int>& strides) {
  for_each_overlap(plan, [&](int, const SlidingPair& pair) {
    strides[pair.other] = strides[pair.kept] * pair.other_step;
    strides[pair.kept] *= pair.kept_step;
  });
}

}  // namespace tilemul
