#include "platform/cgroups.h"

#include <algorithm>
#include <cmath>
#include <fstream>

#include "platform/cpus.h"

namespace tilemul {
namespace {

// In CPUs; 0 for "max", -1 or no such file.
double cpu_quota_in(const std::string& folder) {
  double quota = 0, period = 0;
  if (std::ifstream unified(folder + "/cpu.max"); unified) {
    unified >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : 0;
}

// In bytes; 0 for "max" or no such file.
double memory_limit_in(const std::string& folder) {
  double bytes = 0;
  std::ifstream(folder + "/memory.max") >> bytes;
  if (bytes == 0) std::ifstream(folder + "/memory.limit_in_bytes") >> bytes;
  return bytes;
}

// Any ancestor may set the limit, and a container sees its own cgroup as the root.
double least_limit(const std::string& root, const std::string& controller,
                   double (*limit_in)(const std::string&)) {
  double least = 0;
  const auto climb = [&](const std::string& mount, std::string path) {
    for (;; path.erase(std::min(path.rfind('/'), path.size() - 1))) {
      const double limit = limit_in(root + "/sys/fs/cgroup" + mount + path);
      if (limit > 0 && (least == 0 || limit < least)) least = limit;
      if (path.empty()) return;
    }
  };
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const std::size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    const std::string path = line.substr(second + 1);
    if (controllers.empty()) {
      climb("", path);
    } else if (("," + controllers + ",").find("," + controller + ",") != std::string::npos) {
      for (const std::string& mount : {controller, controllers}) climb("/" + mount, path);
    }
  }
  return least;
}

}  // namespace

int cgroup_cpus(const std::string& root) {
  return int(std::min<double>(std::ceil(least_limit(root, "cpu", cpu_quota_in)), kMaxThreads));
}

std::size_t cgroup_memory_bytes(const std::string& root) {
  return std::size_t(std::min(least_limit(root, "memory", memory_limit_in), 0x1p63));
}

}  // namespace tilemul
