// Windows numbers its CPUs within groups of at most 64, and confines a thread to one group.
#pragma once

#include <algorithm>
#include <cstdint>

#include "platform/cpus.h"

namespace tilemul {

constexpr int kCpusInGroup = 64;

struct GroupAffinity {
  int group;
  std::uint64_t mask;
};

// `masks` has one for each group. The CPUs of `home` come first, so that a small team stays there.
inline CpuList cpus_in_groups(const std::vector<std::uint64_t>& masks, int home) {
  CpuList cpus;
  for (int cpu = 0; cpu < int(masks.size()) * kCpusInGroup; ++cpu) {
    if (masks[cpu / kCpusInGroup] >> cpu % kCpusInGroup & 1) cpus.push_back(cpu);
  }
  std::stable_partition(cpus.begin(), cpus.end(),
                        [&](int cpu) { return cpu / kCpusInGroup == home; });
  return cpus;
}

// Where the thread of this number in a team runs: each group gets as many threads as it has CPUs.
inline GroupAffinity group_of_thread(const CpuList& cpus, int thread) {
  GroupAffinity affinity{cpus[thread % cpus.size()] / kCpusInGroup, 0};
  for (int cpu : cpus) {
    if (cpu / kCpusInGroup == affinity.group)
      affinity.mask |= std::uint64_t{1} << cpu % kCpusInGroup;
  }
  return affinity;
}

}  // namespace tilemul
