#include "plan/planner.h"

#include "base/float_mode.h"
#include "plan/cache_blocks.h"
#include "plan/choices.h"
#include "plan/cost/plan_cost.h"
#include "plan/packed_layout.h"
#include "plan/recast.h"
#include "plan/rule.h"
#include "plan/shares.h"

namespace tilemul {
namespace {

constexpr int kMaxCandidates = 24;
constexpr double kCyclesPerTrial = 60000;  // keeps refining to a few percent of one run
constexpr double kMostTrials = 400, kLeastGain = 0.99, kLeastCyclesToTryDepths = 20000;
// How far behind the best a choice of lanes may be, to be tried at other depths, and to be refined.
constexpr double kLagToTry = 1.6, kLagToTryThoroughly = 4, kLagToRefine = 1.5;

template <class Keep>
void score_packings(Plan& sized, Keep keep) {
  for_each_packing(sized, [&](Plan& plan) {
    if (plan.is_widened(plan.streamed())) choose_tile(plan, plan.cache_block(), inner_steps(plan));
    plan.cycles = total_cycles(plan);
    keep(plan);
  });
}

// Lane choices by a lower bound of their cost, which is quick to find.
struct Ranking {
  std::vector<Plan> choices;
  ShortList<double> bounds;
  AxisList order;

  Ranking(const Problem& problem, const Isa& target) : choices(lane_choices(problem, target)) {
    for (const Plan& choice : choices) {
      order.push_back(bounds.size());
      bounds.push_back(choices.size() > 1 ? unblocked_cycles(choice) : 0);
    }
    order.sort_by([&](int i) { return bounds[i]; });
  }
};

// A smaller B stays in the threads' caches, where the B-stationary kernels gain nothing.
bool b_outgrows_l2(const Plan& plan) {
  const Int elements = plan.extent_of(Role::n) * plan.extent_of(Role::k);
  return 2 * elements * plan.stored_bytes(B) >= 5 * plan.target->l2_bytes;
}

// Sizes and scores lane choices, at the depth that pays for most products and then at others.
// Unless it `is_thorough`, it skips hopeless ones, and stops when planning outgrows the product.
template <class Keep>
void explore(const Ranking& ranking, bool is_thorough, bool tries_depths, Keep keep) {
  double best = 1e300, trials = 0;
  const auto score_sized = [&](Plan& sized) {
    double least = 1e300;
    score_packings(sized, [&](const Plan& plan) {
      least = std::min(least, plan.cycles), ++trials;
      keep(plan);
    });
    best = std::min(best, least);
    return least;
  };
  const auto score = [&](Plan choice, Int depth) {
    return size_cache_blocks(choice, depth), score_sized(choice);
  };
  const auto is_spent = [&] { return !is_thorough && trials * kCyclesPerTrial > 3 * best; };
  ShortList<double> scores;
  for (int i : ranking.order) {
    if (is_spent() || (!is_thorough && ranking.bounds[i] > best)) break;
    scores.push_back(score(ranking.choices[i], 0));
  }
  for (int i = 0; i < scores.size() && tries_depths; ++i) {
    const Plan& choice = ranking.choices[ranking.order[i]];
    if (Plan sized = choice; b_outgrows_l2(choice) && size_for_stationary_b(sized))
      score_sized(sized);
    if (scores[i] > best * (is_thorough ? kLagToTryThoroughly : kLagToTry) ||
        choice.kernel == Kernel::dot)
      continue;
    for (Int depth : {96, 32, 8}) {
      if (2 * depth <= choice.extent_of(Role::k) && !is_spent() && best > kLeastCyclesToTryDepths)
        score(choice, depth);
    }
  }
}

// Doubles or halves the cache block along one axis at a time, for as long as that pays and the
// budget of trials lasts.
Plan refined(Plan best, Int trials) {
  // Resizes one axis, and first any other that has to make room for it.
  const auto attempt = [&](int axis, Int cache_block, int other_axis = -1, Int other_extent = 0) {
    Plan trial = best;
    if (other_axis >= 0 && !resize_axis(trial, other_axis, other_extent)) return false;
    if (!resize_axis(trial, axis, cache_block)) return false;
    const double bar = best.cycles * kLeastGain;
    bool is_better = false;
    score_packings(trial, [&](const Plan& plan) {
      --trials;
      if (plan.cycles < std::min(bar, best.cycles)) best = plan, is_better = true;
    });
    return is_better;
  };
  for (bool has_changed = true; has_changed;) {
    has_changed = false;
    for (int i = 0; i < best.axes.size() && trials > 0; ++i) {
      const Axis& axis = best.axes[i];
      has_changed |= attempt(i, axis.cache_block / 2) || attempt(i, axis.cache_block * 2) ||
                     (axis.cache_block * 2 < axis.extent && attempt(i, axis.extent));
    }
    // At the cache's limit, a cache block can only grow along one axis at another's cost.
    for (int i = 0; i < best.axes.size() && !has_changed; ++i) {
      for (int j = 0; j < best.axes.size() && trials > 0; ++j) {
        const Axis &grows = best.axes[i], &shrinks = best.axes[j];
        if (i == j || grows.cache_block == grows.extent || shrinks.cache_block == 1) continue;
        has_changed |= attempt(i, grows.cache_block * 2, j, shrinks.cache_block / 2);
      }
    }
  }
  return best;
}

void finish(Plan& plan) {
  bound_packed_cache_blocks(plan);
  split_sum(plan);
  for (int operand : {B, A, C}) plan.packed[operand] |= plan.must_pack(operand);
}

Problem cheapest_form(const Problem& problem) { return as_real(problem).value_or(problem); }

}  // namespace

Plan searched_plan(const Problem& problem, const Isa& target) {
  return plan_as_it_is(cheapest_form(problem), target);
}

Plan plan_as_it_is(const Problem& problem, const Isa& target) {
  const InFloatMode standard;
  // The two best that differ in their kernel or in the order of their operands.
  Plan leaders[2];
  explore(Ranking(problem, target), false, true, [&](const Plan& plan) {
    const bool is_like_first = leaders[0].target && plan.kernel == leaders[0].kernel &&
                               plan.swapped_operands == leaders[0].swapped_operands;
    if (!leaders[0].target || plan.cycles < leaders[0].cycles) {
      if (!is_like_first) leaders[1] = leaders[0];
      leaders[0] = plan;
    } else if (!is_like_first && (!leaders[1].target || plan.cycles < leaders[1].cycles)) {
      leaders[1] = plan;
    }
  });
  const Int trials = static_cast<Int>(std::min(leaders[0].cycles / kCyclesPerTrial, kMostTrials));
  Plan best = refined(leaders[0], trials);
  if (leaders[1].target && leaders[1].cycles < kLagToRefine * leaders[0].cycles) {
    const Plan second = refined(leaders[1], trials / 2);
    if (second.cycles < best.cycles) best = second;
  }
  finish(best);
  return best;
}

std::optional<Plan> streaming_plan(const Problem& problem, const Isa& target) {
  constexpr Int kMostVectors = 4, kLeastRowBytes = 1024;
  if (!prefers_one_stream(target)) return std::nullopt;
  Plan plan = best_plan(problem, target);
  const bool streams = plan.kernel == Kernel::dot && !plan.packed[A] &&
                       plan.extent_of(Role::n) <= std::min<Int>(kMostVectors, plan.nr) &&
                       plan.cache_block().lanes * plan.stored_bytes(A) >= kLeastRowBytes;
  if (!streams) return std::nullopt;
  plan.mr = 1;
  return plan;
}

double rough_cycles(const Problem& problem, const Isa& target) {
  const InFloatMode standard;
  const Ranking ranking(cheapest_form(problem), target);
  double least = 1e300;
  explore(ranking, false, false, [&](const Plan& plan) { least = std::min(least, plan.cycles); });
  return least;
}

Plan best_plan(const Problem& problem, const Isa& target) {
  const std::optional<Plan> plan = plan_by_rule(problem, target);
  return plan ? *plan : searched_plan(problem, target);
}

std::optional<Plan> scheduled_plan(const Problem& problem, const Isa& target,
                                   const Schedule& schedule) {
  const InFloatMode standard;
  const std::vector<Plan> choices = lane_choices(cheapest_form(problem), target);
  if (std::size_t(schedule.choice) >= choices.size()) return std::nullopt;
  Plan plan = choices[schedule.choice];
  if (schedule.cache_blocks.size() != std::size_t(plan.axes.size())) return std::nullopt;
  for (int i = 0; i < plan.axes.size(); ++i)
    plan.axes[i].cache_block = std::clamp<Int>(schedule.cache_blocks[i], 1, plan.axes[i].extent);
  if (!settle_cache_blocks(plan)) return std::nullopt;
  for (int operand : {A, B}) plan.packed[operand] |= schedule.packs[operand];
  choose_tile(plan, plan.cache_block(), inner_steps(plan));
  const auto [rows, columns] = schedule.tile;
  if (rows > 0) {
    if (columns < 1 || columns > kMaxNr || !tile_of(plan.tiles(), rows, columns)) {
      return std::nullopt;
    }
    plan.mr = rows, plan.nr = columns;
  }
  plan.cycles = total_cycles(plan);
  if (schedule.split_k < 1) return finish(plan), plan;
  plan.split_k = std::min(schedule.split_k, plan.cache_blocks_of(Role::k));
  plan.packed[C] |= plan.split_k > 1;
  return bound_packed_cache_blocks(plan), plan;
}

Schedule schedule_of(const Plan& plan) {
  Schedule schedule{
      plan.choice, {}, {plan.packed[A], plan.packed[B]}, {plan.mr, plan.nr}, plan.split_k};
  for (const Axis& axis : plan.axes) schedule.cache_blocks.push_back(axis.cache_block);
  return schedule;
}

std::vector<Plan> candidate_plans(const Problem& problem, const Isa& target) {
  const InFloatMode standard;
  std::vector<Plan> rivals;
  explore(Ranking(cheapest_form(problem), target), true, true,
          [&](const Plan& plan) { rivals.push_back(plan); });
  std::stable_sort(rivals.begin(), rivals.end(),
                   [](const Plan& x, const Plan& y) { return x.cycles < y.cycles; });

  std::vector<Plan> plans{best_plan(problem, target)};
  std::vector<std::string> names{plans[0].name()};
  const auto add = [&](Plan plan) {
    std::string name = plan.name();
    if (plans.size() == kMaxCandidates || std::count(names.begin(), names.end(), name)) return;
    plans.push_back(plan);
    names.push_back(std::move(name));
  };
  if (plan_by_rule(problem, target)) add(searched_plan(problem, target));
  // The best plan on other register tiles.
  for (int width = 2; width <= kMaxNr; ++width) {
    Plan plan = plans[0];
    if (plan.kernel == Kernel::dot || plan.cache_block().lanes < width * plan.vector_lanes()) break;
    plan.nr = width, plan.mr = tallest_tile(plan.tiles(), plan.cache_block().rows, width);
    if (plan.mr > 0 && view_of(plan, B).bytes <= kMaxPackedCacheBlock) add(plan);
  }
  for (Plan& plan : rivals) {
    finish(plan);
    add(plan);
  }
  return plans;
}

}  // namespace tilemul
