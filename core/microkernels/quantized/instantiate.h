// Stamps out a family's kernels for quantized weights, for every format.
#pragma once

#include <iterator>

#include "microkernels/quantized/tiles.h"
#include "microkernels/quantized/weights.h"
#include "microkernels/weight_formats/int4.h"

namespace tilemul {
namespace {

template <class Format, class Inputs>
constexpr WeightFormat format_record() {
  WeightFormat format{};
  format.name = Format::kName, format.block_bytes = kBlockBytes<Format>;
  format.zero_point = kZeroPoint<Format>, format.most_rows_unrounded = Format::kMostRowsUnrounded;
  format.least_mean_square = Format::kLeastMeanSquare;
  format.mean_square = PackedWeights<Format>::mean_square;
  format.multiply = multiply_quantized<Format, Inputs>;
  if constexpr (Inputs::kKr == 1) {
    format.dequantize_rows = PackedWeights<Format>::dequantize_rows;
    format.dequantize_columns = PackedWeights<Format>::dequantize_columns;
  }
  if constexpr (Inputs::kKr == 4) format.transpose = PackedWeights<Format>::transpose;
  return format;
}

template <class Inputs>
constexpr WeightFormat kWeightFormats[] = {format_record<Int8, Inputs>(),
                                           format_record<Int4, Inputs>()};

template <class Inputs>
constexpr QuantizedKernels kQuantizedKernels = {Inputs::kBits,
                                                kQuantizedMr<Inputs>,
                                                quantize_row<Inputs, Plain<4>>,
                                                quantize_row<Inputs, Half<DType::float16>>,
                                                quantize_row<Inputs, Half<DType::bfloat16>>,
                                                kWeightFormats<Inputs>,
                                                int(std::size(kWeightFormats<Inputs>))};

template <class Inputs>
constexpr Family with_quantized(Family family) {
  family.quantized = &kQuantizedKernels<Inputs>;
  return family;
}

}  // namespace
}  // namespace tilemul
