#include "platform/cpus.h"

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "platform/cgroups.h"

namespace tilemul {

int cpu_quota() { return cgroup_cpus(); }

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
