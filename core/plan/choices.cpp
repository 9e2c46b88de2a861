#include "plan/choices.h"

#include <cstdlib>

#include "plan/recast.h"

namespace tilemul {
namespace {

// Where an operand does not move along an axis, that axis sorts last.
std::uint64_t distance(const Axis& axis, int operand) {
  return static_cast<std::uint64_t>(std::abs(axis.stride[operand])) - 1;
}

// Within each role, by the strides of the largest operand that has it.
void order_axes(Problem& problem) {
  double bytes[3];
  for (int operand : {A, B, C}) {
    bytes[operand] = problem.stored_bytes(operand);
    for (const Axis& axis : problem.axes) {
      if (axis.stride[operand] != 0) bytes[operand] *= real(axis.extent);
    }
  }
  int lead[4];
  for (Role role : {Role::batch, Role::m, Role::n, Role::k}) {
    int& largest = lead[int(role)] = -1;
    for (int operand : {A, B, C}) {
      if (has(operand, role) && (largest < 0 || bytes[operand] > bytes[largest])) largest = operand;
    }
  }
  problem.axes.sort_by(
      [&](const Axis& axis) { return std::pair(axis.role, distance(axis, lead[int(axis.role)])); });
}

// Lists the plans of one kernel, which differ in the axes that their lanes span.
struct Chooser {
  const Plan& base;  // has only its problem and its family so far
  bool swapped;
  Kernel kernel;
  std::vector<Plan>& plans;
  AxisList tried[15] = {};  // five for each operand
  int tried_count = 0;

  void add_all(Role role) {
    AxisList all;
    for (int i = 0; i < base.axes.size(); ++i) {
      if (base.axes[i].role == role) all.push_back(i);
    }
    if (all.size() <= 1) return add(all);
    for (int operand : {A, B, C}) {
      if (has(operand, role)) follow(operand, all);
    }
  }

  // Adds the choices of lanes that follow one operand's order in memory.
  void follow(int operand, AxisList list) {
    const Axes& axes = base.axes;
    const Int width = base.vector_lanes();
    const Int element = base.stored_bytes(operand);
    list.sort_by([&](int i) { return distance(axes[i], operand); });

    AxisList chain{list[0]};
    Int count = axes[list[0]].extent;
    if (count > 2) add(chain);
    for (int i = 1; i < list.size() && axes[list[0]].stride[operand] == element; ++i) {
      if (axes[list[i]].stride[operand] != count * element || count >= 64 * width) break;
      chain.push_back(list[i]);
      count *= axes[list[i]].extent;
    }
    add(chain);
    if (count >= 4 * width) return;

    // Those lanes are too few. Span several axes, or leave out the axes within the operand's first
    // 16 bytes, which the packer can transpose.
    add(enough(list, 8 * width));
    while (list.size() > 1 && distance(axes[list[0]], operand) < 15) list.erase(0);
    add(enough(list, 4 * width));
    list.sort_by([&](int i) { return -axes[i].extent; });
    if (axes[list[0]].extent >= width) add({list[0]});
  }

  // The first axes of the list that together have `wanted` elements.
  AxisList enough(AxisList list, Int wanted) const {
    int size = 0;
    for (Int count = 1; size < list.size() && count < wanted; ++size) {
      count *= base.axes[list[size]].extent;
    }
    list.truncate(size);
    return list;
  }

  void add(const AxisList& lanes) {
    if (std::find(tried, tried + tried_count, lanes) != tried + tried_count) return;
    tried[tried_count++] = lanes;
    Plan& plan = plans.emplace_back(base);
    plan.kernel = kernel, plan.swapped_operands = swapped;
    plan.choice = static_cast<int>(plans.size()) - 1, plan.lane_axes = lanes.size();
    plan.axes.truncate(0);
    for (int i : lanes) plan.axes.push_back(base.axes[i]);
    for (int i = 0; i < base.axes.size(); ++i) {
      if (!lanes.contains(i)) plan.axes.push_back(base.axes[i]);
    }
  }
};

// `swapped` is the same product as B times A.
void add_choices(const Plan& given, const Plan& swapped, std::vector<Plan>& plans) {
  const Int m = given.extent_of(Role::m), n = given.extent_of(Role::n);
  const bool is_stack = given.extent_of(Role::batch) > 1;
  // Rows are cheaper than columns, so where either way works, the longer side becomes the rows.
  const Plan& tall = n > m ? swapped : given;
  const std::size_t before = plans.size();

  const auto add = [&](const Plan& base, bool is_swapped, Kernel kernel, Role lanes) {
    Chooser{base, is_swapped, kernel, plans}.add_all(lanes);
  };
  // With a single lane, only the tiny kernel is any good.
  const bool is_tiny = given.family->tiny && given.has_tiny_sums() &&
                       given.extent_of(Role::k) > 1 && (is_stack ? m <= kMaxTinySide : m > 1);
  if (n > 1 || is_tiny) add(given, false, Kernel::outer, Role::n);
  if (m > 1) add(swapped, true, Kernel::outer, Role::n);
  if (given.has_planes || has_tile_registers(*given.family)) return;
  if (is_stack && given.k_pack.size == 1) add(tall, n > m, Kernel::lanewise, Role::batch);
  if (given.extent_of(Role::k) > 1 || plans.size() == before)
    add(tall, n > m, Kernel::dot, Role::k);
}

}  // namespace

std::vector<Plan> lane_choices(const Problem& problem, const Isa& target) {
  Problem given = problem;
  order_axes(given);
  std::vector<Plan> plans;
  plans.reserve(16);
  add_choices({given, target}, {given.swapped(), target}, plans);

  const auto plan_of = [](const KPacked& x) {
    return Plan(x.problem, *x.kernels.target, *x.kernels.family);
  };
  for (bool on_tiles : {false, true}) {
    // An instruction that takes operands of two signs has a family for either order.
    if (const std::optional<KPacked> k_packed = as_k_packs(given, target, on_tiles))
      add_choices(plan_of(*k_packed),
                  plan_of(as_k_packs(given.swapped(), target, on_tiles).value()), plans);
  }
  return plans;
}

}  // namespace tilemul
