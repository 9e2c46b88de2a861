// What the stand-ins for NumPy's and SciPy's products share: they run a call on tilemul or pass it
// on, and time it for the report. The state here is guarded by the GIL.
#pragma once

#include <climits>

#include "engine/call.h"
#include "numpy_call.h"
#include "sampler.h"

namespace tilemul {

inline Sampler sampler;
inline bool ignores_sizes = false;  // for tests: take even the calls that we would not win

// Whether this thread is in our own Python code, whose products go straight to their library.
bool is_inside_tilemul();

class Inside {
 public:
  Inside();
  ~Inside();
};

// While one exists, our products do as NumPy's: they keep to the BLAS's thread limit, and finish
// before a signal is handled.
class LikeNumPy {
 public:
  explicit LikeNumPy(int most_threads = INT_MAX)
      : outer_(
            borrow_openmp(nullptr, std::min({available_threads(), blas_threads(), most_threads}))) {
    defer_signals(true);
  }
  ~LikeNumPy() { defer_signals(false), borrow_openmp(nullptr, outer_); }

 private:
  int outer_;
};

template <class... Objects>
nb::object call_python(PyObject* function, const Objects&... objects) {
  PyObject* const arguments[] = {nb::handle(objects).ptr()...};
  return vectorcall(function, arguments, sizeof...(objects));
}

// A call as the report shows it.
struct Shown {
  int function;  // a NumpyFunction, kNumpyFunctions for a sparse product, or above for a filter
  PyObject* argument;
  const ShortList<PyObject*>& operands;
};

// Times a call while it lives. A sampled call stands for `weight` calls.
class CallTimer {
 public:
  explicit CallTimer(bool is_sampled);
  ~CallTimer();
  void record(const Shown& call, Decision decision, Int weight);

 private:
  bool is_sampled_;
  double timed_before_, start_, end_ = 0;
};

// `ours` returns a decision, and sets the result if that is tilemul. `original` returns a new
// reference, or null.
template <class Ours, class Original>
nb::object run_timed(const Shown& call, Decision decision, Int weight, Ours ours,
                     Original original) {
  std::optional<CallTimer> timer;
  if (!sampler.is_stopped()) timer.emplace(decision == Decision::small);
  nb::object result;
  if (decision == Decision::tilemul) {
    const Inside inside;
    decision = ours(result);
  }
  if (decision != Decision::tilemul) {
    result.reset();
    result = checked(or_sleep_at_exit(original));
  }
  if (timer) timer->record(call, decision, weight);
  return result;
}

}  // namespace tilemul
