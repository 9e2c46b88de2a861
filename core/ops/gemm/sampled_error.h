// The rounding error of a layer, from a fixed sample of its outputs.
#pragma once

#include "ops/gemm/input_error.h"

namespace tilemul {

class SampledError final : public InputError {
 public:
  SampledError(const Plan& plan, const Arguments& arguments);

  void observe(const CacheBlock& block) override {
    if (block.corner[kAxisN] == 0) add_variances(block.corner, block.views.of[A], block.inputs);
    if (block.sums) measure_sample(block.corner, block.views.of[C], block.sums);
  }

 private:
  // The sample is a few runs of adjacent outputs, each within one panel.
  static constexpr int kMostRuns = 4, kLongRun = 16, kShortRun = 4;

  // For each row: its error's variance, summed over the sample; and its sum of squares in one run.
  // Different threads write these lists, so a cache line lies before each.
  static constexpr Int kGap = 8;
  Int variance_at(Int row) const { return kGap + row; }
  Int squares_at(int run, Int row) const { return (run + 1) * list_length_ + kGap + row; }

  bool is_within_tolerance(Int row) override;
  QuantizedMatrix panel_at(Int output, Int block) const;
  void add_variances(const Int* corner, const View& view, char* packed_inputs);
  void measure_sample(const Int* corner, const View& view, const char* sums);

  double tolerance_;
  ShortList<Int, kMostRuns> run_starts_;
  Int run_length_;
  float bias_[kMostRuns][kLongRun] = {};  // that the sums do not hold yet
  Int list_length_;
  ShortList<double, (kMostRuns + 1) * (kGap + 16)> norms_;
};

}  // namespace tilemul
