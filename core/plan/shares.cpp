#include "plan/shares.h"

#include <cstdlib>

#include "plan/cache_blocks.h"
#include "plan/cost/plan_cost.h"
#include "plan/packed_layout.h"

namespace tilemul {
namespace {

constexpr double kCyclesPerThread = 10000;  // less is not worth a handover
constexpr Int kMaxSplits = 64;
// Writing and adding a partial sum takes these cycles, which may be these shares of the product's:
// less if the result has cache blocks enough to share already.
constexpr double kPartialSumCycles = 200, kPartialByteCycles = 0.2;
constexpr double kSplitShare = 0.03, kSpareSplitShare = 0.01;
// How much cutting K may slow a plan whose result could be shared, or that fewer splits serve.
constexpr double kSlowdownIfShareable = 1.06, kSlowdownOfManySplits = 1.25;

}  // namespace

void split_sum(Plan& plan) {
  const Int blocks = plan.output_cache_blocks();
  if (blocks >= kMaxSplits / 2 || plan.cycles < 2 * kCyclesPerThread) return;
  Plan split = plan;
  split.packed[C] = true;
  const Int c_bytes = view_of(split, C).bytes;
  const double bytes = real(blocks * c_bytes);
  const double allowed = plan.cycles * (blocks >= 8 ? kSpareSplitShare : kSplitShare);
  const double affordable = std::min({plan.cycles / kCyclesPerThread, kPartialBytes / bytes,
                                      allowed / (kPartialByteCycles * bytes + kPartialSumCycles)});
  Int splits = 1;
  while (splits * blocks < kMaxSplits && 2.0 * real(splits) <= affordable) splits *= 2;

  const Int tiles =
      plan.extent_of(Role::batch) * plan.extent_of(Role::m) * plan.extent_of(Role::n) /
      (plan.mr * plan.nr * (plan.kernel == Kernel::dot ? 1 : 16 * plan.vector_lanes()));
  const bool can_share_result = tiles >= kMaxSplits;

  int slowest = -1;  // of the K axes that have more than one element in a cache block
  for (int i = 0; i < split.axes.size(); ++i) {
    if (split.axes[i].role == Role::k && (slowest < 0 || split.axes[i].cache_block > 1))
      slowest = i;
  }
  if (slowest < 0 || c_bytes > kMaxPackedCacheBlock) return;
  const Axis& whole = plan.axes[slowest];
  Int& cut = split.axes[slowest].cache_block;
  // Splits of so many cache blocks may differ by one. Cutting a short axis finer would cost more.
  const Int blocks_for_slack = whole.cache_block < 16 ? 4 : 16;
  for (; splits > 1; splits /= 2) {
    for (Int more = 0; more < splits; ++more) {
      cut = whole.cache_block;
      if (more > 0) cut_axis(split, slowest, whole.cache_blocks() + more);
      const Int depth_blocks = split.cache_blocks_of(Role::k);
      if (cut > whole.cache_block) continue;
      if (depth_blocks % splits != 0 && depth_blocks < blocks_for_slack * splits) continue;
      split.split_k = splits;
      limit_ragged_axes(split);
      const double most_slowdown = can_share_result ? kSlowdownIfShareable
                                   : splits > 8     ? kSlowdownOfManySplits
                                                    : 1e9;
      if (total_cycles(split) > most_slowdown * plan.cycles) break;
      plan = split;
      return;
    }
  }
}

int threads_worth(double cycles, int threads) {
  return static_cast<int>(std::clamp<double>(cycles / kCyclesPerThread, 1, threads));
}

void share_cache_blocks(Plan& plan, int threads) {
  // Of many threads some will be slow, and the others need something to take from them.
  constexpr double kCyclesOfSpareItem = 16 * kCyclesPerThread;
  const Int least_each = threads > 4 && plan.cycles > 4 * threads * kCyclesOfSpareItem ? 4 : 1;
  bool spent[kMaxAxes] = {};
  for (;;) {
    const Int items = plan.output_cache_blocks() * plan.split_k;
    if ((items % threads == 0 && items >= least_each * threads) || items >= 8 * threads) break;
    // Cut what both operands have, else what the larger one has, so that little is read twice.
    const bool b_is_larger = plan.footprint(B).bytes > 2 * plan.footprint(A).bytes;
    int best = -1;
    std::pair<int, Int> best_rank;
    for (int i = 0; i < plan.axes.size(); ++i) {
      const Axis& axis = plan.axes[i];
      const bool inner_lane =
          i + 1 < plan.lane_axes && (plan.axes[i + 1].cache_block > 1 || plan.packs_patch);
      if (axis.role == Role::k || axis.tag || axis.cache_block == 1 || spent[i] || inner_lane)
        continue;
      const int preference = axis.role == Role::batch ? 2 : (axis.role == Role::n) == b_is_larger;
      const std::pair rank(preference, std::abs(axis.stride[C]));
      if (best < 0 || rank > best_rank) best = i, best_rank = rank;
    }
    if (best < 0) break;
    Axis& axis = plan.axes[best];
    const Int before = axis.cache_block, count = axis.cache_blocks();
    for (Int more = 1; axis.cache_block >= before && more <= count; ++more)
      cut_axis(plan, best, count + more);
    if (axis.cache_block >= before ||
        (best == 0 && plan.lane_axes > 0 && axis.cache_block < plan.vector_lanes())) {
      axis.cache_block = before;
      spent[best] = true;
    }
  }
  limit_ragged_axes(plan);
}

}  // namespace tilemul
