// Finds the rows of a result that quantizing their inputs has spoilt: beside an outlier, the other
// inputs of a quantization block keep few bits, and a sum that cancels magnifies the loss.
// Rounding to a multiple of a scale adds an error of variance scale^2 / 12 to a number, which
// reaches a sum times the square of that number's other factor.
#pragma once

#include "base/operation.h"
#include "operand/quantized.h"

namespace tilemul {

// For one run of a Gemm, which shows it every cache block. It compares each row's expected error
// with the row's result, by norm. Its verdict depends neither on the threads nor on the other rows.
class InputError {
 public:
  struct CacheBlock {
    const Int* corner;
    const Views& views;
    char* inputs;
    const char* weights;
    const char* sums;  // null until they are finished, but for the post-ops
  };

  InputError(const Plan& plan, const Arguments& arguments) : plan_(plan), arguments_(arguments) {}
  virtual ~InputError() = default;

  // After a cache block is multiplied.
  virtual void observe(const CacheBlock& block) = 0;
  // After the run. Rows are counted as in the plan.
  bool is_small(Int row) { return is_within_tolerance(row) || is_all_zeros(row); }

 protected:
  // An integer sum of a block, times this scale, fits float32.
  static constexpr double kLargestSafeScale = 0x1p100;

  virtual bool is_within_tolerance(Int row) = 0;
  Int extent_at(const Int* corner, int axis) const {
    return std::min(plan_.axes[axis].cache_block, plan_.axes[axis].extent - corner[axis]);
  }
  // Of sums with a bias added. In double, where no square of a float32 overflows or vanishes.
  static double sum_of_squares(const char* sums, const float* bias, Int length);
  static double sum_of_squared_scales(const char* scales, Int count);

  const Plan& plan_;
  const Arguments& arguments_;

 private:
  bool is_all_zeros(Int row) const;  // it is then exact, though its scales are not zero
};

}  // namespace tilemul
