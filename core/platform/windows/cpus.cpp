#include "platform/cpus.h"

#include <windows.h>

#include "platform/processor_groups.h"

namespace tilemul {
namespace {

// Of the active CPUs in each group; none if the system does not say.
std::vector<std::uint64_t> active_masks() {
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(RelationGroup, nullptr, &bytes);
  std::vector<std::uint64_t> buffer(bytes / 8 + 1), masks;
  auto* const found = reinterpret_cast<SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX*>(buffer.data());
  if (!GetLogicalProcessorInformationEx(RelationGroup, found, &bytes)) return masks;
  const PROCESSOR_GROUP_INFO* const groups = found->Group.GroupInfo;
  for (int i = 0; i < found->Group.ActiveGroupCount; ++i)
    masks.push_back(groups[i].ActiveProcessorMask);
  return masks;
}

}  // namespace

CpuList process_cpus() {
  std::vector<std::uint64_t> masks = active_masks();
  GROUP_AFFINITY home;
  if (!GetThreadGroupAffinity(GetCurrentThread(), &home) || home.Group >= masks.size()) return {};
  // The process's mask is of one group, and 0 if it has threads in several. It is the whole group
  // unless someone has restricted it, as `start /affinity` does.
  DWORD_PTR given = 0, all = 0;
  if (GetProcessAffinityMask(GetCurrentProcess(), &given, &all) && given != all) {
    masks.assign(masks.size(), 0);
    masks[home.Group] = given;
  }
  return cpus_in_groups(masks, home.Group);
}

int cpu_quota() {
  constexpr DWORD kCapped =
      JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP;
  constexpr DWORD kWholeMachine = 10'000;
  JOBOBJECT_CPU_RATE_CONTROL_INFORMATION job{};
  QueryInformationJobObject(nullptr, JobObjectCpuRateControlInformation, &job, sizeof job, nullptr);
  if ((job.ControlFlags & kCapped) != kCapped) return 0;
  return (job.CpuRate * GetActiveProcessorCount(ALL_PROCESSOR_GROUPS) + kWholeMachine - 1) /
         kWholeMachine;
}

// Windows enlarges a thread's saved state by itself, at the first use of the registers.
bool may_use_tile_registers() {
  constexpr DWORD64 kConfigurationAndData = DWORD64{3} << 17;
  return (GetEnabledXStateFeatures() & kConfigurationAndData) == kConfigurationAndData;
}

}  // namespace tilemul
