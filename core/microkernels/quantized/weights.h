// Packs quantized weights anew: as float32 for the ordinary tiles, or transposed.
#pragma once

#include "microkernels/quantized/inputs.h"
#include "microkernels/weight_formats/int8.h"

namespace tilemul {
namespace {

template <class Format>
struct PackedWeights {
  static constexpr int kQuadsPerLine = 8 / Format::kBits, kQuads = kQuantBlock / 4;

  template <class Words>
  static TILEMUL_INLINE Words read_quad(const char* block, int row, int quad) {
    const char* const line = block + quad / kQuadsPerLine * kPanelLineBytes;
    return Format::quad(load<Words>(line + 4 * row), quad % kQuadsPerLine);
  }

  static double mean_square(const char* block) {
    F32 squares{};
    for (int i = 0; i < kQuads * kPanelRows; i += kWords) {
      const U32 quad = read_quad<U32>(block, i % kPanelRows, i / kPanelRows);
      const F32 value =
          FloatInputs::part<kZeroPoint<Format>>(quad, 0);  // a quarter of them will do
      squares += value * value;
    }
    return across_lanes(squares, [](auto a, auto b) { return a + b; })[0] / (kQuads * kPanelRows);
  }

  // One quantization block of a panel's rows, in plain order.
  struct Block {
    char values[kPanelRows][kQuantBlock];
    float scales[kPanelRows];

    void read(const QuantizedMatrix& weights, Int panel, Int index) {
      index += panel * weights.panel_blocks;
      const char* const block = weights.values + index * kBlockBytes<Format>;
      for (int row = 0; row < kPanelRows; row += kWords) {
        store(reinterpret_cast<char*>(scales + row),
              read_scales(weights.scales + index * kPanelScaleBytes + row * kScaleBytes));
        TILEMUL_UNROLL for (int first = 0; first < kQuads; first += 4) {
          U32 quads[4];
          TILEMUL_UNROLL for (int i = 0; i < 4; ++i) {
            quads[i] = as_signed<kZeroPoint<Format>>(read_quad<U32>(block, row, first + i));
          }
          transpose_vec128s(quads);
          TILEMUL_UNROLL for (int i = 0; i < 4; ++i) {
            Vec128 parts[kVec128s];
            split((F32)quads[i], parts);
            TILEMUL_UNROLL for (int part = 0; part < kVec128s; ++part) {
              store(values[row + 4 * part + i] + 4 * first, parts[part]);
            }
          }
        }
      }
      // The same block of the panels after the next lies too far away for the hardware to guess.
      const Int ahead = 2 * weights.panel_blocks;
      prefetch_ahead<kBlockBytes<Format>, 0>(block + ahead * kBlockBytes<Format>);
      __builtin_prefetch(weights.scales + (index + ahead) * kPanelScaleBytes);
    }
    TILEMUL_INLINE F32 vector(int row, int index) const {
      return as_floats((U32)((I32)(extend_bytes(values[row] + index * kWords) << 24) >> 24)) *
             scales[row];
    }
  };

  // The last vector of a step may step back over its neighbour, even into another block or panel.
  static void step_back(const Place* vectors, Int count, Int steps, Int step_bytes, char* packed) {
    const Int back = (count - 1) * kWords - vectors[count - 1].operand;
    for (; back && steps > 0; --steps, packed += step_bytes) {
      char two[2 * kVectorBytes];
      store(two, load<F32>(packed + vectors[count - 2].packed));
      store(two + kVectorBytes, load<F32>(packed + vectors[count - 1].packed));
      store(packed + vectors[count - 1].packed, load<F32>(two + kVectorBytes - 4 * back));
    }
  }

  static void dequantize_rows(const QuantizedMatrix& weights, const Place* vectors, Int step_bytes,
                              char* packed) {
    const Int count = (weights.columns + kWords - 1) / kWords;
    for (Int first = 0; first < weights.rows; first += kPanelRows) {
      const int rows = weights.rows - first < kPanelRows ? int(weights.rows - first) : kPanelRows;
      for (Int v = 0; v < count; v += kVectorsOfBlock) {
        Block block;
        block.read(weights, first / kPanelRows, v / kVectorsOfBlock);
        for (int i = 0; i < kVectorsOfBlock && v + i < count; ++i) {
          char* const to = packed + first * step_bytes + vectors[v + i].packed;
          for (int row = 0; row < rows; ++row) store(to + row * step_bytes, block.vector(row, i));
        }
      }
    }
    step_back(vectors, count, weights.rows, step_bytes, packed);
  }

  static void dequantize_columns(const QuantizedMatrix& weights, const Place* vectors,
                                 Int step_bytes, char* packed) {
    const Int count = (weights.rows + kWords - 1) / kWords;
    for (Int v = 0; v < count; ++v) {
      const int row = int(v * kWords % kPanelRows);
      Int index = v * kWords / kPanelRows * weights.panel_blocks;
      char* to = packed + vectors[v].packed;
      for (Int left = weights.columns; left > 0; ++index) {
        const char* const block = weights.values + index * kBlockBytes<Format>;
        const F32 scales =
            read_scales(weights.scales + index * kPanelScaleBytes + row * kScaleBytes);
        prefetch_ahead<kBlockBytes<Format>, 0>(block + weights.panel_blocks * kBlockBytes<Format>);
        for (int quad = 0; quad < kQuads; ++quad) {
          const U32 bytes = read_quad<U32>(block, row, quad);
          TILEMUL_UNROLL for (int i = 0; i < 4; ++i, --left, to += step_bytes) {
            if (left > 0) store(to, FloatInputs::part<kZeroPoint<Format>>(bytes, i) * scales);
          }
        }
      }
    }
    step_back(vectors, count, weights.columns, step_bytes, packed);
  }

  // A vector's worth of columns of two panels become as many rows of one block.
  static TILEMUL_INLINE void transpose_vector(const Block (&blocks)[2], int index, char* values,
                                              char* scales) {
    F32 weights[kQuantBlock];
    I32 largest = (I32)splat<F32>(127 * 0x1p-126f);
    TILEMUL_UNROLL for (int row = 0; row < kQuantBlock; ++row) {
      weights[row] = blocks[row / kPanelRows].vector(row % kPanelRows, index);
      const I32 size = (I32)weights[row] & 0x7fffffff;
      largest = size > largest ? size : largest;
    }
    const U32 scale = ((U32)((F32)largest * (1.f / 127)) + 0xffff) >> 16;  // bfloat16, rounded up
    store(scales, __builtin_convertvector(scale, Halves));
    const F32 inverse = 1 / (F32)(scale << 16), rounder = splat<F32>(kRounder + kZeroPoint<Int8>);
    TILEMUL_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      U32 word = (U32)splat<F32>(kRounder) * -0x101u;  // takes the rounder's own bits away
      TILEMUL_UNROLL for (int i = 0; i < 4; ++i) {
        word += (U32)multiply_add(weights[4 * quad + i], inverse, rounder) << 8 * i;
      }
      store(values + quad * kPanelLineBytes, word);
    }
  }

  static void transpose(const QuantizedMatrix& weights, char* values, char* scales) {
    const Int depth = (weights.rows + kQuantBlock - 1) / kQuantBlock;
    for (Int deep = 0; deep < depth; ++deep) {
      for (Int first = 0; first < weights.columns; first += kQuantBlock) {
        Block blocks[2];
        blocks[0].read(weights, 2 * deep, first / kQuantBlock);
        if (deep * kQuantBlock + kPanelRows < weights.rows) {
          blocks[1].read(weights, 2 * deep + 1, first / kQuantBlock);
        } else {
          blocks[1] = {};
        }
        for (int v = 0; v < kVectorsOfBlock; ++v) {
          const Int row = first + v * kWords, block = row / kPanelRows * depth + deep;
          transpose_vector(blocks, v, values + block * kBlockBytes<Int8> + row % kPanelRows * 4,
                           scales + block * kPanelScaleBytes + row % kPanelRows * kScaleBytes);
        }
      }
    }
  }
};

}  // namespace
}  // namespace tilemul
