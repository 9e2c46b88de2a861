#include "plan/window_plan.h"

#include <cstdlib>

#include "base/float_mode.h"
#include "plan/cache_blocks.h"
#include "plan/cost/plan_cost.h"
#include "plan/cost/window_cost.h"
#include "plan/packed_layout.h"
#include "plan/patch.h"
#include "plan/shares.h"

namespace tilemul {
namespace {

using namespace window_costs;

// The axes of a role, from the fastest in an operand to the slowest.
AxisList axes_by_stride(const Problem& problem, Role role, int operand) {
  AxisList list;
  for (int i = 0; i < problem.axes.size(); ++i) {
    if (problem.axes[i].role == role) list.push_back(i);
  }
  list.sort_by([&](int i) { return std::uint64_t(std::abs(problem.axes[i].stride[operand])) - 1; });
  return list;
}

// Gives a cache block about `wanted` elements along these axes: the first ones whole, and then an
// even part of one. A part of the first axis is a multiple of `multiple`.
void fill_axes(Plan& plan, const AxisList& list, Int wanted, Int multiple = 1) {
  Int count = 1;
  for (int i : list) {
    Axis& axis = plan.axes[i];
    const Int room = std::max<Int>(wanted / count, axis.cache_block);
    const Int even = ceil_div(axis.extent, ceil_div(axis.extent, room + room / 4));
    const Int unit = i == list[0] || (!axis.window && even > 2 * multiple) ? multiple : 1;
    axis.cache_block = std::min(axis.extent, round_up(even, unit));
    if (axis.is_cut()) return;
    count *= axis.extent;
  }
}

class WindowPlanner {
 public:
  WindowPlanner(const Problem& problem, const Isa& target)
      : given_(problem, target), width_(given_.vector_lanes()) {
    const Int weights = problem.extent_of(Role::n);
    const AxisList pixels = axes_by_stride(problem, Role::m, A);
    const AxisList by_window = axes_by_stride(problem, Role::k, A);
    const bool can_slide = given_.sliding_tiles();
    if (can_slide && (weights <= kMostSlidingColumns || problem.types.takes_maximum)) {
      for (const AxisList& lanes : lane_choices(pixels)) {
        for (const AxisList& sum : orders_of_sliding_sum(pixels, lanes))
          add_patches(Kernel::sliding, lanes, sum);
      }
    }
    if (problem.types.takes_maximum) return;

    for (const AxisList& lanes : lane_choices(by_window)) {
      AxisList others;
      for (int i : by_window) {
        if (!lanes.contains(i)) others.push_back(i);
      }
      add_patches(Kernel::dot, lanes, others);
    }
    if (const AxisList groups = axes_by_stride(problem, Role::batch, A); !groups.empty())
      for (const AxisList& sum : orders_of_sum()) add_patches(Kernel::lanewise, {groups[0]}, sum);
    if (!pixels.empty() && (weights > 1 || !can_slide)) {
      for (const AxisList& lanes : lane_choices(pixels)) {
        if (weights > 1) add_panels(lanes);
        if (weights > kMostRowsOverPatch) continue;
        for (const AxisList& sum : orders_of_sum()) add_patches(Kernel::outer, lanes, sum);
      }
    }
    if (weights > 1) {
      for (const AxisList& sum : orders_of_sum()) add_rows(sum);
    }
  }

  std::vector<Plan> plans;

 private:
  // The leading axes of a list, for as long as another could fill more vectors; or a longer one.
  std::vector<AxisList> lane_choices(const AxisList& list) const {
    std::vector<AxisList> choices;
    AxisList chain;
    Int count = 1;
    for (int i : list) {
      if (count >= kVectorsOfLongRow * width_) break;
      chain.push_back(i), count *= given_.axes[i].extent;
      choices.push_back(chain);
    }
    if (list.empty()) return {list};
    for (int i : list) {
      if (given_.axes[list[0]].extent >= 2 * width_) break;
      if (i != list[0] && given_.axes[i].extent >= width_)
        return choices.push_back({std::uint8_t(i)}), choices;
    }
    return choices;
  }

  // The kernel's inner loop takes the first axis, and any that continue it once they are packed.
  std::vector<AxisList> orders_of_sum() const {
    const AxisList by_window = axes_by_stride(given_, Role::k, A);
    AxisList longest_first = by_window;
    Int longest = 0;
    for (int i : by_window) longest = std::max(longest, given_.axes[i].extent);
    longest_first.sort_by([&](int i) { return given_.axes[i].extent != longest; });
    if (longest_first == by_window) return {by_window};
    return {by_window, longest_first};
  }

  // Or first the taps that move along the rows of the tiles, which can then share their loads.
  std::vector<AxisList> orders_of_sliding_sum(const AxisList& pixels, const AxisList& lanes) const {
    std::vector<AxisList> orders = orders_of_sum();
    const auto row =
        std::find_if(pixels.begin(), pixels.end(), [&](int i) { return !lanes.contains(i); });
    if (row == pixels.end() || !given_.axes[*row].window) return orders;
    AxisList order = orders[0];
    order.sort_by([&](int i) { return given_.axes[i].window != given_.axes[*row].window; });
    if (std::find(orders.begin(), orders.end(), order) == orders.end()) orders.push_back(order);
    return orders;
  }

  // Its axes are the lanes, then the sum's, and then the others in the window's order.
  Plan arranged(Kernel kernel, bool swaps, const AxisList& lanes, const AxisList& sum) const {
    Plan plan = swaps ? Plan(given_.swapped(), *given_.target) : given_;
    plan.kernel = kernel, plan.swapped_operands = swaps, plan.lane_axes = lanes.size();
    AxisList order = lanes;
    for (int i : sum) order.push_back(i);
    for (Role role : {Role::m, Role::n, Role::batch}) {
      for (int i : axes_by_stride(given_, role, role == Role::n ? C : A)) {
        if (!lanes.contains(i)) order.push_back(i);
      }
    }
    const Axes axes = plan.axes;
    for (int i = 0; i < order.size(); ++i) plan.axes[i] = axes[order[i]];
    return plan;
  }

  static AxisList lanes_of(const Plan& plan) {
    AxisList list;
    for (int i = 0; i < plan.lane_axes; ++i) list.push_back(i);
    return list;
  }
  // Those that are not lanes. Taps come before channels, as overlapping windows save packing.
  static AxisList others_of(const Plan& plan, Role role) {
    AxisList list;
    for (int i = plan.lane_axes; i < plan.axes.size(); ++i) {
      if (plan.axes[i].role == role) list.push_back(i);
    }
    list.sort_by([&](int i) { return !plan.axes[i].window; });
    return list;
  }
  Int elements_in(Int bytes) const { return bytes / given_.element_bytes(); }
  Int l2_share() const { return elements_in(given_.target->l2_bytes) / 4; }

  // The window is B, unfolded into panels, and the weights' rows pass over it.
  void add_panels(const AxisList& lanes) {
    const Plan base = arranged(Kernel::outer, true, lanes, axes_by_stride(given_, Role::k, B));
    for (Int vectors : kPanelVectors) {
      // Few cache blocks should be even, and many should suit tiles of either width.
      const bool is_long = base.axes[0].extent > 8 * vectors * width_;
      Plan plan = base;
      fill_axes(plan, lanes_of(plan), vectors * width_, (is_long ? 6 : 2) * width_);
      const Int count = plan.cache_block().lanes;
      fill_axes(plan, others_of(plan, Role::k), std::min(kMostDepth, 2 * l2_share() / count));
      // Rows that lie a large power of two apart crowd into few of L2's sets.
      const AxisList rows = others_of(plan, Role::m);
      const Int apart = rows.empty() ? 0 : plan.axes[rows[0]].stride[A];
      const Int crowding = std::min(elements_in(apart & -apart), l2_share() / 12);
      fill_axes(plan, rows, l2_share() / std::max({plan.cache_block().depth, count, crowding}), 12);
      plan.packed[B] = true;
      plan.packed[A] = plan.cache_block().depth > 1 &&
                       (steps_of(plan) < plan.cache_block().depth ||
                        plan.axes[plan.step_axis()].stride[A] != plan.element_bytes());
      add(plan);
      if (count == base.extent_of(Role::n)) break;
    }
  }

  // The window is A, whose rows pass over panels of the weights.
  void add_rows(const AxisList& sum) {
    const AxisList lanes{axes_by_stride(given_, Role::n, C)[0]};
    const Plan base = arranged(Kernel::outer, false, lanes, sum);
    const bool is_short = sum.size() > 1 && base.axes[1].extent <= kVectorsOfShortSum * width_;
    for (AxisList steps : {AxisList{1}, AxisList{1, 2}}) {
      if (steps.size() > 1 && !is_short) break;
      steps.truncate(sum.size());
      for (Int depth : kDepthsOfRows) {
        Plan plan = base;
        if (steps.size() > 1) plan.axes[1].cache_block = plan.axes[1].extent;
        fill_axes(plan, others_of(plan, Role::k), depth, width_);
        if (steps.size() > 1 && plan.axes[1].is_cut()) continue;
        // Fewer rows would fetch the weights more often, and only serve where more do not fit.
        for (Int rows = kMostRows; rows > 0 && !add_rows_of(plan, steps, rows);) rows /= 4;
        add_rows_of(plan, steps, kMostRows / 2);
        if (plan.cache_blocks_of(Role::k) == 1) break;
      }
    }
  }

  // The plan has its depth. `steps` are the axes that are contiguous in a patch.
  bool add_rows_of(Plan plan, const AxisList& steps, Int rows) {
    fill_axes(plan, others_of(plan, Role::m), rows, 6);
    const Int side = std::max(plan.cache_block().depth, plan.cache_block().rows);
    fill_axes(plan, lanes_of(plan), std::max(l2_share() / side, 2 * width_), 2 * width_);
    plan.packed[B] = true;
    const bool is_in_order = steps.empty() || plan.axes[1].stride[A] == plan.element_bytes();
    if (!is_in_order || plan.must_pack(A) || steps.size() > 1) pack_as_patch(plan, steps);
    return add(plan);
  }

  // The lanes run along the window, and each of its vectors meets few weights.
  void add_patches(Kernel kernel, const AxisList& lanes, const AxisList& sum) {
    const bool swaps = kernel == Kernel::outer;
    const Plan base = arranged(kernel, swaps, lanes, sum);
    for (Int vectors : kPatchVectors) {
      Plan plan = base;
      fill_axes(plan, lanes_of(plan), vectors * width_, kMaxSlidingNr * width_);
      const auto is_cut = [&](int i) { return plan.axes[i].is_cut(); };
      // With fewer lanes than that, another choice of their axes is the same.
      if (plan.lane_axes > 1 && is_cut(plan.lane_axes - 2)) continue;
      for (Int bytes : kPatchBytes) add_patch(plan, elements_in(bytes));
      if (plan.lane_axes == 0 || !is_cut(plan.lane_axes - 1)) break;
    }
  }

  // The plan has its lanes. It gets about so many elements of the window, or else the fewest rows.
  void add_patch(const Plan& with_lanes, Int elements) {
    const Int least_rows = with_lanes.kernel == Kernel::dot ? kLeastDotRows : kLeastPatchRows;
    Plan plan = with_patch(with_lanes, elements, least_rows);
    // Strides and long windows make a patch larger than its result.
    const Int excess = elements_in(view_of(plan, plan.window_operand()).bytes) / elements;
    if (excess > 1) plan = with_patch(with_lanes, elements / excess, least_rows);
    if (!add(plan)) add(with_patch(with_lanes, 1, 1));
  }

  Plan with_patch(Plan plan, Int elements, Int least_rows) const {
    const bool is_dot = plan.kernel == Kernel::dot;
    const Role pixels = plan.swapped_operands ? Role::n : Role::m;
    const Int lanes = plan.cache_block().lanes;
    // Taps are never cut for a maximum, which cannot be added up from parts.
    const Int depth = plan.types.takes_maximum ? plan.extent_of(Role::k)
                      : is_dot                 ? std::max<Int>(elements / lanes, 1)
                                               : kMostDepth;
    fill_axes(plan, others_of(plan, Role::k), depth);
    fill_axes(plan, others_of(plan, swapped_role(pixels)), kMostRowsOverPatch);
    const Int each = is_dot ? lanes * plan.cache_block().depth : lanes;
    fill_axes(plan, others_of(plan, pixels), std::max(elements / each, least_rows));
    const CacheBlockShape block = plan.cache_block();
    fill_axes(plan, others_of(plan, Role::batch),
              elements / (each * (plan.swapped_operands ? block.columns : block.rows)));
    if (plan.must_pack(plan.window_operand())) pack_as_patch(plan, lanes_of(plan));
    return plan;
  }

  // Unless a packed cache block would be too large.
  bool add(Plan plan) {
    for (int operand : {A, B, C}) plan.packed[operand] |= plan.must_pack(operand);
    plan.cycles = window_cycles(plan);
    for (int operand : {A, B, C}) {
      if (view_of(plan, operand).bytes > kMaxPackedCacheBlock) return false;
    }
    return plans.push_back(plan), true;
  }

  const Plan given_;
  const Int width_;
};

// As in a weight's gradient, whose result alone would not keep many threads busy.
void split_long_sum(Plan& plan) {
  if (plan.extent_of(Role::k) <
          kSidesOfLongSum * (plan.extent_of(Role::m) + plan.extent_of(Role::n)) ||
      plan.cache_blocks_of(Role::k) < kLeastSplitBlocks) {
    return;
  }
  Plan split = plan;
  split.cycles = total_cycles(split);
  split_sum(split);
  // Its cuts must leave the inner lanes of a patch whole.
  for (int i = 0; i + 1 < plan.patch_lanes.size(); ++i) {
    if (split.axes[plan.patch_lanes[i]].is_cut()) return;
  }
  split.cycles = plan.cycles, plan = split;
}

}  // namespace

std::vector<Plan> window_plans(const Problem& problem, const Isa& target) {
  const InFloatMode standard;
  std::vector<Plan> plans = WindowPlanner(problem, target).plans;
  std::stable_sort(plans.begin(), plans.end(),
                   [](const Plan& x, const Plan& y) { return x.cycles < y.cycles; });
  for (Plan& plan : plans) split_long_sum(plan);
  return plans;
}

}  // namespace tilemul
