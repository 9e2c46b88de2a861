// The micro-kernel for quantized weights. It sums a quantization block without its scales, and then
// one multiply-add scales that sum and adds it to the total.
#pragma once

#include "microkernels/quantized/inputs.h"

namespace tilemul {
namespace {

// Float32 tiles serve only few rows. With 16 registers, integer sums take some spare ones.
template <class Inputs>
constexpr int kQuantizedMr = Inputs::kKr == 1  ? 4
                             : kRegisters > 16 ? 6
                                               : 5;

// One or two rows wait for memory, which serves two panels at once a quarter faster than one, and
// four no faster. Tiles are never so low in a product of more rows.
constexpr int kMostTileVectors = kWords == kPanelRows ? kQuantizedNr : 2 * kQuantizedNr;
constexpr int vectors_of_tile(Int rows) { return rows <= 2 ? kMostTileVectors : kQuantizedNr; }

using TileTotals = F32[kMaxQuantizedMr][kMostTileVectors];

// What the tiles of one column have in common.
struct TileColumn {
  const char *values, *scales;
  Int blocks;
  Int panels[kMostTileVectors];  // how many quantization blocks each lies after the first
  // The tiles share the prefetching of later weights: each moves on by so much for a line it reads.
  const char *values_ahead, *scales_ahead;
  Int line_step;
  // With so many blocks left, `values_ahead` has reached the column's end, and jumps to the next.
  Int left_at_jump, jump;
};

// An integer sum takes the inputs' scale first: the product of the two scales could underflow.
template <class Inputs>
TILEMUL_INLINE F32 add_block(typename Inputs::V sum, float of_x, F32 scale, F32 to) {
  const F32 total = as_floats(sum);
  if constexpr (Inputs::kKr == 1) return multiply_add(total, scale * of_x, to);
  return multiply_add(total * of_x, scale, to);
}

template <class Format, class Inputs, int Rows>
void quantized_tile(TileColumn& column, const char* x, TileTotals& in_memory) {
  using V = typename Inputs::V;
  using Sums = typename Inputs::template SumsFor<Format::kBits>;
  constexpr int kSteps = kQuantBlock / Inputs::kKr, kInputBytes = 4 * kSteps;
  constexpr int kStepsPerQuad = 4 / Inputs::kKr, kStepsPerLine = kStepsPerQuad * 8 / Format::kBits;
  constexpr int kVectors = vectors_of_tile(Rows), kVectorsOfPanel = kPanelRows / kWords;
  Int of_values[kVectors], of_scales[kVectors];
  TILEMUL_UNROLL for (int j = 0; j < kVectors; ++j) {
    const Int panel = j < kVectorsOfPanel ? 0 : column.panels[j / kVectorsOfPanel];
    of_values[j] = panel * kBlockBytes<Format> + j % kVectorsOfPanel * kVectorBytes;
    of_scales[j] = panel * kPanelScaleBytes + j % kVectorsOfPanel * kWords * kScaleBytes;
  }
  const Int line_step = column.line_step;
  const char *b = column.values, *b_scales = column.scales, *ahead = column.values_ahead;
  const char* scales_ahead = column.scales_ahead;
  auto* x_scales = reinterpret_cast<const InputScale*>(x + column.blocks * Rows * kInputBytes);

  constexpr bool kTotalsFit = 2 * Rows * kVectors + 6 <= kRegisters;
  F32 in_registers[Rows][kMostTileVectors];
  auto* const totals = kTotalsFit ? in_registers : in_memory;
  TILEMUL_UNROLL for (int i = 0; i < Rows * kVectors; ++i) totals[i / kVectors][i % kVectors] =
      F32{};
  for (Int left = column.blocks; left > 0; --left) {
    if (left == column.left_at_jump) ahead += column.jump;
    V sums[Rows][kVectors / 2][2];
    TILEMUL_UNROLL for (int step = 0; step < kSteps; ++step) {
      TILEMUL_UNROLL for (int j = 0; j < kVectors; j += 2) {
        const auto weights_at = [&](int vector) __attribute__((always_inline)) {
          if (step % kStepsPerLine == 0 && vector % kVectorsOfPanel == 0)
            __builtin_prefetch(ahead + of_values[vector]);
          const U32 words =
              load<U32>(b + of_values[vector] + step / kStepsPerLine * kPanelLineBytes);
          const U32 quad = Format::quad(words, step % kStepsPerLine / kStepsPerQuad);
          return Inputs::template part<kZeroPoint<Format>>(quad, step % kStepsPerQuad);
        };
        const V weights[2] = {weights_at(j), weights_at(j + 1)};
        TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
          const V a = (V)splat<U32>(load<std::uint32_t>(x + i * kInputBytes + 4 * step));
          if (step == 0) {
            Sums::start(a, weights, x_scales[i].offset, sums[i][j / 2]);
          } else {
            Sums::step_two(a, weights, sums[i][j / 2]);
          }
        }
      }
      if (step % kStepsPerLine == 0) ahead += line_step;
      // Or GCC hoists the loads, and spills sums.
      if (Rows > 1 || (step + 1) % kStepsPerLine == 0) asm volatile("" : "+r"(x), "+r"(b));
    }
    TILEMUL_UNROLL for (int j = 0; j < kVectors; j += 2) {
      F32 scales[2];
      TILEMUL_UNROLL for (int v = j; v < j + 2; ++v) {
        if (v % kVectorsOfPanel == 0) __builtin_prefetch(scales_ahead + of_scales[v]);
        scales[v - j] = read_scales(b_scales + of_scales[v]);
      }
      TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
        const InputScale of_x = x_scales[i];
        TILEMUL_UNROLL for (int v = 0; v < 2; ++v) {
          const V sum = Sums::finish(sums[i][j / 2][v], of_x.offset);
          totals[i][j + v] = add_block<Inputs>(sum, of_x.scale, scales[v], totals[i][j + v]);
        }
      }
    }
    x += Rows * kInputBytes, x_scales += Rows, b += kBlockBytes<Format>;
    b_scales += kPanelScaleBytes, scales_ahead += line_step / 2;
    if constexpr (!kTotalsFit) asm volatile("" : : : "memory");  // they are to stay there
  }
  column.values_ahead = ahead, column.scales_ahead = scales_ahead;
  TILEMUL_UNROLL for (int i = 0; i < Rows * kVectors * kTotalsFit; ++i) {
    in_memory[i / kVectors][i % kVectors] = totals[i / kVectors][i % kVectors];
  }
}

// The `width` sums from column `first` on, of so many rows.
inline void write_quantized_tile(const TileArgs& s, const Row* rows, int height, Int first,
                                 Int width, const TileTotals& totals) {
  const Epilogue& epilogue = s.epilogue;
  const float alpha = epilogue.scales ? float(epilogue.alpha.real) : 1;
  const bool is_usual = width % kWords == 0 && !epilogue.scales && !epilogue.reads_c;
  for (int j = 0; j * kWords < width; ++j) {
    const Int bytes = 4 * (width - j * kWords), offset = 4 * (first + j * kWords);
    const auto read = [&](const char* from) {
      return bytes >= kVectorBytes ? load<F32>(from) : load_partial(from, bytes);
    };
    const F32 bias = epilogue.bias ? read(epilogue.bias + offset) : F32{};
    char* const c = s.c + offset;
    for (int i = 0; i < height && is_usual; ++i) store(c + rows[i].c, totals[i][j] + bias);
    for (int i = 0; i < height && !is_usual; ++i) {
      char* const at = c + rows[i].c;
      F32 value = totals[i][j] * alpha;
      if (epilogue.reads_c) value += read(at) * float(epilogue.beta.real);
      value += bias;
      bytes >= kVectorBytes ? store(at, value) : store_partial(at, value, bytes);
    }
  }
}

using QuantizedTile = void (*)(TileColumn&, const char*, TileTotals&);
struct ByHeight {
  const QuantizedTile* tiles;
  void operator()(TileColumn& column, const char* x, TileTotals& totals, int height) const {
    tiles[height - 1](column, x, totals);
  }
};

// The rows are dealt as by `even_tiles`. All their tiles pass one column of weights before the
// next, so that memory is read once, and at an even pace.
template <class RunTile>
void run_quantized_tiles(const TileArgs& s, RunTile run_tile, int mr, Int block_bytes) {
  const auto weights = load<QuantizedMatrix>(s.b);
  const Int count = (s.row_tiles + mr - 1) / mr, shorter = count - s.row_tiles % count;
  const int least_height = int(s.row_tiles / count);
  const Int width = vectors_of_tile(s.row_tiles) * kWords;
  const Int panels = (width + kPanelRows - 1) / kPanelRows, next = panels * weights.panel_blocks;
  // A single row of tiles needs no whole column ahead. With half of this distance, Zen 5 takes
  // longer for five rows than for eight.
  const Int near = 4096 / block_bytes;
  const bool stays_near = count == 1 && near < s.depth;
  TileColumn column;
  column.blocks = s.depth, column.line_step = (kPanelLineBytes + count - 1) / count;
  column.left_at_jump = stays_near ? near : 0, column.jump = (next - s.depth) * block_bytes;
  for (Int first = 0; first < weights.rows; first += width) {
    const Int left = weights.rows - first, block = first / kPanelRows * weights.panel_blocks;
    column.values = weights.values + block * block_bytes + first % kPanelRows * 4;
    column.scales = weights.scales + block * kPanelScaleBytes + first % kPanelRows * kScaleBytes;
    for (int i = 1; i < panels; ++i)
      column.panels[i] = left > i * kPanelRows ? i * weights.panel_blocks : 0;
    column.values_ahead = column.values + (stays_near ? near : next) * block_bytes;
    column.scales_ahead = column.scales + next * kPanelScaleBytes;
    const Row* rows = s.rows;
    for (Int tile = 0; tile < count; ++tile) {
      const int height = least_height + (tile >= shorter);
      for (int i = 0; i < height; ++i) __builtin_prefetch(s.c + rows[i].c + 4 * first, 1);
      TileTotals totals;
      run_tile(column, s.a + rows->a, totals, height);
      write_quantized_tile(s, rows, height, first, left < width ? left : width, totals);
      rows += height;
    }
  }
}

template <class Format, class Inputs, int... Less>
TILEMUL_INLINE void run_quantized_tiles(const TileArgs& s, std::integer_sequence<int, Less...>) {
  static constexpr QuantizedTile kTiles[] = {quantized_tile<Format, Inputs, Less + 1>...};
  run_quantized_tiles(s, ByHeight{kTiles}, sizeof...(Less), kBlockBytes<Format>);
}

template <class Format, class Inputs>
void multiply_quantized(const TileArgs& s) {
  run_quantized_tiles<Format, Inputs>(s, std::make_integer_sequence<int, kQuantizedMr<Inputs>>());
}

}  // namespace
}  // namespace tilemul
