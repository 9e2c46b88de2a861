#include "plan/rule.h"

#include <utility>

#include "plan/boxes.h"
#include "plan/choices.h"

namespace tilemul {
namespace {

// From here on, a search costs a small part of the product and its blocking begins to pay.
constexpr double kMostVectorSteps = 160000;
constexpr Int kMostDepth = 256;
// Every row of tiles reads all of B. A larger one is better packed, or cut.
constexpr Int kMostRereadBytes = 96 << 10;
// Idle lanes may waste this many steps: comparing the other kernels would take longer.
constexpr Int kNegligibleSteps = 256;

// A matrix product or a stack of them, of a type that the kernels read as it is, within the cache.
bool is_small(const Plan& plan) {
  if (plan.no_output || plan.no_terms || plan.tables) return false;
  bool is_taken[4] = {};
  for (const Axis& axis : plan.axes) {
    if (std::exchange(is_taken[int(axis.role)], true)) return false;
  }
  if (plan.terms() > kMostVectorSteps * static_cast<double>(plan.vector_lanes())) return false;
  const Int m = plan.extent_of(Role::m), n = plan.extent_of(Role::n), k = plan.extent_of(Role::k);
  const Int bytes = plan.extent_of(Role::batch) * (m * k + k * n + m * n) * plan.element_bytes();
  return plan.is_plain(A) && plan.is_plain(B) && plan.is_plain(C) && k <= kMostDepth &&
         bytes <= plan.target->l2_bytes / 2 &&
         k * std::max(m, n) * plan.element_bytes() <= kMostRereadBytes;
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

}  // namespace

std::optional<Plan> plan_by_rule(const Problem& problem, const Isa& target) {
  std::optional<Plan> plan(std::in_place, problem, target);
  if (!is_small(*plan)) {
    plan.reset();
  } else if (takes_lanes_as_they_lie(*plan)) {
    make_one_box(*plan);
  } else {
    plan.reset();
    for (Plan& choice : lane_choices(problem, target)) {
      make_one_box(choice);
      if (!plan || choice.cycles < plan->cycles) plan = choice;
    }
  }
  return plan;
}

}  // namespace tilemul
