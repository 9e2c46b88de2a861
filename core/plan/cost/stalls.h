// What kernels and packers wait for the caches within one cache block, in cycles of one core.
#pragma once

#include "plan/plan.h"

namespace tilemul {

constexpr double kL1Bytes = 32 << 10, kPage = 4096;
constexpr Int kLine = 64;
// The working set at which half of a product's accesses miss in a typical L3.
constexpr double kUsableL3Bytes = 0.91 * (32 << 20);

// The share of accesses that miss. There is no cliff, as other data and threads share the cache.
inline double misses(double bytes, double cache_bytes) {
  const double load = bytes / cache_bytes, squared = load * load;
  return squared / (1 + squared);
}

// The same for data that is sure to stay as long as it fits half of the cache.
inline double misses_past_half(double bytes, double cache_bytes) {
  return misses(std::max(bytes - cache_bytes / 2, 0.0), cache_bytes / 2);
}

// The room that a cache block takes in a cache: runs a power of two apart crowd into a few sets.
double crowded_bytes(const Plan& plan, int operand, const Footprint& footprint, double cache_bytes);

// What the micro-kernel waits. `block` may be deeper than the plan's.
double stall_cycles(const Plan& plan, const CacheBlockShape& block,
                    const Footprint (&footprints)[3]);
inline double stall_cycles(const Plan& plan, const CacheBlockShape& block) {
  return stall_cycles(plan, block, {plan.footprint(A), plan.footprint(B), plan.footprint(C)});
}

// What the packer waits, for each byte.
double packing_stalls(const Plan& plan, int operand, const Footprint& footprint);

}  // namespace tilemul
