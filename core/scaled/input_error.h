// Finds the rows whose result was spoilt by quantizing their inputs: beside an outlier, the other
// inputs of a group keep few bits, and a sum that cancels magnifies what they lose.
#pragma once

#include <cmath>
#include <vector>

#include "base/short_list.h"
#include "scaled/scaled.h"
#include "scaled/weights.h"

namespace tilemul {

// Compares the expected error of each row with its result, by norm, on a fixed sample of the
// outputs. So the verdict depends neither on the threads nor on the other rows.
class InputError {
 public:
  InputError(const ScaledProblem& problem, const ScaledWeights& weights, int input_bits);

  // For each group of the range, the variance that a step of 1 in its inputs gives to the sample.
  static constexpr Int kMostGroups = 512;
  void find_gains(const WeightRange& range, double* gains) const;

  // Takes in those groups of a row, whose steps of quantization lie `stride` apart.
  void add(Int row, const GroupScale* steps, Int stride, const double* gains, Int groups) {
    constexpr double kLargestSafeStep = 0x1p100;  // times a group's integer sum, it fits float32
    double variance = 0, largest = 0;
    for (Int g = 0; g < groups; ++g) {
      const double step = steps[g * stride].scale;
      variance += step * step * gains[g], largest = std::max(largest, step);
    }
    variances_[row] += largest <= kLargestSafeStep ? variance : NAN;
  }

  // After all of the row's groups have been added. `x` and `out` are that row's.
  bool is_small(Int row, const char* x, const char* out) const;

 private:
  const ScaledProblem& problem_;
  const ScaledWeights& weights_;
  // The sample: runs of adjacent outputs, evenly spread.
  ShortList<Int, 4> run_starts_;
  Int run_length_;
  double tolerance_;
  std::vector<double> variances_;  // of each row's error, summed over the sample
};

}  // namespace tilemul
