#include "platform/cpus.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <thread>

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace tilemul {
namespace {

// In CPUs; 0 for "max", -1 or no such file.
double quota_in(const std::string& folder) {
  double quota = 0, period = 0;
  if (std::ifstream unified(folder + "/cpu.max"); unified) {
    unified >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : 0;
}

}  // namespace

int cgroup_cpus(const std::string& root) {
  double least = 0;
  // Any ancestor may set the limit, and a container sees its own cgroup as the root.
  const auto climb = [&](const std::string& mount, std::string path) {
    for (;; path.erase(std::min(path.rfind('/'), path.size() - 1))) {
      const double quota = quota_in(root + "/sys/fs/cgroup" + mount + path);
      if (quota > 0 && (least == 0 || quota < least)) least = quota;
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
    } else if (("," + controllers + ",").find(",cpu,") != std::string::npos) {
      for (const char* mount : {"/cpu", "/cpu,cpuacct"}) climb(mount, path);
    }
  }
  return static_cast<int>(std::min<double>(std::ceil(least), kMaxThreads));
}

int threads_in_variable(const char* name) {
  const char* const text = std::getenv(name);
  if (!text) return 0;
  char* end;
  const long threads = std::strtol(text, &end, 10);
  while (std::isspace(static_cast<unsigned char>(*end))) ++end;
  const bool is_whole = *end == '\0' || *end == ',';  // OpenMP lists a count for each level
  return is_whole && threads >= 1 && threads <= kMaxThreads ? static_cast<int>(threads) : 0;
}

int default_threads() {
  for (const char* name : {"TILEMUL_NUM_THREADS", "OMP_NUM_THREADS"}) {
    if (const int threads = threads_in_variable(name)) return threads;
  }
  int cpus = static_cast<int>(process_cpus().size());
  if (cpus == 0) cpus = static_cast<int>(std::thread::hardware_concurrency());
  if (const int quota = cgroup_cpus()) cpus = std::min(cpus, quota);
  return std::clamp(cpus, 1, kMaxThreads);
}

#if defined(__aarch64__) && defined(__APPLE__)
static bool has_feature(const char* name) {
  int has_it = 0;
  std::size_t bytes = sizeof has_it;
  return sysctlbyname(name, &has_it, &bytes, nullptr, 0) == 0 && has_it;
}
bool has_arm_dot_product() { return has_feature("hw.optional.arm.FEAT_DotProd"); }
bool has_arm_bfloat16() { return has_feature("hw.optional.arm.FEAT_BF16"); }
bool has_arm_int8_matrices() { return has_feature("hw.optional.arm.FEAT_I8MM"); }
bool gains_by_arm_matrices() { return false; }
#elif defined(__aarch64__)
bool has_arm_dot_product() { return getauxval(AT_HWCAP) >> 20 & 1; }
bool has_arm_bfloat16() { return getauxval(AT_HWCAP2) >> 14 & 1; }
bool has_arm_int8_matrices() { return getauxval(AT_HWCAP2) >> 13 & 1; }
bool gains_by_arm_matrices() { return true; }
#endif

bool may_use_tile_registers() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace tilemul
