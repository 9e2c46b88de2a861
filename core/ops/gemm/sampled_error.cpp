#include "ops/gemm/sampled_error.h"

#include <cmath>

#include "base/convert.h"

namespace tilemul {
namespace {

// The error that a row may have, relative to its norm. With 15 bits few rows come near either, so
// the stricter one on a smaller sample costs less.
constexpr double kToleranceOfBytes = 0.022, kToleranceOfWiderInputs = 0.005;
constexpr Int kMostPrefetchedBytes = 2048;

}  // namespace

SampledError::SampledError(const Plan& plan, const Arguments& arguments)
    : InputError(plan, arguments) {
  const bool has_bytes = plan.family->quantized->input_bits == 8;
  tolerance_ = has_bytes ? kToleranceOfBytes : kToleranceOfWiderInputs;
  const Int outputs = plan.axes[kAxisN].extent;
  const bool takes_long_runs = has_bytes && outputs >= kMostRuns * kLongRun;
  run_length_ = std::min<Int>(takes_long_runs ? kLongRun : kShortRun, outputs);
  const Int runs = std::min<Int>(kMostRuns, outputs / run_length_);
  const std::optional<DType> bias = plan.types.post_ops.bias_type();
  for (Int run = 0; run < runs; ++run) {
    const Int start = part_start(outputs / run_length_, runs, run) * run_length_;
    run_starts_.push_back(start);
    // The sample lies far from where this thread starts, and is read after the first cache block.
    const QuantizedMatrix sample = panel_at(start, 0);
    const Int bytes = std::min(sample.panel_blocks * kPanelScaleBytes, kMostPrefetchedBytes);
    for (Int i = 0; i < bytes; i += 64) __builtin_prefetch(sample.scales + i, 0, 2);
    for (Int i = 0; i < plan.weights.format->block_bytes; i += 64)
      __builtin_prefetch(sample.values + i, 0, 2);
    if (!bias || plan.fuses_bias) continue;
    convert(*bias, arguments.inputs[3] + start * size_of(*bias), DType::float32,
            reinterpret_cast<char*>(bias_[run]), run_length_);
  }
  list_length_ = kGap + plan.axes[kAxisM].extent;
  norms_.resize((runs + 1) * list_length_);
  std::fill_n(&norms_[variance_at(0)], plan.axes[kAxisM].extent, 0);
}

QuantizedMatrix SampledError::panel_at(Int output, Int block) const {
  return multiplied_weights(plan_, arguments_.inputs + 1, output, 1, block, 1, nullptr);
}

void SampledError::add_variances(const Int* corner, const View& view, char* packed_inputs) {
  const WeightFormat& format = *plan_.weights.format;
  const Int blocks = extent_at(corner, kAxisK);
  ShortList<double, 128> gains;
  gains.resize(blocks);
  std::fill(gains.begin(), gains.end(), 0);
  double mean_square = 0;
  for (Int start : run_starts_) {
    const QuantizedMatrix panel = panel_at(start, corner[kAxisK]);
    const char* const scales = panel.scales + start % kPanelRows * kScaleBytes;
    for (Int i = 0; i < blocks; ++i)
      gains[i] += sum_of_squared_scales(scales + i * kPanelScaleBytes, run_length_);
    // The values are spread alike in all blocks, so a few tell their mean square.
    mean_square += format.mean_square(panel.values) / run_starts_.size();
  }
  // Those few may have been pruned.
  const double factor = std::max(mean_square, format.least_mean_square) * kQuantBlock / 12;

  const PackedInputs layout(plan_, view.stride[kAxisM], extent_at(corner, kAxisM), blocks);
  layout.for_each_row(packed_inputs, [&](Int row, char*, const InputScale* scales, Int mr) {
    double variance = 0, largest = 0;
    for (Int i = 0; i < blocks; ++i) {
      const double scale = scales[i * mr].scale;
      variance += scale * scale * gains[i], largest = std::max(largest, scale);
    }
    norms_[variance_at(corner[kAxisM] + row)] +=
        largest <= kLargestSafeScale ? variance * factor : NAN;
  });
}

void SampledError::measure_sample(const Int* corner, const View& view, const char* sums) {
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

bool SampledError::is_within_tolerance(Int row) {
  double squares = 0;
  for (int run = 0; run < run_starts_.size(); ++run) squares += norms_[squares_at(run, row)];
  return norms_[variance_at(row)] <= tolerance_ * tolerance_ * squares;
}

}  // namespace tilemul
