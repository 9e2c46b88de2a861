#include "plan/cost/window_cost.h"

#include "plan/cost/kernel_cost.h"
#include "plan/cost/stalls.h"
#include "plan/packed_layout.h"
#include "plan/patch.h"

namespace tilemul {
namespace {

constexpr double kIdleShareOfBlock = 0.15;

// The kernel's cycles on all cache blocks. Those at the end of the lanes may waste more of them.
double all_kernel_cycles(Plan& plan) {
  const Int steps = steps_of(plan);
  CacheBlockShape block = plan.cache_block();
  double cycles = choose_tile(plan, block, steps), others = 1;
  for (int i = 0; i < plan.axes.size(); ++i) {
    const Axis& axis = plan.axes[i];
    if (i >= plan.lane_axes || !axis.is_cut() || block.lanes != plan.cache_block().lanes) {
      others *= real(axis.extent) / real(axis.cache_block);
    } else if (axis.cache_block > 1) {
      cycles *= real(axis.extent / axis.cache_block);
      block.lanes = block.lanes / axis.cache_block * (axis.extent % axis.cache_block);
      if (block.lanes) cycles += kernel_cycles(plan, block, steps, plan.mr, plan.nr);
    } else {
      others *= real(axis.extent);
    }
  }
  return cycles * others;
}

}  // namespace

Int steps_of(const Plan& plan) {
  const int first = plan.step_axis();
  if (first < 0) return 1;
  const View a = view_of(plan, A), b = view_of(plan, B);
  Int steps = 1;
  for (int i = first; i < plan.axes.size() && plan.axes[i].role == Role::k; ++i) {
    if (i > first && plan.kernel == Kernel::sliding) break;
    if (a.stride[i] != steps * a.stride[first] || b.stride[i] != steps * b.stride[first]) break;
    steps *= plan.axes[i].cache_block;
  }
  return steps;
}

double window_cycles(Plan& plan) {
  const Costs& cost = *plan.costs;
  const double l2 = real(plan.target->l2_bytes);
  const double depth_blocks = real(plan.cache_blocks_of(Role::k));
  double cycles =
      all_kernel_cycles(plan) + real(plan.output_cache_blocks()) * depth_blocks * cost.cache_block;
  // Windows that are read in place overlap as those of a patch do.
  Plan overlapping = plan;
  if (!plan.packed[plan.window_operand()]) pack_as_patch(overlapping, {});
  Plan patch = patch_plan(overlapping);
  patch.packed[plan.window_operand()] = plan.packed[plan.window_operand()];
  for (int operand : {A, B, C}) {
    const Plan& stored = operand == plan.window_operand() ? patch : plan;
    double blocks = 1;
    for (const Axis& axis : plan.axes)
      blocks *= has(operand, axis.role) ? real(axis.extent) / real(axis.cache_block) : 1;
    const Footprint footprint = stored.footprint(operand);
    const double each = real(footprint.elements * plan.element_bytes()), all = blocks * each;
    // B serves a strip of rows in one visit, and C is visited for each cache block of K.
    const double visits = operand == A   ? real(plan.cache_blocks_of(Role::n))
                          : operand == C ? depth_blocks
                                         : 1;
    const bool is_kept = operand == C || all <= kPackCacheBytes;
    const double reads = is_kept ? 1 + cost.packed_again * (operand == A && visits > 1) : visits;
    cycles +=
        reads * blocks * (move_cycles(stored, operand) + real(footprint.runs) * cost.whole_place);
    if (plan.packed[operand]) cycles += reads * all * cost.packed_past_l1 * misses(each, kL1Bytes);
    cycles += (visits - 1) * all *
              (operand == C ? cost.c_again : cost.kept_past_l2 * misses(all, l2 / 2));
    if (plan.packed[operand]) cycles += reads * all * cost.packed_past_l2 * misses(each, l2 / 2);
  }
  // Threads finish within a cache block of each other.
  return cycles * (1 + kIdleShareOfBlock / real(plan.output_cache_blocks()));
}

}  // namespace tilemul
