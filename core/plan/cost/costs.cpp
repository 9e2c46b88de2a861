#include "plan/cost/costs.h"

#include <string_view>

namespace tilemul {
namespace {

constexpr Costs kAvx2Costs = [] {
  Costs costs{};
#include "plan/cost/tables/avx2.inc"
  return costs;
}();

constexpr Costs kAvx512Costs = [] {
  Costs costs{};
#include "plan/cost/tables/avx512.inc"
  return costs;
}();

constexpr Costs kNeonCosts = [] {
  Costs costs{};
#include "plan/cost/tables/neon.inc"
  return costs;
}();

constexpr Costs kGenericCosts = [] {
  Costs costs{};
#include "plan/cost/tables/generic.inc"
  return costs;
}();

}  // namespace

const Costs& costs_of(const Isa& target) {
  const std::string_view name = target.name;
  return name == "avx2"     ? kAvx2Costs
         : name == "avx512" ? kAvx512Costs
         : name == "neon"   ? kNeonCosts
                            : kGenericCosts;
}

}  // namespace tilemul
