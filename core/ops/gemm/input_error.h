// Finds the rows of a layer's result that quantizing their inputs has spoilt: beside an outlier,
// the other inputs of a quantization block keep few bits, and a sum that cancels magnifies the
// loss. In the gradient of a layer's input, the transposed weights have been rounded again too.
#pragma once

#include "base/operation.h"
#include "operand/quantized.h"

namespace tilemul {

// For one run of a Gemm, which shows it every cache block. It compares each row's expected error
// with the row's result, by norm, on a fixed sample of the outputs. So its verdict depends neither
// on the threads nor on the other rows.
class InputError {
 public:
  InputError(const Plan& plan, const Arguments& arguments);

  // After a cache block is multiplied. `sums` is null until they are finished, but for the
  // post-ops.
  void observe(const Int* corner, const Views& views, char* packed_inputs, const char* sums) {
    if (corner[kAxisN] == 0) add_variances(corner, views.of[A], packed_inputs);
    if (sums) measure_sample(corner, views.of[C], sums);
  }

  // After the run. Rows are counted as in the plan.
  bool is_small(Int row) const;

 private:
  // The sample is a few runs of adjacent outputs, each within one panel.
  static constexpr int kMostRuns = 4, kLongRun = 16, kShortRun = 4;

  // For each row: its error's variance, summed over the sample; and its sum of squares in one run.
  // Different threads write these lists, so a cache line lies before each.
  static constexpr Int kGap = 8;
  Int variance_at(Int row) const { return kGap + row; }
  Int squares_at(int run, Int row) const { return (run + 1) * list_length_ + kGap + row; }

  Int extent_at(const Int* corner, int axis) const;
  // For each quantization block: the sample's squared scales and squared weights, each summed.
  struct Gain {
    double scales, weights;
  };
  void add_gains(Int start, const Int* corner, Gain* gains) const;
  void add_variances(const Int* corner, const View& view, char* packed_inputs);
  void measure_sample(const Int* corner, const View& view, const char* sums);

  const Plan& plan_;
  const Arguments& arguments_;
  double tolerance_;
  ShortList<Int, kMostRuns> run_starts_;
  Int run_length_;
  float bias_[kMostRuns][kLongRun] = {};  // that the sums do not hold yet
  Int list_length_;
  ShortList<double, (kMostRuns + 1) * (kGap + 16)> norms_;
};

}  // namespace tilemul
