// How tilemul runs a call in place of a loop of SciPy's or NumPy's own, which has one thread.
#pragma once

#include <cfenv>

#include "magnitudes.h"
#include "platform/cpus.h"
#include "timed_call.h"

namespace tilemul {

inline bool is_worker = false;

// A pool that has a worker on every core counts on such loops to use one thread. So in a worker
// they do, unless something has set a number.
inline int most_threads() {
  const bool has_no_number = is_worker && blas_threads() >= num_threads() &&
                             !threads_in_variable("TILEMUL_NUM_THREADS") &&
                             !threads_in_variable("OMP_NUM_THREADS");
  return has_no_number ? 1 : INT_MAX;
}

// Whether our result has SciPy's infinities and NaNs. Which sums overflow depends on their order.
// Where a real matrix meets a complex infinity, SciPy multiplies that by an imaginary part of zero.
inline bool is_in_range(nb::handle result, bool is_mixed) {
  const bool is_complex = PyArray_ISCOMPLEX(as_array(result));
  const bool is_in_doubt =
      is_mixed || std::fetestexcept(FE_OVERFLOW | (is_complex ? FE_INVALID : 0));
  return !is_in_doubt || are_finite(result);
}

}  // namespace tilemul
