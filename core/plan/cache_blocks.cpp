#include "plan/cache_blocks.h"

#include <cstdlib>

#include "plan/cost/kernel_cost.h"
#include "plan/packed_layout.h"
#include "plan/recast.h"

namespace tilemul {
namespace {

constexpr int kMaxRaggedAxes = 4;  // each doubles the number of cache block shapes
constexpr double kMostUnblockedBytes = 48 << 10;

// What an axis's extent in a cache block should be a multiple of.
Int block_multiple(const Plan& plan, int index) {
  const Axis& axis = plan.axes[index];
  if (index == 0 && plan.lane_axes > 0) {
    return plan.vector_lanes() * (plan.kernel == Kernel::dot ? 1 : plan.nr);
  }
  if (has_tile_registers(*plan.family) && axis.role != Role::n && axis.role != Role::batch)
    return axis.role == Role::m ? plan.mr : plan.family->steps;
  for (int operand : {A, B, C}) {
    const Int element = plan.stored_bytes(operand);
    if (axis.stride[operand] == element && axis.cache_block >= 24) {
      return axis.role == Role::m ? 24 : 8;  // whole 128-bit parts, and whole tiles of any height
    }
  }
  return axis.role == Role::m ? plan.mr : 1;
}

// Enlarges a plan's cache block, as far as the three operands' parts of it fit a capacity together.
class Grower {
 public:
  explicit Grower(Plan& plan) : plan_(plan) {
    set_capacity(plan.target->l2_bytes * 3 / 4);
    for (int operand : {A, B, C}) elements_[operand] = plan.elements_per_block(operand);
  }

  void set_capacity(Int bytes) { capacity_ = bytes / plan_.element_bytes(); }
  Int elements() const { return elements_[A] + elements_[B] + elements_[C]; }

  // Towards `wanted` elements over all axes of a role, or over the lanes alone.
  void grow_role(Role role, Int wanted, bool lanes_only = false) {
    const int end = lanes_only ? plan_.lane_axes : plan_.axes.size();
    Int count = 1;
    for (int i = 0; i < end; ++i)
      count *= plan_.axes[i].role == role ? plan_.axes[i].cache_block : 1;
    for (int i = 0; i < end && count < wanted; ++i) {
      const Axis& axis = plan_.axes[i];
      if (axis.role != role) continue;
      const Int others = count / axis.cache_block;
      grow_axis(i, (wanted + others / 2) / others);
      count = others * axis.cache_block;
    }
  }

  // Towards contiguous runs of `bytes` in an operand, whose axes are in `order`. K axes grow only
  // with `deepen`.
  void grow_run(int operand, const AxisList& order, Int bytes, bool deepen) {
    Int run = plan_.stored_bytes(operand);
    for (int i : order) {
      const Axis& axis = plan_.axes[i];
      const Int stride = std::abs(axis.stride[operand]);
      if (run >= bytes || stride > run + 32) return;
      if (deepen || axis.role != Role::k) grow_axis(i, ceil_div(bytes, stride));
      if (axis.is_cut()) return;
      run += stride * (axis.cache_block - 1);
    }
  }

 private:
  void grow_axis(int index, Int block) {
    Axis& axis = plan_.axes[index];
    if (block <= axis.cache_block || axis.cache_block == axis.extent || axis.tag) return;
    Int fixed = 0, per_step = 0, without[3];
    for (int operand : {A, B, C}) {
      const bool grows = has(operand, axis.role);
      without[operand] = grows ? elements_[operand] / axis.cache_block : elements_[operand];
      (grows ? per_step : fixed) += without[operand];
    }
    // A cache block that is a little too large is better than a sliver left over.
    if (axis.extent <= block + block / 2) block = axis.extent;
    axis.cache_block = std::max(axis.cache_block, std::min(block, (capacity_ - fixed) / per_step));
    for (int operand : {A, B, C}) {
      if (has(operand, axis.role)) elements_[operand] = without[operand] * axis.cache_block;
    }
  }

  Plan& plan_;
  Int capacity_;
  Int elements_[3];
};

void grow_cache_blocks(Plan& plan, const CacheBlockShape& whole, Int depth) {
  const Int l2 = plan.target->l2_bytes, element = plan.element_bytes();
  const Int width = plan.vector_lanes();
  const bool is_dot = plan.kernel == Kernel::dot;
  const Int n = plan.extent_of(Role::n);

  // Operands that come from beyond the cache, largest first.
  double bytes[3];
  AxisList orders[3];
  ShortList<int> far;
  for (int operand : {A, B, C}) {
    bytes[operand] = plan.footprint(operand).bytes;
    if (bytes[operand] > real(l2) / 4 || plan.packed[operand]) {
      far.push_back(operand);
      orders[operand] = plan.by_stride(operand);
    }
  }
  far.sort_by([&](int operand) { return -bytes[operand]; });

  Grower grower(plan);
  const Int tile_lanes = width * (is_dot ? 4 : plan.nr);
  grower.grow_role(plan.lane_role(), std::max(tile_lanes, 4 * width), true);
  for (int operand : far) grower.grow_run(operand, orders[operand], 128, true);

  // B's cache block stays in L2 while rows of A pass through L1.
  const Int b_elements = l2 / 4 / element;
  if (depth == 0) {
    depth = std::clamp<Int>(b_elements / std::min<Int>(n, 512 / element),
                            whole.rows <= 64 ? 128 : 256, 8192 / element);
    if (plan.kernel == Kernel::lanewise) depth = 32;
  }
  grower.grow_role(Role::m, plan.mr);
  grower.grow_role(Role::k, depth);
  grower.grow_role(Role::m, whole.rows <= 64 ? 64 : 24);
  const Int block_depth = plan.cache_block().depth * (is_dot ? plan.cache_block().lanes : 1);
  grower.grow_role(Role::n, std::min<Int>(b_elements / block_depth, 256));

  // Spare room goes to long runs, which memory delivers faster, and then to dwarfing the overhead.
  grower.set_capacity(l2 / 4);
  for (Int run : {512, 2048, 8192}) {
    for (int operand : far) {
      if (bytes[operand] * 16 >= bytes[far[0]])
        grower.grow_run(operand, orders[operand], run, false);
    }
  }
  for (Role role : {Role::m, Role::n, Role::batch}) {
    const CacheBlockShape block = plan.cache_block();
    const Int terms = block.lanes * block.batch * block.rows * block.columns * block.depth;
    const Int times =
        std::min(ceil_div(16384 / element, grower.elements()), ceil_div(8192 * width, terms));
    const Int now = (role == Role::m   ? block.rows
                     : role == Role::n ? block.columns
                                       : block.batch) *
                    (role == plan.lane_role() ? block.lanes : 1);
    if (times > 1) grower.grow_role(role, now * times);
  }
}

// Of one cache block, in all three operands.
double block_bytes(const Plan& plan) {
  double elements = 0;
  for (int operand : {A, B, C}) elements += real(plan.elements_per_block(operand));
  return elements * real(plan.element_bytes());
}

// Chooses the tile and the packing that cannot be avoided. Returns the cycles of one cache block.
double settle(Plan& plan) {
  for (int operand : {B, A, C}) plan.packed[operand] = plan.must_pack(operand);
  return choose_tile(plan, plan.cache_block(), inner_steps(plan));
}

}  // namespace

void cut_axis(Plan& plan, int index, Int count) {
  Axis& axis = plan.axes[index];
  const Int even = ceil_div(axis.extent, count);
  Int multiple = block_multiple(plan, index);
  // Among many tiles, a narrower one costs less than uneven shares for the threads.
  const bool is_uneven = 16 * (round_up(even, multiple) - even) > even;
  if (index == 0 && plan.lane_axes > 0 && count <= 8 && even >= (is_uneven ? 3 : 6) * multiple)
    multiple = plan.vector_lanes();
  axis.cache_block = std::min(axis.extent, even > multiple / 2 ? round_up(even, multiple) : even);
  // Kernels come in every height, so rows need not leave a sliver.
  const Int rest = axis.extent - axis.cache_block;
  if (axis.role == Role::m && rest > 0 && 3 * rest <= axis.cache_block) axis.cache_block = even;
}

void limit_ragged_axes(Plan& plan) {
  int ragged = 0;
  // K first, so that its cuts do not depend on how the others are shared among threads.
  for (bool summed : {true, false}) {
    for (Axis& axis : plan.axes) {
      if ((axis.role == Role::k) != summed || axis.extent % axis.cache_block == 0) continue;
      if (++ragged <= kMaxRaggedAxes || axis.tag) continue;
      while (axis.extent % axis.cache_block != 0) --axis.cache_block;
    }
  }
}

void make_one_cache_block(Plan& plan) {
  for (Axis& axis : plan.axes) axis.cache_block = axis.extent;
  plan.cycles = settle(plan);
  for (int operand : {A, B, C}) plan.cycles += move_cycles(plan, operand);
}

void size_cache_blocks(Plan& plan, Int depth) {
  const Axes given = plan.axes;
  for (Axis& axis : plan.axes) axis.cache_block = axis.tag ? axis.cache_block : axis.extent;
  settle(plan);
  const CacheBlockShape whole = plan.cache_block();
  if (block_bytes(plan) <= kMostUnblockedBytes) return;

  plan.axes = given;
  grow_cache_blocks(plan, whole, depth);
  for (int i = 0; i < plan.axes.size(); ++i) {
    const Axis& axis = plan.axes[i];
    if (axis.cache_block > 1 && axis.is_cut() && !axis.tag) cut_axis(plan, i, axis.cache_blocks());
  }
  limit_ragged_axes(plan);
  settle(plan);
}

bool size_for_stationary_b(Plan& plan) {
  const int step = plan.step_axis(), depth = plan.stationary_depth();
  if (depth == 0 || step < 0 || plan.lane_axes == 0 ||
      plan.extent_of(Role::m) > kMostStationaryRows || plan.axes[step].extent < 4 * depth) {
    return false;
  }
  for (Axis& axis : plan.axes) axis.cache_block = axis.role == Role::m ? axis.extent : 1;
  plan.axes[step].cache_block = depth;
  // The sums stay in L2, and are as wide as that allows: B is then read in long runs.
  const Int lanes = plan.target->l2_bytes / 4 / plan.element_bytes() / plan.extent_of(Role::m);
  plan.axes[0].cache_block = std::min(lanes, plan.axes[0].extent);
  if (!settle_cache_blocks(plan)) return false;
  resize_axis(plan, 0, lanes);
  return plan.is_b_stationary();
}

bool resize_axis(Plan& plan, int index, Int block) {
  Axis& axis = plan.axes[index];
  if (axis.tag == kPlanesTag) return false;
  const Int before = axis.cache_block;
  axis.cache_block = std::clamp<Int>(block, 1, axis.extent);
  if (axis.cache_block > 1)
    cut_axis(plan, index, (axis.extent + axis.cache_block / 2) / axis.cache_block);
  limit_ragged_axes(plan);
  return axis.cache_block != before && settle_cache_blocks(plan);
}

bool settle_cache_blocks(Plan& plan) {
  limit_ragged_axes(plan);
  if (block_bytes(plan) > real(2 * plan.target->l2_bytes)) return false;
  settle(plan);
  return true;
}

void bound_packed_cache_blocks(Plan& plan) {
  for (int operand : {A, B, C}) {
    while (plan.packed[operand] && view_of(plan, operand).bytes > kMaxPackedCacheBlock) {
      Axis* largest = nullptr;
      for (int i = plan.axes.size() - 1; i >= 0; --i) {
        Axis& axis = plan.axes[i];
        if (!has(operand, axis.role) || axis.tag || axis.cache_block == 1) continue;
        if (!largest || (i >= plan.lane_axes && axis.cache_block > largest->cache_block))
          largest = &axis;
      }
      if (!largest) break;
      largest->cache_block = ceil_div(largest->cache_block, 2);
      limit_ragged_axes(plan);
    }
  }
}

}  // namespace tilemul
