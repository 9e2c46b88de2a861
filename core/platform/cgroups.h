// The limits that Linux's control groups, and so containers, put on this process. `root` is
// prefixed to /proc and /sys.
#pragma once

#include <cstddef>
#include <string>

namespace tilemul {

// Rounded up; 0 without a quota.
int cgroup_cpus(const std::string& root = "");

// 0 without a limit.
std::size_t cgroup_memory_bytes(const std::string& root = "");

}  // namespace tilemul
