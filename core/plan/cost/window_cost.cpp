#include "plan/cost/window_cost.h"

#include "plan/cost/kernel_cost.h"
#include "plan/cost/stalls.h"
#include "plan/packed_layout.h"
#include "plan/patch.h"

namespace tilemul {
namespace {

constexpr double kIdleShareOfBlock = 0.05;
// Weights that the tiles read in place, a part of each row at a time, come late from memory.
constexpr double kWeightsInShortRuns = 1.08;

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

// How often two threads pack each cache block of an operand, if they keep what they have packed.
// They share out the cache blocks along N, and those along M within the one where they meet.
double packings(const Plan& plan, int operand) {
  const double columns = real(plan.cache_blocks_of(Role::n));
  if (operand == C || plan.cache_blocks_of(Role::batch) > 1) return 1;
  if (operand == A) return columns > 1 ? 2 : 1;
  return 1 + (plan.cache_blocks_of(Role::m) > 1) / columns;
}

// Roughly the share of a window's packed elements that are padding.
double padded_share(const Plan& patch) {
  double share = 0;
  for (int d = 0; d < patch.window->axes.size(); ++d) {
    double elements = 1;
    int axes = 0;
    for (const Axis& axis : patch.axes) {
      if (axis.window == d + 1 && axis.extent > 1) elements *= real(axis.extent), ++axes;
    }
    const WindowAxis& along = patch.window->axes[d];
    const double before = real(std::max<Int>(-along.first, 0));
    const double taps = before / real(std::max(along.sum_step, along.result_step));
    share += (axes > 1 ? taps * (before + 1) : 2 * taps) / elements;
  }
  return std::min(share, 1.0);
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
    const double reads = operand == C || all <= kPackCacheBytes ? packings(plan, operand) : visits;
    cycles +=
        reads * blocks * (move_cycles(stored, operand) + real(footprint.runs) * cost.whole_place);
    if (plan.packed[operand]) cycles += reads * all * cost.packed_past_l1 * misses(each, kL1Bytes);
    if (plan.is_window(operand))
      cycles +=
          reads * all / real(plan.element_bytes()) * padded_share(patch) * cost.scattered_lane;
    cycles += (visits - 1) * all *
              (operand == C
                   ? cost.c_again
                   : (plan.packed[A] ? cost.kept_past_l2 : cost.from_memory) * misses(all, l2 / 2));
    if (plan.packed[operand]) cycles += reads * all * cost.packed_past_l2 * misses(each, l2 / 2);
  }
  if (plan.kernel == Kernel::outer && plan.swapped_operands && depth_blocks > 1)
    cycles *= kWeightsInShortRuns;
  // Threads finish within a cache block of each other.
  return cycles * (1 + kIdleShareOfBlock / real(plan.output_cache_blocks()));
}

}  // namespace tilemul
