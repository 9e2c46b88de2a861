// The micro-kernel for quantized weights on AMX. A tile register sums one quantization block, and
// vectors scale it as the other tiles do, so the bits are theirs.
#pragma once

#include "microkernels/isa/amx.h"
#include "microkernels/quantized/tiles.h"

namespace tilemul {
namespace {

template <class Format, class Inputs>
class AmxQuantizedTile {
 public:
  static void run(const TileArgs& s) {
    // Where tiles differ in height, the lower ones load one row too many, from their own scales.
    const Int count = (s.row_tiles + kTileRows - 1) / kTileRows;
    const Int height = (s.row_tiles + count - 1) / count;
    TileShapes shapes;
    for (int sums = 0; sums < 4; ++sums) shapes.set(sums, height, kVectorBytes);
    shapes.set(kInputs, height, kQuantBlock);
    for (int j = 0; j < 2; ++j) shapes.set(kWeights + j, kSteps, kVectorBytes);
    configure_tiles(shapes);
    run_quantized_tiles(s, tile, kTileRows, kBlockBytes<Format>);
    release_tiles();
  }

 private:
  static constexpr int kSteps = kQuantBlock / 4, kStepsPerLine = 8 / Format::kBits;
  static constexpr int kInputs = 4, kWeights = 5;  // registers, after two pairs of sums
  using Sums = U32[kTileRows][2];

  template <int Into, int Panel>
  static TILEMUL_INLINE void multiply(const char* values) {
    U32 quads[kSteps];
    if constexpr (kStepsPerLine > 1) {
      TILEMUL_UNROLL for (int step = 0; step < kSteps; ++step) {
        const U32 words = load<U32>(values + step / kStepsPerLine * kPanelLineBytes);
        quads[step] = Format::quad(words, step % kStepsPerLine);
      }
      values = reinterpret_cast<const char*>(quads);
    }
    zero_tile<Into + Panel>(), load_tile<kWeights + Panel>(values, kPanelLineBytes);
    multiply_tiles<DType::int8, DType::uint8, Into + Panel, kInputs, kWeights + Panel>();
  }

  // Each block is multiplied while the one before is scaled, so two pairs of registers take turns.
  static void tile(TileColumn& column, const char* x, TileTotals& totals, int rows) {
    const Int blocks = column.blocks, second = column.panels[1];
    const auto* x_scales = reinterpret_cast<const InputScale*>(x + blocks * rows * kQuantBlock);
    const auto start = [&](auto pair, Int block) __attribute__((always_inline)) {
      if (block == blocks) return;
      if (blocks - block == column.left_at_jump) column.values_ahead += column.jump;
      const char* const values = column.values + block * kBlockBytes<Format>;
      load_tile<kInputs>(x + block * rows * kQuantBlock, kQuantBlock);
      multiply<pair, 0>(values), multiply<pair, 1>(values + second * kBlockBytes<Format>);
      for (Int panel : {Int{0}, second}) {
        TILEMUL_UNROLL for (int line = 0; line < kSteps / kStepsPerLine; ++line) {
          __builtin_prefetch(column.values_ahead + panel * kBlockBytes<Format> +
                             line * column.line_step);
        }
        __builtin_prefetch(column.scales_ahead + panel * kPanelScaleBytes);
      }
      column.values_ahead += kSteps / kStepsPerLine * column.line_step;
      column.scales_ahead += column.line_step / 2;
    };
    const auto finish = [&](auto pair, Int block) __attribute__((always_inline)) {
      Sums sums;
      store_tile<pair>(reinterpret_cast<char*>(&sums[0][0]), sizeof sums[0]);
      store_tile<pair + 1>(reinterpret_cast<char*>(&sums[0][1]), sizeof sums[0]);
      const char* const at = column.scales + block * kPanelScaleBytes;
      const F32 scales[] = {read_scales(at), read_scales(at + second * kPanelScaleBytes)};
      for (int i = 0; i < rows; ++i) {
        const InputScale of_x = x_scales[block * rows + i];
        TILEMUL_UNROLL for (int j = 0; j < 2; ++j) {
          totals[i][j] =
              add_block<Inputs>(sums[i][j] + of_x.offset, of_x.scale, scales[j], totals[i][j]);
        }
      }
    };
    constexpr std::integral_constant<int, 0> even;
    constexpr std::integral_constant<int, 2> odd;
    std::memset(totals, 0, rows * sizeof totals[0]);
    start(even, 0);
    for (Int block = 0; block < blocks; block += 2) {
      start(odd, block + 1), finish(even, block);
      if (block + 1 < blocks) start(even, block + 2), finish(odd, block + 1);
    }
  }
};

}  // namespace
}  // namespace tilemul
