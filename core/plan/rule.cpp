#include "plan/rule.h"

#include <climits>
#include <cstdlib>
#include <utility>

#include "plan/cache_blocks.h"
#include "plan/choices.h"
#include "plan/cost/kernel_cost.h"

namespace tilemul {
namespace {

// From here on, a search costs a small part of the product and its blocking begins to pay.
constexpr double kMostVectorSteps = 160000;
// Idle lanes may waste this many steps: comparing the other kernels would take longer.
constexpr Int kNegligibleSteps = 256;

// What the caches add to the kernels' cycles. Those only decide how many threads take part.
constexpr double kCacheStalls = 1.15;

// A matrix product or a stack of them, of a type that the kernels read as it is, within the cache.
bool is_small(const Plan& plan) {
  if (plan.no_output || plan.no_terms || plan.tables) return false;
  bool is_taken[4] = {};
  for (const Axis& axis : plan.axes) {
    if (std::exchange(is_taken[int(axis.role)], true)) return false;
  }
  if (plan.terms() > kMostVectorSteps * real(plan.vector_lanes())) return false;
  const Int m = plan.extent_of(Role::m), n = plan.extent_of(Role::n), k = plan.extent_of(Role::k);
  const Int bytes = plan.extent_of(Role::batch) * (m * k + k * n + m * n) * plan.element_bytes();
  return plan.is_plain(A) && plan.is_plain(B) && plan.is_plain(C) && k <= kMostDepthByRule &&
         bytes <= plan.target->l2_bytes / 2 &&
         k * std::max(m, n) * plan.element_bytes() <= kMostRereadBytesByRule;
}

// Puts the outer kernel's lanes along N, if B and C lie that way and few lanes would be idle.
bool takes_lanes_as_they_lie(Plan& plan) {
  const auto is_n = [](const Axis& axis) { return axis.role == Role::n; };
  Axis* const n = std::find_if(plan.axes.begin(), plan.axes.end(), is_n);
  const Int element = plan.element_bytes(), width = plan.vector_lanes();
  if (n == plan.axes.end() || n->stride[B] != element || n->stride[C] != element) return false;
  const Int idle = -n->extent & (width - 1);
  const double idle_steps = plan.terms() * double(idle) / double(n->extent * width);
  const bool is_stack_of_narrow = n->extent < width && plan.extent_of(Role::batch) > 1;
  if (is_stack_of_narrow || (3 * idle > n->extent && idle_steps > kNegligibleSteps)) return false;
  std::rotate(plan.axes.begin(), n, n + 1);
  plan.lane_axes = 1;
  return true;
}

// The widest tile is not always best: take the one that loads least for each step of the sum.
void tile_one_cache_block(Plan& plan) {
  for (Axis& axis : plan.axes) axis.cache_block = axis.extent;
  const CacheBlockShape block = plan.cache_block();
  const auto rows = static_cast<unsigned>(block.rows),
             vectors = static_cast<unsigned>(plan.vectors_for(block.lanes));
  const TileTable& table = plan.tiles();
  unsigned least = UINT_MAX;
  for (unsigned width = 1; width <= std::min<unsigned>(kMaxNr, vectors); ++width) {
    const unsigned height = tallest_tile(table, rows, width);
    if (height == 0) break;
    // B comes from further away than A, so its loads count double.
    const unsigned loads =
        2 * vectors * ((rows + height - 1) / height) + rows * ((vectors + width - 1) / width);
    if (loads < least) least = loads, plan.mr = int(height), plan.nr = int(width);
  }
  plan.cycles = kernel_cycles(plan, block, block.depth, plan.mr, plan.nr);
}

// A copy pays where many tiles read what L1 would not keep for them. Rows that lie a multiple of
// 512 bytes apart crowd into a few of its sets.
void pack_what_pays(Plan& plan) {
  constexpr Int kKeptBytes = 24 << 10, kCrowdingStride = 512, kManyRows = 32, kManyPanels = 4;
  const int step = plan.step_axis();
  if (step < 0) return;
  const Axis& k = plan.axes[step];
  const CacheBlockShape block = plan.cache_block();
  const auto outgrows_l1 = [&](int operand, Int bytes_per_step) {
    const bool crowds = k.stride[operand] % kCrowdingStride == 0;
    return k.extent * std::max(bytes_per_step, crowds ? kCrowdingStride : 0) >= kKeptBytes;
  };
  const Int element = plan.element_bytes();
  const bool must_pack_b = plan.packed[B];
  plan.packed[B] |= block.rows >= kManyRows && outgrows_l1(B, block.lanes * element);
  plan.packed[A] |= block.lanes >= kManyPanels * plan.nr * plan.vector_lanes() &&
                    std::abs(k.stride[A]) > 64 && outgrows_l1(A, 64);
  // With vectors as wide as a cache line, B's copy is not worth a pass of its own.
  if (plan.target->vector_bytes >= 64 && !plan.packs_b_in_tiles()) plan.packed[B] = must_pack_b;
}

}  // namespace

std::optional<Plan> plan_by_rule(const Problem& problem, const Isa& target) {
  std::optional<Plan> plan(std::in_place, problem, target);
  if (!is_small(*plan)) {
    plan.reset();
  } else if (takes_lanes_as_they_lie(*plan)) {
    tile_one_cache_block(*plan);
  } else {
    plan.reset();
    for (Plan& choice : lane_choices(problem, target)) {
      make_one_cache_block(choice);
      if (!plan || choice.cycles < plan->cycles) plan = choice;
    }
  }
  if (!plan) return plan;
  if (plan->kernel == Kernel::outer) pack_what_pays(*plan);
  plan->cycles *= kCacheStalls;
  return plan;
}

}  // namespace tilemul
