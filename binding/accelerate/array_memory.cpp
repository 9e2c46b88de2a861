// Keeps the memory of large arrays that die for those that follow. The C library would hand it back
// to the system, whose fresh pages cost more to touch than most products cost to write.
#include <pthread.h>

#include <cstring>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "aligned_arrays.h"

namespace tilemul {
namespace {

using namespace nb::literals;
using std::size_t;

constexpr size_t kLeastBytes = 64 << 10;
constexpr size_t kMostKeptBytes = 1 << 30, kMostKeptBlocks = 256;
// What live and kept blocks together may hold beyond the most that live ones ever have.
constexpr size_t kSpareBytes = 64 << 20;
// A larger array of zeros may never be touched whole, and then fresh pages cost nothing.
constexpr size_t kMostZeroedBytes = 32 << 20;

PyDataMemAllocator numpys;

// Every block comes from NumPy's allocator, which can therefore free it at any time.
class Shelf {
 public:
  std::mutex mutex;  // NumPy does not always hold the GIL

  Shelf() { kept_.reserve(kMostKeptBlocks + 1); }

  void* take(size_t bytes) {
    auto best = kept_.end();
    for (auto block = kept_.begin(); block != kept_.end(); ++block) {
      const bool fits = block->bytes >= bytes && block->bytes - bytes <= bytes / 4;
      // Of equals the newest, which may still be in a cache.
      if (fits && (best == kept_.end() || block->bytes <= best->bytes)) best = block;
    }
    if (best == kept_.end()) return nullptr;
    const Block block = *best;
    kept_.erase(best), kept_bytes_ -= block.bytes;
    lend(block.data, block.bytes);
    return block.data;
  }

  void make_room_for(size_t bytes) {
    const size_t live = live_bytes_ + bytes;
    trim(std::max(peak_bytes_, live) + kSpareBytes - live);
  }

  void lend(void* data, size_t bytes) {
    forget(data);  // in case its last owner freed it behind NumPy's back
    try {
      live_.emplace(data, bytes);
      peak_bytes_ = std::max(peak_bytes_, live_bytes_ += bytes);
    } catch (const std::bad_alloc&) {  // then it will not be kept
    }
  }

  // Its size, or 0 if it was not lent.
  size_t forget(void* data) {
    const auto found = live_.find(data);
    if (found == live_.end()) return 0;
    const size_t bytes = found->second;
    live_.erase(found), live_bytes_ -= bytes;
    return bytes;
  }

  bool keep(void* data, size_t used_bytes) {
    const size_t bytes = forget(data);
    if (bytes < used_bytes || bytes > kMostKeptBytes) return false;
    kept_.push_back({data, bytes}), kept_bytes_ += bytes;
    trim(kMostKeptBytes);
    return true;
  }

  void trim(size_t most_bytes) {
    while (kept_bytes_ > most_bytes || kept_.size() > kMostKeptBlocks) {
      numpys.free(numpys.ctx, kept_.front().data, kept_.front().bytes);
      kept_bytes_ -= kept_.front().bytes, kept_.erase(kept_.begin());
    }
  }

  void clear() { trim(0), live_.clear(), live_bytes_ = peak_bytes_ = 0; }
  size_t kept_bytes() const { return kept_bytes_; }

 private:
  struct Block {
    void* data;
    size_t bytes;
  };
  std::vector<Block> kept_;  // oldest first
  std::unordered_map<void*, size_t> live_;
  size_t kept_bytes_ = 0, live_bytes_ = 0, peak_bytes_ = 0;
};

Shelf& shelf = *new Shelf;  // arrays may outlive static destructors

[[maybe_unused]] const int fork_handler = pthread_atfork(
    [] { shelf.mutex.lock(); }, [] { shelf.mutex.unlock(); }, [] { shelf.mutex.unlock(); });

// NumPy's calloc gives up the GIL, so the lock is never held while it allocates.
template <class Allocate>
void* fresh(size_t bytes, Allocate allocate) {
  std::unique_lock lock(shelf.mutex);
  shelf.make_room_for(bytes);
  for (int attempt = 0; attempt < 2; ++attempt, shelf.trim(0)) {
    lock.unlock();
    void* const data = allocate();
    lock.lock();
    if (data) return shelf.lend(data, bytes), data;
  }
  return nullptr;
}

void* used(size_t bytes) {
  const std::lock_guard lock(shelf.mutex);
  return shelf.take(bytes);
}

void* allocate(void* context, size_t bytes) {
  if (bytes < kLeastBytes) return numpys.malloc(context, bytes);
  if (void* const data = used(bytes)) return data;
  return fresh(bytes, [&] { return numpys.malloc(context, bytes); });
}

void* allocate_zeros(void* context, size_t count, size_t each) {
  size_t bytes;
  if (__builtin_mul_overflow(count, each, &bytes) || bytes < kLeastBytes)
    return numpys.calloc(context, count, each);
  if (void* const data = bytes <= kMostZeroedBytes ? used(bytes) : nullptr)
    return std::memset(data, 0, bytes);
  return fresh(bytes, [&] { return numpys.calloc(context, count, each); });
}

void* reallocate(void* context, void* data, size_t bytes) {
  {
    const std::lock_guard lock(shelf.mutex);
    shelf.forget(data);
  }
  const auto resize = [&] { return numpys.realloc(context, data, bytes); };
  return bytes < kLeastBytes ? resize() : fresh(bytes, resize);
}

void release(void* context, void* data, size_t bytes) {
  if (bytes >= kLeastBytes) {
    const std::lock_guard lock(shelf.mutex);
    if (shelf.keep(data, bytes)) return;
  }
  numpys.free(context, data, bytes);
}

// PyDataMem_SetHandler would reach only the calling thread, and in a notebook only one cell.
void reuse_array_memory(bool reuses) {
  PyDataMem_Handler& original = numpys_handler();
  static PyDataMem_Handler ours = original;
  numpys = original.allocator;
  ours.allocator = {numpys.ctx, allocate, allocate_zeros, reallocate, release};
  PyCapsule_SetPointer(PyDataMem_DefaultHandler, reuses ? &ours : &original);
  const std::lock_guard lock(shelf.mutex);
  shelf.clear();
}

}  // namespace

void bind_array_memory(nb::module_& module) {
  module.def("reuse_array_memory", reuse_array_memory, "reuses"_a);
  module.def("kept_array_bytes", [] {
    const std::lock_guard lock(shelf.mutex);
    return shelf.kept_bytes();
  });
}

}  // namespace tilemul
