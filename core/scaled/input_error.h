// Finds the rows whose result was spoilt by quantizing their inputs: beside an outlier, the other
// inputs of a group keep few bits, and a sum that cancels magnifies what they lose.
#pragma once

#include <vector>

#include "scaled/scaled.h"
#include "scaled/weights.h"

namespace tilemul {

// Compares the expected error of each row with its result, by norm, on a fixed sample of the
// outputs. So the verdict depends neither on the threads nor on the other rows.
class InputError {
 public:
  InputError(const ScaledProblem& problem, const ScaledWeights& weights, int input_bits);

  // Takes in some rows' groups, whose steps of quantization `steps_of(row)` gives.
  struct Steps {
    const GroupScale* first;
    Int stride;
  };
  template <class StepsOf>
  void add(Int first_row, Int rows, const WeightRange& range, StepsOf steps_of) {
    double gains[kMostGroups];
    find_gains(range, gains);
    for (Int i = 0; i < rows; ++i)
      variances_[first_row + i] += variance_of(steps_of(i), gains, range.groups);
  }
  static constexpr Int kMostGroups = 512;  // of a range

  // After all of the row's groups have been added. `x` and `out` are that row's.
  bool is_small(Int row, const char* x, const char* out) const;

 private:
  Int start_of(Int run) const { return part_start(problem_.outputs, runs_, run); }
  void find_gains(const WeightRange& range, double* gains) const;
  static double variance_of(Steps steps, const double* gains, Int groups);

  const ScaledProblem& problem_;
  const ScaledWeights& weights_;
  Int runs_, run_length_;  // the sample: runs of adjacent outputs, evenly spread
  double tolerance_;
  std::vector<double> variances_;  // of each row's error, summed over the sample
};

}  // namespace tilemul
