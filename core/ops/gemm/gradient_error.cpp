#include "ops/gemm/gradient_error.h"

#include <cstring>

namespace tilemul {

GradientError::GradientError(const Plan& plan, const Arguments& arguments)
    : InputError(plan, arguments),
      blocks_(plan.axes[kAxisK].extent),
      groups_(ceil_div(plan.axes[kAxisN].extent, kGroup)),
      inputs_(plan.axes[kAxisM].extent * blocks_),
      weights_(groups_ * blocks_),
      sums_(groups_ * plan.axes[kAxisM].extent) {}

void GradientError::observe(const CacheBlock& block) {
  if (block.corner[kAxisN] == 0) note_inputs(block);
  if (block.corner[kAxisM] == 0) note_weights(block);
  if (block.sums) note_sums(block);
}

void GradientError::note_inputs(const CacheBlock& block) {
  const Int* const corner = block.corner;
  const Int depth = extent_at(corner, kAxisK);
  const PackedInputs layout(plan_, block.views.of[A].stride[kAxisM], extent_at(corner, kAxisM),
                            depth);
  layout.for_each_row(block.inputs, [&](Int row, char* values, const InputScale* scales, Int mr) {
    Rounded* const noted = &inputs_[(corner[kAxisM] + row) * blocks_ + corner[kAxisK]];
    for (Int i = 0; i < depth; ++i, values += mr * kQuantBlock) {
      int squares = 0;
      for (int j = 0; j < kQuantBlock; ++j)
        squares += std::int8_t(values[j]) * std::int8_t(values[j]);
      noted[i] = {scales[i * mr].scale, float(squares)};
    }
  });
}

void GradientError::note_weights(const CacheBlock& block) {
  const WeightFormat& format = multiplied_format(plan_);
  QuantizedMatrix weights;
  std::memcpy(&weights, block.weights, sizeof weights);
  for (Int column = 0; column < weights.rows; column += kPanelRows) {
    const Int group = (block.corner[kAxisN] + column) / kGroup;
    Squares* const noted = &weights_[group * blocks_ + block.corner[kAxisK]];
    for (Int i = 0; i < weights.panel_blocks; ++i) {
      const Int index = column / kPanelRows * weights.panel_blocks + i;
      const double scales =
          sum_of_squared_scales(weights.scales + index * kPanelScaleBytes, kPanelRows);
      const double mean_square = format.mean_square(weights.values + index * format.block_bytes);
      noted[i].scales += scales, noted[i].weights += scales * mean_square * kQuantBlock;
    }
  }
}

void GradientError::note_sums(const CacheBlock& block) {
  static constexpr float kNoBias[kGroup] = {};
  const Int* const corner = block.corner;
  const Int rows = extent_at(corner, kAxisM), columns = extent_at(corner, kAxisN);
  for (Int column = 0; column < columns; column += kGroup) {
    const Int group = (corner[kAxisN] + column) / kGroup;
    double* const noted = &sums_[group * plan_.axes[kAxisM].extent + corner[kAxisM]];
    for (Int row = 0; row < rows; ++row) {
      const char* const first = block.sums + row * block.views.of[C].stride[kAxisM] + 4 * column;
      noted[row] = sum_of_squares(first, kNoBias, std::min(kGroup, columns - column));
    }
  }
}

bool GradientError::is_within_tolerance(Int row) {
  // The error is to stay within 2%, and its norm may exceed the expected one by a fifth.
  constexpr double kTolerance = 0.016;
  for (; Int(weights_.size()) > blocks_; weights_.pop_back()) {
    Squares& total = weights_[(weights_.size() - 1) % blocks_];
    total.scales += weights_.back().scales, total.weights += weights_.back().weights;
  }
  double variance = 0, squares = 0;
  for (Int i = 0; i < blocks_; ++i) {
    const auto [scale, own_squares] = inputs_[row * blocks_ + i];
    if (!(scale <= kLargestSafeScale)) return false;
    variance += double(scale) * scale * (weights_[i].weights + weights_[i].scales * own_squares);
  }
  for (Int group = 0; group < groups_; ++group)
    squares += sums_[group * plan_.axes[kAxisM].extent + row];
  return variance / 12 <= kTolerance * kTolerance * squares;
}

}  // namespace tilemul
