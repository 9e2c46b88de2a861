// How many threads to use.
#pragma once

#include <string>

namespace tilemul {

constexpr int kMaxThreads = 1024;

// The CPUs that this process's cgroups allow, rounded up; 0 without a quota. `root` is prefixed to
// /proc and /sys.
int cgroup_cpus(const std::string& root = "");

// TILEMUL_NUM_THREADS, else OMP_NUM_THREADS, else the affinity mask capped by the quota.
int default_threads();

}  // namespace tilemul
