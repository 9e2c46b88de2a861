// What the GEMM needs in order to multiply by quantized weights.
#pragma once

#include "microkernels/family.h"

namespace tilemul {

// A quantization block is so many adjacent weights of a row, which share a bfloat16 scale. The
// inputs that they multiply are quantized in blocks of the same length.
constexpr int kQuantBlock = 32, kScaleBytes = 2;
// The weights come packed, in panels of so many rows. A panel's values are a list of cache lines,
// each with a 32-bit word of the next values of every row. Its scales go block by block too.
constexpr int kPanelRows = 16, kPanelLineBytes = 4 * kPanelRows;
constexpr int kPanelScaleBytes = kPanelRows * kScaleBytes;  // for each quantization block
// Tiles are two vectors wide, but for the lowest.
constexpr int kQuantizedNr = 2, kMaxQuantizedMr = 16;

// Packed weights, or a part of them that starts with a panel and a quantization block. They are
// padded with zeros to whole panels and blocks.
struct QuantizedMatrix {
  const char *values, *scales;
  Int rows, columns;
  Int panel_blocks;  // the quantization blocks from one panel to the next
};

// Of one quantization block of the inputs.
struct InputScale {
  float scale;
  std::uint32_t offset;  // that the block's integer sum starts from
};
// One row of a packed tile of inputs. In the tile, the `mr` rows take turns block by block, first
// with all their values and then with all their scales.
struct QuantizeArgs {
  const char* x;
  char* values;
  InputScale* scales;
  Int length, mr;
  int zero_point;  // of the weights that they will meet
};

// The kernels that read one format of weights. Each format is a file in `weight_formats`.
struct WeightFormat {
  const char* name;
  Int block_bytes;           // of the values of one quantization block of a whole panel
  int zero_point;            // a value is stored as an unsigned number, with this added
  Int most_rows_unrounded;   // that take no longer with inputs of 15 bits than with bytes
  double least_mean_square;  // that the values of trained weights have
  double (*mean_square)(const char* block);

  // Multiplies packed inputs by a QuantizedMatrix, of which it takes every row as a column of C.
  // `row_tiles` counts single rows, and `depth` quantization blocks.
  MicroKernel multiply;
  // To float32, in the family that sums in float32. Each row, or each column, becomes a step of the
  // ordinary tiles, and `vectors` says where its elements go within that step.
  using Dequantize = void(const QuantizedMatrix&, const Place* vectors, Int step_bytes,
                          char* packed);
  Dequantize *dequantize_rows, *dequantize_columns;
  // In the families that sum bytes: the transposed matrix, quantized anew in the first format.
  void (*transpose)(const QuantizedMatrix&, char* values, char* scales);
};

// A family's kernels for quantized weights.
struct QuantizedKernels {
  int input_bits;  // to which the inputs are rounded
  int mr;
  void (*quantize_float32)(const QuantizeArgs&);
  void (*quantize_float16)(const QuantizeArgs&);
  void (*quantize_bfloat16)(const QuantizeArgs&);
  const WeightFormat* formats;  // int8 comes first
  int format_count;
  Int least_rows = 1;  // of a product that gains by them
};

}  // namespace tilemul
