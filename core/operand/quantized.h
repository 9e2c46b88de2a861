// The operands of a GEMM with quantized weights: the weights, and a layer's inputs, which are
// quantized as they are packed.
#pragma once

#include "operand/source.h"
#include "plan/quantized.h"
#include "plan/tile_ranges.h"

namespace tilemul {

// The weights that the micro-kernel reads for some columns of C and quantization blocks of K.
// `arrays` are the values and the scales. They start with the first column's panel. If they are
// transposed, that column starts a quantization block, and they are written to `transposed_bytes`
// of `room`.
QuantizedMatrix multiplied_weights(const Plan& plan, char* const* arrays, Int column, Int columns,
                                   Int block, Int blocks, char* room);

// Where the rows of a packed cache block of inputs lie.
class PackedInputs {
 public:
  PackedInputs(const Plan& plan, Int row_bytes, Int rows, Int blocks)
      : ranges_(even_tiles(rows, plan.mr)),
        row_bytes_(row_bytes),
        block_bytes_(input_block_bytes(plan)),
        blocks_(blocks) {}

  // Calls visit(row, values, scales, mr). A row's blocks lie `mr` blocks apart, as do its scales.
  template <class Visit>
  void for_each_row(char* packed, Visit visit) const {
    for (const TileRange& range : ranges_) {
      for (Int tile = 0; tile < range.tiles; ++tile) {
        const Int first = range.first + tile * range.size;
        char* const values = packed + first * row_bytes_;
        auto* scales = reinterpret_cast<InputScale*>(values + blocks_ * range.size * block_bytes_);
        for (int i = 0; i < range.size; ++i)
          visit(first + i, values + i * block_bytes_, scales + i, range.size);
      }
    }
  }

 private:
  TileRanges ranges_;
  Int row_bytes_, block_bytes_, blocks_;
};

// `source_of` for the weights, and for a layer's inputs. The plan must outlive it.
std::unique_ptr<const Source> quantized_source_of(const Plan& plan, int operand, const View& view,
                                                  const Extents& extents, const Vectors& vectors);

}  // namespace tilemul
