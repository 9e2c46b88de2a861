// Memory by the page.
#pragma once

#include <cstddef>

namespace tilemul {

constexpr std::size_t kHugePageBytes = 2 << 20;

// From the C library's heap. Throws std::bad_alloc.
char* allocate_aligned(std::size_t bytes, std::size_t alignment);
void free_aligned(char* data);

// Straight from the system, outside that heap. Null if there are none.
void* map_pages(std::size_t bytes);
void unmap_pages(void* data, std::size_t bytes);

// Lets the system discard the contents of mapped pages when it, or the process's cgroup, runs
// short. They stay mapped, and a write takes the offer back. Returns whether the system accepted.
bool offer_pages(void* data, std::size_t bytes);

// Takes pages that are mapped from a file out of physical memory. Their contents are not lost.
void evict_pages(void* data, std::size_t bytes);

// Gives the system the free pages in the C library's heap.
void trim_heap();

// For large fresh memory, whose small pages would each cost a fault.
void prefer_huge_pages(void* data, std::size_t bytes);

// Whether the last whole page of a block is in physical memory; true if the system does not say.
bool ends_in_resident_page(void* data, std::size_t bytes);

// Of the machine, or what the process's cgroups or job object allow it, if that is less.
std::size_t physical_memory_bytes();

// Whether mapped pages count against a limit even if they are offered, as under `ulimit -v` or in a
// job object.
bool has_memory_limit();

}  // namespace tilemul
