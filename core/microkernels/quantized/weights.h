// The kernels that read quantized weights, for any format that can give a block of them as int8.
#pragma once

#include "microkernels/quantized/tiles.h"

namespace tilemul {
namespace {

TILEMUL_INLINE F32 read_scale(const char* from) {
  return (F32)((U32)splat<I16>(load<std::int16_t>(from)) << 16);
}

template <class Format, class Inputs>
struct WeightKernels {
  using V = typename Inputs::V;
  using Room = char[kQuantBlock];
  static constexpr int kSteps = kQuantBlock / Inputs::kKr, kInputBlockBytes = 4 * kSteps;
  static constexpr Int kBytesAhead = 4096;

  // A row's last block may be short, and nothing beyond it may be read.
  static TILEMUL_INLINE void pad_last_block(const char* row, Int columns, Room& padded) {
    const Int bytes = (columns % kQuantBlock * Format::kBlockBytes + kQuantBlock - 1) / kQuantBlock;
    std::memset(padded, 0, sizeof padded);
    std::memcpy(padded, row + columns / kQuantBlock * Format::kBlockBytes, bytes);
  }

  static double mean_square(const char* values, Int blocks) {
    std::int32_t squares = 0;
    for (Int block = 0; block < blocks; ++block) {
      Room room;
      const char* const bytes = Format::as_int8(values + block * Format::kBlockBytes, room);
      for (int i = 0; i < kQuantBlock; ++i)
        squares += std::int8_t(bytes[i]) * std::int8_t(bytes[i]);
    }
    return double(squares) / double(blocks * kQuantBlock);
  }

  // Four words from each of a vector's worth of rows, transposed so that each row has a lane.
  template <class Read>
  static TILEMUL_INLINE void read_across(U32 (&words)[4], Read read_row) {
    TILEMUL_UNROLL for (int i = 0; i < 4; ++i) {
      Vec128 parts[kVec128s];
      TILEMUL_UNROLL for (int part = 0; part < kVec128s; ++part) parts[part] =
          read_row(4 * part + i);
      words[i] = (U32)join(parts);
    }
    transpose_vec128s(words);
  }

  static void pack_panel(const QuantizedMatrix& weights, char* panel) {
    constexpr int kParts = 4 / Inputs::kKr;
    constexpr Int kPanelBlockBytes = (kSteps + 1) * kPanelStepBytes;
    const Int blocks = (weights.columns + kQuantBlock - 1) / kQuantBlock;
    const Int row_bytes = weights.row_bytes, scale_row_bytes = weights.scale_row_bytes;
    U32 words[4];
    for (int half = 0; half < kQuantizedNr; ++half, panel += kVectorBytes) {
      const char* from = weights.values + half * kWords * row_bytes;
      for (char* to = panel; to != panel + blocks * kPanelBlockBytes; to += kPanelStepBytes) {
        TILEMUL_UNROLL for (int k = 0; k < kQuantBlock; k += 16) {
          read_across(words, [&](int row) __attribute__((always_inline)) {
            Room room;
            return load<Vec128>(Format::as_int8(from + row * row_bytes, room) + k);
          });
          TILEMUL_UNROLL for (int i = 0; i < 4 * kParts; ++i, to += kPanelStepBytes) {
            store(to, Inputs::part(words[i / kParts], i % kParts));
          }
        }
        from += Format::kBlockBytes;
      }
      from = weights.scales + half * kWords * scale_row_bytes;
      const Int last = blocks > kScalesReadAtOnce ? blocks - kScalesReadAtOnce : 0;
      for (Int next = 0; next < blocks; next += kScalesReadAtOnce) {
        const Int first = next < last ? next : last;  // the last read steps back, if it can
        read_across(words, [&](int row) __attribute__((always_inline)) {
          return load<Vec128>(from + row * scale_row_bytes + first * kScaleBytes);
        });
        TILEMUL_UNROLL for (int i = 0; i < kScalesReadAtOnce; ++i) {
          if (first + i == blocks) break;
          store(panel + (first + i + 1) * kPanelBlockBytes - kPanelStepBytes,
                i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
        }
      }
    }
  }

  // Dot products with `Streams` rows of weights, which lie `apart` rows apart.
  template <int Rows, int Streams>
  static TILEMUL_INLINE void dot_tile(const TileArgs& s, const QuantizedMatrix& weights, Int first,
                                      Int apart) {
    constexpr int kVectors = kSteps / kWords;
    const Int whole_blocks = weights.columns / kQuantBlock;
    const char *values[Streams], *scales[Streams];
    TILEMUL_UNROLL for (int j = 0; j < Streams; ++j) {
      values[j] = weights.values + (first + j * apart) * weights.row_bytes;
      scales[j] = weights.scales + (first + j * apart) * weights.scale_row_bytes;
    }
    Room last[Streams];
    for (int j = 0; j < Streams && whole_blocks < s.depth; ++j)
      pad_last_block(weights.values + (first + j * apart) * weights.row_bytes, weights.columns,
                     last[j]);

    // Later rows are prefetched in the order of their addresses, which memory serves fastest.
    const Int rows_ahead = Streams + kBytesAhead / weights.row_bytes;
    const char* ahead = values[0] + rows_ahead * weights.row_bytes;
    const char* scales_ahead = scales[0] + 2 * rows_ahead * weights.scale_row_bytes;

    F32 totals[Streams][Rows] = {};
    const char* x = s.a;
    auto* x_scales = reinterpret_cast<const InputScale*>(x + s.depth * Rows * kInputBlockBytes);
    const auto add = [&](int j, const char* block, Int index) __attribute__((always_inline)) {
      Room room;
      const char* const bytes = Format::as_int8(block, room);
      V widened[kVectors];
      TILEMUL_UNROLL for (int v = 0; v < kVectors; ++v) {
        widened[v] = Inputs::widen(bytes + v * kWords * Inputs::kKr);
      }
      const F32 scale = read_scale(scales[j] + index * kScaleBytes);
      TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
        const char* const row = x + i * kInputBlockBytes;
        V sum = Inputs::product(load<V>(row), widened[0]);
        TILEMUL_UNROLL for (int v = 1; v < kVectors; ++v) {
          sum = Inputs::step(load<V>(row + v * kVectorBytes), widened[v], sum);
        }
        totals[j][i] = add_block<Inputs>(sum, x_scales[i], scale, totals[j][i]);
      }
    };
    for (Int block = 0; block < whole_blocks; ++block) {
      TILEMUL_UNROLL for (int j = 0; j < Streams; ++j) {
        if (j % 2 == 0) __builtin_prefetch(ahead + j * Format::kBlockBytes);
        add(j, values[j] + block * Format::kBlockBytes, block);
      }
      __builtin_prefetch(scales_ahead);
      ahead += Streams * Format::kBlockBytes, scales_ahead += Streams * kScaleBytes;
      x += Rows * kInputBlockBytes, x_scales += Rows;
    }
    if (whole_blocks < s.depth) {
      TILEMUL_UNROLL for (int j = 0; j < Streams; ++j) add(j, last[j], whole_blocks);
    }

    // All of C is read before any is written, as the streams may be one and the same row.
    const Epilogue& epilogue = s.epilogue;
    float sums[Streams][Rows];
    const auto each = [&](auto body) __attribute__((always_inline)) {
      TILEMUL_UNROLL for (int n = 0; n < Streams * Rows; ++n) {
        const int j = n / Rows, i = n % Rows;
        body(sums[j][i], totals[j][i], s.c + s.rows[i].c + 4 * (first + j * apart));
      }
    };
    each([](float& sum, F32 total, char*) {
      sum = across_lanes(total, [](auto a, auto b) { return a + b; })[0];
    });
    if (epilogue.scales) each([&](float& sum, F32, char*) { sum *= float(epilogue.alpha.real); });
    if (epilogue.reads_c)
      each([&](float& sum, F32, char* c) { sum += load<float>(c) * float(epilogue.beta.real); });
    each([](float& sum, F32, char* c) { store(c, sum); });
  }

  template <int Rows>
  static void gemv(const TileArgs& s) {
    constexpr int kStreams = Rows <= 2 || kRegisters >= 32 ? 4 : 2;
    const auto weights = load<QuantizedMatrix>(s.b);
    for (Int first = 0; first < weights.rows;) {
      const bool is_whole = first + kStreams <= weights.rows;
      dot_tile<Rows, kStreams>(s, weights, first, is_whole);
      first += is_whole ? kStreams : 1;
    }
  }

  static void dequantize(const QuantizedMatrix& weights, const Place* vectors, Int step_bytes,
                         char* packed) {
    const Int whole_blocks = weights.columns / kQuantBlock;
    const Int vector_count = (weights.columns + kWords - 1) / kWords;
    const char *values = weights.values, *scales = weights.scales;
    const auto widen = [&](const char* block, Int index, auto put) __attribute__((always_inline)) {
      Room room;
      const char* const bytes = Format::as_int8(block, room);
      const F32 scale = read_scale(scales + index * kScaleBytes);
      TILEMUL_UNROLL for (int v = 0; v < kVectorsOfBlock; ++v) {
        put(v, FloatInputs::widen(bytes + v * kWords) * scale);
      }
    };
    for (Int row = weights.rows; row > 0; --row) {
      const Place* place = vectors;
      for (Int block = 0; block < whole_blocks; ++block, place += kVectorsOfBlock) {
        widen(values + block * Format::kBlockBytes, block,
              [&](int v, F32 vector) { store(packed + place[v].packed, vector); });
      }
      if (place != vectors + vector_count) {
        // The last vector may step back, from the short block into the one before it.
        F32 two[2][kVectorsOfBlock];
        Room last;
        pad_last_block(values, weights.columns, last);
        widen(last, whole_blocks, [&](int v, F32 vector) { two[1][v] = vector; });
        if (whole_blocks > 0) {
          widen(values + (whole_blocks - 1) * Format::kBlockBytes, whole_blocks - 1,
                [&](int v, F32 vector) { two[0][v] = vector; });
        }
        for (; place != vectors + vector_count; ++place) {
          const Int lane = place->operand - (whole_blocks - 1) * kQuantBlock;
          store(packed + place->packed, load<F32>(reinterpret_cast<char*>(two) + 4 * lane));
        }
      }
      values += weights.row_bytes, scales += weights.scale_row_bytes, packed += step_bytes;
    }
  }

  static constexpr WeightFormat record() {
    WeightFormat format{};
    format.name = Format::kName, format.block_bytes = Format::kBlockBytes;
    format.least_mean_square = Format::kLeastMeanSquare, format.mean_square = mean_square;
    format.pack_panel = pack_panel;
    // A GEMV waits for memory, so rounding its inputs to bytes would gain nothing.
    if constexpr (Inputs::kKr < 4) {
      format.gemv[0] = gemv<1>, format.gemv[1] = gemv<2>;
      format.gemv[2] = gemv<3>, format.gemv[3] = gemv<4>;
    }
    if constexpr (Inputs::kKr == 1) format.dequantize = dequantize;
    return format;
  }
};

}  // namespace
}  // namespace tilemul
