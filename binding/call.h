// An operation as Python sees it, and how to run it on arrays.
#pragma once

#include "numpy_api.h"
#include "run/operation.h"

namespace tilemul {

struct Call {
  SharedOperation operation;
  Ints shape, strides;         // of the result
  nb::object dtype;            // of the result
  nb::object scalar_dtype;     // what alpha and beta must fit
  bool unwraps_scalar = true;  // a result of rank 0 becomes a NumPy scalar

  // The arrays must be like those it was planned for. `out` may be null.
  nb::object run(PyArrayObject* const* inputs, PyArrayObject* out, nb::handle alpha,
                 nb::handle beta) const;
};

// Room for `count` things, on the stack if they are few.
template <class T, std::size_t Few>
class Buffer {
 public:
  explicit Buffer(std::size_t count) : many_(count > Few ? new T[count] : nullptr) {}
  T* data() { return many_ ? many_.get() : few_; }

 private:
  T few_[Few];
  std::unique_ptr<T[]> many_;
};

nb::object make_call_cache_type();

}  // namespace tilemul
