// What kernels and packers wait for the caches within one box, in cycles of one core.
#pragma once

#include "plan/plan.h"

namespace tilemul {

constexpr double kL1Bytes = 32 << 10, kPage = 4096;
constexpr Int kLine = 64;

// The share of accesses that miss. There is no cliff, as other data and threads share the cache.
inline double misses(double bytes, double cache_bytes) {
  const double load = bytes / cache_bytes, squared = load * load;
  return squared / (1 + squared);
}

// The room that a box takes in a cache: runs a power of two apart crowd into a few of its sets.
double crowded_bytes(const Plan& plan, int operand, const Footprint& box, double cache_bytes);

// The kernel's. `box` may be deeper than the plan's.
double stall_cycles(const Plan& plan, const BoxShape& box, const Footprint (&footprints)[3]);
inline double stall_cycles(const Plan& plan, const BoxShape& box) {
  return stall_cycles(plan, box, {plan.footprint(A), plan.footprint(B), plan.footprint(C)});
}

// The packer's, for each byte.
double packing_stalls(const Plan& plan, int operand, const Footprint& box);

}  // namespace tilemul
