// The CPUs that this process may use, and so how many threads it should run.
#pragma once

#include <vector>

namespace tilemul {

constexpr int kMaxThreads = 1024;

// How many CPUs' time the process's cgroups or job object allow it, rounded up; 0 without a quota.
int cpu_quota();

using CpuList = std::vector<int>;  // empty if the system does not say

// The CPUs that the process was given, also where OpenMP has since bound its threads to fewer.
CpuList process_cpus();

// The number of threads that an environment variable names; 0 if it names none.
int threads_in_variable(const char* name);

// TILEMUL_NUM_THREADS, else OMP_NUM_THREADS, else the process's CPUs capped by the quota.
int default_threads();

// On Arm, only the system can tell whether the processor has an optional instruction.
#ifdef __aarch64__
bool has_arm_dot_product();
bool has_arm_bfloat16();
bool has_arm_int8_matrices();
// Apple's cores issue matrix instructions at half the rate of dot products, and so gain nothing.
bool gains_by_arm_matrices();
#endif

// Asks the system to save AMX's tile registers for this process, which may refuse. Signal stacks
// have to be larger from then on, so importing the library does not ask.
bool may_use_tile_registers();

}  // namespace tilemul
