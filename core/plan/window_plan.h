// The plan of a problem whose A is a window.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace tilemul {

// Each kernel, choice of lanes and form of the packed window that suits the problem, with the cache
// blocks that a rule gives it. The cheapest comes first. All are correct.
std::vector<Plan> window_plans(const Problem& problem, const Isa& target);

}  // namespace tilemul
