#include "ops/gemm/input_error.h"

#include <cmath>
#include <cstring>

#include "base/convert.h"
#include "base/half.h"
#include "threads/scratch.h"

namespace tilemul {
namespace {

// The error that a row may have, relative to its norm. With 15 bits few rows come near either, so
// the stricter one on a smaller sample costs less.
constexpr double kToleranceOfBytes = 0.022, kToleranceOfWiderInputs = 0.005;
constexpr double kToleranceOfGradients = 0.017;
constexpr Int kMostPrefetchedBytes = 2048;

template <class Stored>
Stored element(const char* data, Int index) {
  Stored value;
  std::memcpy(&value, data + index * sizeof value, sizeof value);
  return value;
}

// In double, where no square of a float32 overflows or vanishes.
double sum_of_squares(const char* sums, const float* bias, Int length) {
  double parts[4] = {};
  const auto add = [&](Int i, double& part) {
    const double value = element<float>(sums, i) + bias[i];
    part += value * value;
  };
  Int i = 0;
  for (; i + 4 <= length; i += 4) {
    for (int j = 0; j < 4; ++j) add(i + j, parts[j]);
  }
  for (; i < length; ++i) add(i, parts[0]);
  return (parts[0] + parts[2]) + (parts[1] + parts[3]);
}

double sum_of_squares(const char* block) {
  int sum = 0;
  for (int i = 0; i < kQuantBlock; ++i) sum += std::int8_t(block[i]) * std::int8_t(block[i]);
  return sum;
}

bool is_all_zeros(DType type, const char* x, Int length) {
  for (Int i = 0; i < length; ++i) {
    if (is_half(type) ? element<std::uint16_t>(x, i) & 0x7fff : element<std::uint32_t>(x, i) << 1)
      return false;
  }
  return true;
}

}  // namespace

InputError::InputError(const Plan& plan, const Arguments& arguments)
    : plan_(plan), arguments_(arguments) {
  const bool has_bytes = plan.family->quantized->input_bits == 8;
  tolerance_ = has_bytes ? kToleranceOfBytes : kToleranceOfWiderInputs;
  if (plan.weights.is_transposed) tolerance_ = kToleranceOfGradients;
  const Int outputs = plan.axes[kAxisN].extent;
  const bool takes_long_runs = has_bytes && outputs >= kMostRuns * kLongRun;
  run_length_ = std::min<Int>(takes_long_runs ? kLongRun : kShortRun, outputs);
  const Int runs = std::min<Int>(kMostRuns, outputs / run_length_);
  const std::optional<DType> bias = plan.types.post_ops.bias_type();
  for (Int run = 0; run < runs; ++run) {
    const Int start = part_start(outputs / run_length_, runs, run) * run_length_;
    run_starts_.push_back(start);
    if (!plan.weights.is_transposed) {
      // The sample lies far from where this thread starts, and is read after the first cache block.
      const QuantizedMatrix sample =
          multiplied_weights(plan, arguments.inputs + 1, start, 1, 0, 1, nullptr);
      const Int bytes = std::min(sample.panel_blocks * kPanelScaleBytes, kMostPrefetchedBytes);
      for (Int i = 0; i < bytes; i += 64) __builtin_prefetch(sample.scales + i, 0, 2);
      for (Int i = 0; i < plan.weights.format->block_bytes; i += 64)
        __builtin_prefetch(sample.values + i, 0, 2);
    }
    if (!bias || plan.fuses_bias) continue;
    convert(*bias, arguments.inputs[3] + start * size_of(*bias), DType::float32,
            reinterpret_cast<char*>(bias_[run]), run_length_);
  }
  list_length_ = kGap + plan.axes[kAxisM].extent;
  norms_.resize((runs + 1) * list_length_);
  std::fill_n(&norms_[variance_at(0)], plan.axes[kAxisM].extent, 0);
}

Int InputError::extent_at(const Int* corner, int axis) const {
  return std::min(plan_.axes[axis].cache_block, plan_.axes[axis].extent - corner[axis]);
}

void InputError::add_gains(Int start, const Int* corner, Gain* gains) const {
  const WeightFormat& format = multiplied_format(plan_);
  const Int blocks = extent_at(corner, kAxisK), within = start % kQuantBlock;
  const Scratch room(plan_.weights.is_transposed * transposed_bytes(kQuantBlock, blocks));
  const QuantizedMatrix weights =
      multiplied_weights(plan_, arguments_.inputs + 1, start - within, kQuantBlock, corner[kAxisK],
                         blocks, room.data());
  const Int first = within / kPanelRows * weights.panel_blocks;
  // The values are spread alike in all blocks, so one tells their mean square, unless it is pruned.
  const double mean_square = std::max(
      format.mean_square(weights.values + first * format.block_bytes), format.least_mean_square);
  for (Int i = 0; i < blocks; ++i) {
    const char* const scales = weights.scales + (first + i) * kPanelScaleBytes;
    double squares = 0;
    for (Int row = within % kPanelRows, end = row + run_length_; row < end; ++row) {
      const double scale = from_bfloat16(element<std::uint16_t>(scales, row));
      squares += scale * scale;
    }
    gains[i].scales += squares, gains[i].weights += squares * mean_square * kQuantBlock;
  }
}

// Rounding to a multiple of a scale adds an error of variance scale^2 / 12 to each number, which
// reaches the sample times the square of the number's other factor.
void InputError::add_variances(const Int* corner, const View& view, char* packed_inputs) {
  const Int blocks = extent_at(corner, kAxisK);
  ShortList<Gain, 128> gains;
  gains.resize(blocks);
  std::fill(gains.begin(), gains.end(), Gain{});
  for (Int start : run_starts_) add_gains(start, corner, gains.begin());

  const bool rounds_weights = plan_.weights.is_transposed;
  const PackedInputs layout(plan_, view.stride[kAxisM], extent_at(corner, kAxisM), blocks);
  layout.for_each_row(packed_inputs, [&](Int row, char* values, const InputScale* scales, Int mr) {
    constexpr double kLargestSafeScale = 0x1p100;  // times a block's integer sum, it fits float32
    double variance = 0, largest = 0;
    for (Int i = 0; i < blocks; ++i) {
      const double scale = scales[i * mr].scale;
      double gain = gains[i].weights;
      if (rounds_weights) gain += gains[i].scales * sum_of_squares(values + i * mr * kQuantBlock);
      variance += scale * scale * gain, largest = std::max(largest, scale);
    }
    norms_[variance_at(corner[kAxisM] + row)] += largest <= kLargestSafeScale ? variance / 12 : NAN;
  });
}

void InputError::measure_sample(const Int* corner, const View& view, const char* sums) {
  for (int run = 0; run < run_starts_.size(); ++run) {
    const Int column = run_starts_[run] - corner[kAxisN];
    if (column < 0 || column >= plan_.axes[kAxisN].cache_block) continue;
    for (Int row = 0, rows = extent_at(corner, kAxisM); row < rows; ++row) {
      const char* const first = sums + row * view.stride[kAxisM] + column * sizeof(float);
      norms_[squares_at(run, corner[kAxisM] + row)] =
          sum_of_squares(first, bias_[run], run_length_);
    }
  }
}

bool InputError::is_small(Int row) const {
  double squares = 0;
  for (int run = 0; run < run_starts_.size(); ++run) squares += norms_[squares_at(run, row)];
  if (norms_[variance_at(row)] <= tolerance_ * tolerance_ * squares) return true;
  // A row of zeros is exact, though its scales are not zero.
  const Axis& m = plan_.axes[kAxisM];
  const Int offset = m.table[A] ? plan_.table_of(m, A)[row] : row * m.stride[A];
  return is_all_zeros(plan_.types.format[A].type, arguments_.inputs[0] + offset, terms_of(plan_));
}

}  // namespace tilemul
