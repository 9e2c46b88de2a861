// Gives the memory of a large result that was freed to the next of the same size. The C library
// would return it to the system, and touching fresh pages costs more than computing most results.
//
// Only a result that is wholly overwritten gets such memory: a product's, or that of a plain call
// of an elementwise ufunc. Any other array would show old data, or hold pages that it never uses.
#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/aligned_arrays.h"
#include "engine/vectorcall.h"
#include "platform/memory.h"
#include "platform/threads.h"

#define NO_IMPORT_UFUNC
#include <numpy/ufuncobject.h>

namespace tilemul {
namespace {

using namespace nb::literals;
using std::size_t;

constexpr size_t kLeastBytes = 256 << 10;  // the C library reuses smaller blocks well by itself
constexpr size_t kMostKeptBytes = 64 << 20;
// Kept memory beyond this is offered to the system, which costs time for each page.
constexpr size_t kMostUnofferedBytes = 16 << 20;

PyDataMemAllocator numpys_own;

// Each block is a mapping of its own. Within malloc's heap, it would hold on to all below it.
class ResultBlocks {
 public:
  std::mutex mutex;  // NumPy does not always hold the GIL

  ResultBlocks() { kept_.reserve(kMostKeptBytes / kLeastBytes); }

  // The newest block of this size, which may still be in a cache; or null.
  void* take(size_t bytes) {
    const auto block = std::find_if(kept_.rbegin(), kept_.rend(),
                                    [&](void* data) { return sizes_[data] == bytes; });
    if (block == kept_.rend()) return nullptr;
    void* const data = *block;
    kept_.erase(block.base() - 1), kept_bytes_ -= bytes;
    return data;
  }

  // Null if that fails.
  void* map(size_t bytes) {
    void* const data = map_pages(bytes);
    if (!data) return nullptr;
    try {
      sizes_.emplace(data, bytes);
    } catch (const std::bad_alloc&) {
      return unmap_pages(data, bytes), nullptr;
    }
    prefer_huge_pages(data, bytes);
    return data;
  }

  // 0 for a block that is not from here.
  size_t size_of(void* data) const {
    const auto found = sizes_.find(data);
    return found == sizes_.end() ? 0 : found->second;
  }

  // Under a memory limit nothing is kept: it would count against the limit, and a malloc that fails
  // elsewhere could not ask for it back.
  void put_back(void* data, size_t bytes) {
    const bool must_offer = kept_bytes_ + bytes > kMostUnofferedBytes;
    if (!is_open_ || has_memory_limit() || (must_offer && !offer_pages(data, bytes)))
      return unmap(data), trim(0);
    trim(kMostKeptBytes - bytes);
    kept_.push_back(data), kept_bytes_ += bytes;
  }

  void trim(size_t most_bytes) {
    while (kept_bytes_ > most_bytes) {
      kept_bytes_ -= size_of(kept_.front());
      unmap(kept_.front()), kept_.erase(kept_.begin());
    }
  }

  // Only sizes that recur get blocks from here. Where sizes keep changing, malloc does better: it
  // splits and joins its blocks.
  void note_freed(size_t bytes) {
    if (bytes <= kMostKeptBytes && !recurs(bytes))
      freed_sizes_[new_sizes_++ % freed_sizes_.size()] = bytes;
  }
  bool recurs(size_t bytes) const {
    return std::count(freed_sizes_.begin(), freed_sizes_.end(), bytes) != 0;
  }

  void set_open(bool is_open) { is_open_ = is_open, freed_sizes_ = {}, trim(0); }
  size_t kept_bytes() const { return kept_bytes_; }

 private:
  void unmap(void* data) { unmap_pages(data, size_of(data)), sizes_.erase(data); }

  std::unordered_map<void*, size_t> sizes_;  // of all blocks, lent or kept
  std::vector<void*> kept_;                  // oldest first
  std::array<size_t, 64> freed_sizes_ = {};
  size_t kept_bytes_ = 0, new_sizes_ = 0;
  bool is_open_ = false;
};

ResultBlocks& result_blocks = *new ResultBlocks;  // arrays may outlive static destructors

[[maybe_unused]] const bool handles_forks =
    on_fork([] { result_blocks.mutex.lock(); }, [] { result_blocks.mutex.unlock(); },
            [] { result_blocks.mutex.unlock(); });

PyObject* reusing_handler;

// Counts the large ufunc results since any got one of our blocks. While malloc does well, switching
// to our allocator only costs time, so after kMostUnserved only a sample of the calls switch.
std::atomic<size_t> unserved{0};
constexpr size_t kMostUnserved = 32, kCallsPerSample = 17;

void* allocate(void* context, size_t bytes) {
  if (bytes < kLeastBytes) return numpys_own.malloc(context, bytes);
  const std::lock_guard lock(result_blocks.mutex);
  if (void* const kept = result_blocks.take(bytes)) return unserved = 0, kept;
  void* const usual = numpys_own.malloc(context, bytes);
  if (!usual) return result_blocks.trim(0), numpys_own.malloc(context, bytes);
  if (!result_blocks.recurs(bytes) || ends_in_resident_page(usual, bytes) || has_memory_limit())
    return usual;
  void* const own = result_blocks.map(bytes);
  unserved = 0;
  return own ? numpys_own.free(context, usual, bytes), own : usual;
}

void release(void* context, void* data, size_t bytes) {
  if (bytes < kLeastBytes) return numpys_own.free(context, data, bytes);
  const std::lock_guard lock(result_blocks.mutex);
  if (const size_t own = result_blocks.size_of(data)) return result_blocks.put_back(data, own);
  result_blocks.note_freed(bytes), numpys_own.free(context, data, bytes);
}

void* reallocate(void* context, void* data, size_t bytes) {
  const std::lock_guard lock(result_blocks.mutex);
  const size_t own = result_blocks.size_of(data);
  if (!own) return numpys_own.realloc(context, data, bytes);
  void* const moved = numpys_own.malloc(context, bytes);
  if (moved) std::memcpy(moved, data, std::min(own, bytes)), result_blocks.put_back(data, own);
  return moved;
}

// The address at which Python calls every elementwise ufunc. See product_hooks.cpp for the method.
vectorcallfunc call_numpys_ufunc;
std::vector<vectorcallfunc*> replaced_slots;

// With `out` or `where`, part of a result may stay unwritten, as the padding of a long double does.
// An operand that is neither a plain array nor a number could run any code, and allocate anything.
bool overwrites_large_result(PyUFuncObject* ufunc, PyObject* const* values, Py_ssize_t count) {
  bool is_large = false;
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (PyFloat_CheckExact(values[i]) || PyLong_CheckExact(values[i]) ||
        PyComplex_CheckExact(values[i]) || Py_IS_TYPE(values[i], &PyDoubleArrType_Type)) {
      continue;
    }
    if (!PyArray_CheckExact(values[i])) return false;
    PyArrayObject* const array = reinterpret_cast<PyArrayObject*>(values[i]);
    const int type = PyArray_TYPE(array);
    if (!PyTypeNum_ISNUMBER(type) || type == NPY_LONGDOUBLE || type == NPY_CLONGDOUBLE)
      return false;
    size_t bytes = PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); ++axis) bytes *= PyArray_DIM(array, axis);
    is_large |= bytes >= kLeastBytes;
  }
  return is_large && count == ufunc->nin;
}

PyObject* call_ufunc(PyObject* self, PyObject* const* values, size_t count, PyObject* names) {
  const auto call = [&] { return call_numpys_ufunc(self, values, count, names); };
  auto* const ufunc = reinterpret_cast<PyUFuncObject*>(self);
  if (names || !overwrites_large_result(ufunc, values, PyVectorcall_NARGS(count))) return call();
  if (const size_t calls = ++unserved; calls > kMostUnserved && calls % kCallsPerSample)
    return call();
  try {
    const UsingAllocator reusing(reusing_handler);
    return or_sleep_at_exit(call);
  } catch (nb::python_error& error) {
    return error.restore(), nullptr;
  }
}

void set_reuse(bool reuses) {
  allocate_results_with(reuses ? reusing_handler : nullptr, kLeastBytes);
  const std::lock_guard lock(result_blocks.mutex);
  result_blocks.set_open(reuses);
}

void reuse_array_memory(const nb::list& numpys_ufuncs) {
  if (!reusing_handler) {
    numpys_own = numpys_allocator();
    static PyDataMem_Handler handler{
        "tilemul_reusing", 1, {numpys_own.ctx, allocate, numpys_own.calloc, reallocate, release}};
    reusing_handler = checked(PyCapsule_New(&handler, "mem_handler", nullptr)).release().ptr();
  }
  set_reuse(true);
  for (nb::handle object : numpys_ufuncs) {
    vectorcallfunc* const slot = vectorcall_slot(object);
    if (!slot || reinterpret_cast<PyUFuncObject*>(object.ptr())->core_enabled) continue;
    if (!call_numpys_ufunc) call_numpys_ufunc = *slot;
    if (*slot != call_numpys_ufunc) continue;
    replaced_slots.push_back(slot), object.inc_ref();
    *slot = call_ufunc;
  }
}

void stop_reusing_array_memory() {
  set_reuse(false);
  for (vectorcallfunc* slot : std::exchange(replaced_slots, {})) *slot = call_numpys_ufunc;
}

}  // namespace

void bind_result_memory(nb::module_& module) {
  module.def("reuse_array_memory", reuse_array_memory, "ufuncs"_a);
  module.def("stop_reusing_array_memory", stop_reusing_array_memory);
  module.def("kept_array_bytes", [] {
    const std::lock_guard lock(result_blocks.mutex);
    return result_blocks.kept_bytes();
  });
}

}  // namespace tilemul
