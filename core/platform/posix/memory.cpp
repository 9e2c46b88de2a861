#include "platform/memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#if __has_include(<malloc.h>)
#include <malloc.h>
#endif

#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <new>

#include "platform/cgroups.h"

namespace tilemul {

char* allocate_aligned(std::size_t bytes, std::size_t alignment) {
  void* data = nullptr;
  if (posix_memalign(&data, alignment, bytes) != 0) throw std::bad_alloc();
  return static_cast<char*>(data);
}

void free_aligned(char* data) { std::free(data); }

void* map_pages(std::size_t bytes) {
  void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  return data == MAP_FAILED ? nullptr : data;
}

void unmap_pages(void* data, std::size_t bytes) { munmap(data, bytes); }

bool offer_pages(void* data, std::size_t bytes) { return madvise(data, bytes, MADV_FREE) == 0; }

void evict_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_PAGEOUT
  const std::size_t before = reinterpret_cast<std::uintptr_t>(data) % sysconf(_SC_PAGESIZE);
  madvise(static_cast<char*>(data) - before, bytes + before, MADV_PAGEOUT);
#endif
}

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(data) % kHugePageBytes;
  if (bytes < skipped + kHugePageBytes) return;
  madvise(static_cast<char*>(data) + skipped, (bytes - skipped) & -kHugePageBytes, MADV_HUGEPAGE);
#endif
}

bool ends_in_resident_page(void* data, std::size_t bytes) {
  static const std::uintptr_t page = sysconf(_SC_PAGESIZE);
  const std::uintptr_t last = (reinterpret_cast<std::uintptr_t>(data) + bytes - page) & -page;
#ifdef __APPLE__
  char state = 0;
#else
  unsigned char state = 0;
#endif
  return mincore(reinterpret_cast<char*>(last), page, &state) != 0 || state & 1;
}

std::size_t physical_memory_bytes() {
  const auto bytes = std::size_t(sysconf(_SC_PHYS_PAGES)) * std::size_t(sysconf(_SC_PAGESIZE));
  const std::size_t limit = cgroup_memory_bytes();
  return limit && limit < bytes ? limit : bytes;
}

bool has_memory_limit() {
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    if (rlimit limit; getrlimit(resource, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY)
      return true;
  }
  return false;
}

}  // namespace tilemul
