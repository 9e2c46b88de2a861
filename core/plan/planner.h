// The planner: pure functions of a problem and an instruction set.
#pragma once

#include <array>
#include <cstdlib>
#include <vector>

#include "plan/contraction.h"
#include "plan/plan.h"

namespace tilemul {

// By rule if the problem is small, else by a search with the cost model. Real times complex
// gets the plan of a real problem, so only `make_gemm` can run every plan.
Plan best_plan(const Problem& problem, const Isa& target);
// That search alone, for a caller that has tried the rule.
Plan searched_plan(const Problem& problem, const Isa& target);
// The search, with complex kernels for every complex result.
Plan plan_as_it_is(const Problem& problem, const Isa& target);

// For a few vectors and a matrix that is known to come from memory, as a model's weights do, where
// another tile than the best plan's is faster. The cost model takes so small a matrix for cached.
std::optional<Plan> streaming_plan(const Problem& problem, const Isa& target);

// The cycles of a good plan, in a fraction of the time that finding the best one takes.
double rough_cycles(const Problem& problem, const Isa& target);

// The best plan first, then its rivals by their estimated cost. All are correct.
std::vector<Plan> candidate_plans(const Problem& problem, const Isa& target);

// Gives C the dense layout that is fastest to write, and C order on a tie.
void lay_out_fastest(Contraction& contraction, const Isa& target);

// A plan's decisions. They carry over to a problem of nearly the same sizes, and let the cost model
// be fitted to plans that it would not choose.
struct Schedule {
  int choice;  // among the lane choices
  std::vector<Int> cache_blocks;
  std::array<bool, 2> packs;  // A and B, even where it is optional
  std::array<int, 2> tile;    // zeros leave it to the planner
  Int split_k;                // 0 leaves it to the planner
};
Schedule schedule_of(const Plan& plan);
// Nothing if the schedule does not fit the problem or the cache.
std::optional<Plan> scheduled_plan(const Problem& problem, const Isa& target,
                                   const Schedule& schedule);

// Calls `visit` on the plan with each combination of the packing that is optional.
template <class Visit>
void for_each_packing(Plan& plan, Visit visit) {
  visit(plan);
  if (plan.kernel == Kernel::lanewise || plan.is_b_stationary()) return;
  const int step = plan.step_axis();
  const auto may_pay = [&](int operand) {
    if (plan.packed[operand]) return false;
    if (plan.is_widened(operand)) return true;
    return plan.kernel == Kernel::outer && step >= 0 && plan.axes[step].cache_block > 1 &&
           (plan.cache_block().depth > plan.axes[step].cache_block ||
            std::abs(plan.axes[step].stride[operand]) > (operand == A ? 16 : 128));
  };
  const bool optional[2] = {may_pay(A), may_pay(B)};
  for (int pack = 1; pack < 4; ++pack) {
    if ((pack & 1 && !optional[A]) || (pack & 2 && !optional[B])) continue;
    Plan other = plan;
    other.packed[A] |= pack & 1, other.packed[B] |= pack >> 1;
    visit(other);
  }
}

}  // namespace tilemul
