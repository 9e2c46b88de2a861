#include "platform/memory.h"

#include <malloc.h>
#include <windows.h>
// It needs windows.h first.
#include <psapi.h>

#include <algorithm>
#include <cstdint>
#include <new>

namespace tilemul {
namespace {

// The most that the process's job object lets it commit.
std::size_t job_memory_bytes() {
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION job{};
  QueryInformationJobObject(nullptr, JobObjectExtendedLimitInformation, &job, sizeof job, nullptr);
  const DWORD limits = job.BasicLimitInformation.LimitFlags;
  return std::min(limits & JOB_OBJECT_LIMIT_PROCESS_MEMORY ? job.ProcessMemoryLimit : SIZE_MAX,
                  limits & JOB_OBJECT_LIMIT_JOB_MEMORY ? job.JobMemoryLimit : SIZE_MAX);
}

}  // namespace

char* allocate_aligned(std::size_t bytes, std::size_t alignment) {
  void* const data = _aligned_malloc(bytes, alignment);
  if (!data) throw std::bad_alloc();
  return static_cast<char*>(data);
}

void free_aligned(char* data) { _aligned_free(data); }

void* map_pages(std::size_t bytes) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void unmap_pages(void* data, std::size_t) { VirtualFree(data, 0, MEM_RELEASE); }

bool offer_pages(void* data, std::size_t bytes) {
  return VirtualAlloc(data, bytes, MEM_RESET, PAGE_READWRITE);
}

// Unlocking pages that are not locked takes them out of the working set.
void evict_pages(void* data, std::size_t bytes) { VirtualUnlock(data, bytes); }

void trim_heap() { _heapmin(); }

// Large pages need a privilege that ordinary users lack.
void prefer_huge_pages(void*, std::size_t) {}

bool ends_in_resident_page(void* data, std::size_t bytes) {
  constexpr std::uintptr_t kPage = 4096;
  PSAPI_WORKING_SET_EX_INFORMATION page{};
  page.VirtualAddress =
      reinterpret_cast<void*>((reinterpret_cast<std::uintptr_t>(data) + bytes - kPage) & -kPage);
  return !QueryWorkingSetEx(GetCurrentProcess(), &page, sizeof page) ||
         page.VirtualAttributes.Valid;
}

std::size_t physical_memory_bytes() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  return std::min<std::size_t>(status.ullTotalPhys, job_memory_bytes());
}

bool has_memory_limit() { return job_memory_bytes() != SIZE_MAX; }

}  // namespace tilemul
