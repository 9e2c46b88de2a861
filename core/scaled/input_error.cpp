#include "scaled/input_error.h"

#include <cmath>

#include "base/half.h"

namespace tilemul {
namespace {

template <class Stored>
Stored element(const char* data, Int index) {
  Stored value;
  std::memcpy(&value, data + index * sizeof value, sizeof value);
  return value;
}

// In float64, where no square of a float32 overflows or vanishes.
template <class Read>
double sum_of_squares(Int count, Read read) {
  double sums[4] = {};
  Int i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int lane = 0; lane < 4; ++lane) sums[lane] += double(read(i + lane)) * read(i + lane);
  }
  for (; i < count; ++i) sums[0] += double(read(i)) * read(i);
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

double sum_of_squares(DType type, const char* data, Int count) {
  const auto half = [&](Int i) { return element<std::uint16_t>(data, i); };
  if (type == DType::float32)
    return sum_of_squares(count, [&](Int i) { return element<float>(data, i); });
  if (type == DType::bfloat16)
    return sum_of_squares(count, [&](Int i) { return from_bfloat16(half(i)); });
  return sum_of_squares(count, [&](Int i) { return from_float16(half(i)); });
}

}  // namespace

// With 15 bits few rows come near the tolerance, so a stricter one on a smaller sample costs less.
InputError::InputError(const ScaledProblem& problem, const ScaledWeights& weights, int input_bits)
    : problem_(problem),
      weights_(weights),
      runs_(problem.outputs > 16 ? 4 : 1),
      run_length_(std::min<Int>(problem.outputs / runs_, input_bits == 8 ? 16 : 16 / runs_)),
      tolerance_(input_bits == 8 ? 0.022 : 0.005),
      variances_(problem.rows) {}

// For each group, the variance that a step of 1 gives to the sample: the sum of its squared
// weights, times the 1/12 of an error that is uniform within the step.
void InputError::find_gains(const WeightRange& range, double* gains) const {
  std::fill_n(gains, range.groups, 0.0);
  const Int depth = std::min(16 * run_length_, problem_.inputs - range.first_group * kScaleGroup);
  std::int32_t squares = 0;
  for (Int run = 0; run < runs_; ++run) {
    const ScaledBox box =
        weights_.in_place({start_of(run), run_length_, range.first_group, range.groups});
    for (Int row = 0; row < box.rows; ++row) {
      const char* const scales = box.scales + row * box.scale_row_bytes;
      for (Int g = 0; g < box.groups; ++g) {
        const double scale = from_bfloat16(element<std::uint16_t>(scales, g));
        gains[g] += scale * scale;
      }
    }
    const auto* const values = reinterpret_cast<const std::int8_t*>(box.values);
    for (Int k = 0; k < depth; ++k) squares += values[k] * values[k];
  }
  // The values are spread alike in all groups, so a few tell their mean square. The least is that
  // of trained weights with long tails, in case those few were pruned.
  const double mean_square = std::max(double(squares) / double(runs_ * depth), 40.0 * 40);
  for (Int g = 0; g < range.groups; ++g) gains[g] *= mean_square * kScaleGroup / 12;
}

double InputError::variance_of(Steps steps, const double* gains, Int groups) {
  constexpr double kLargestSafeStep = 0x1p100;  // times a group's integer sum, it fits float32
  double variance = 0, largest = 0;
  for (Int g = 0; g < groups; ++g) {
    const double step = steps.first[g * steps.stride].scale;
    variance += step * step * gains[g], largest = std::max(largest, step);
  }
  return largest <= kLargestSafeStep ? variance : NAN;
}

bool InputError::is_small(Int row, const char* x, const char* out) const {
  double squares = 0;
  for (Int run = 0; run < runs_; ++run)
    squares +=
        sum_of_squares(problem_.type, out + start_of(run) * size_of(problem_.type), run_length_);
  // A row of zeros is exact, though its steps are not zero.
  return variances_[row] <= tolerance_ * tolerance_ * squares ||
         (squares == 0 && sum_of_squares(problem_.type, x, problem_.inputs) == 0);
}

}  // namespace tilemul
