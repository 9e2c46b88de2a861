#include "operand/quantized.h"

#include <cstring>

namespace tilemul {
namespace {

class InputSource : public Source {
 public:
  InputSource(const Plan& plan, const View& view, const Extents& extents)
      : plan_(plan),
        layout_(plan, view.stride[kAxisM], extents[kAxisM], extents[kAxisK]),
        most_length_(extents[kAxisK] * kQuantBlock) {
    const QuantizedKernels& kernels = *plan.family->quantized;
    const DType type = plan.types.format[A].type;
    quantize_ = type == DType::float32   ? kernels.quantize_float32
                : type == DType::float16 ? kernels.quantize_float16
                                         : kernels.quantize_bfloat16;
  }

  void pack(const Origin& origin, char* packed) const override {
    const Axis& m = plan_.axes[kAxisM];
    const Int* const table = plan_.table_of(m, A);
    const Int first = origin.corner[kAxisM];
    const Int length =
        std::min(most_length_, terms_of(plan_) - origin.corner[kAxisK] * kQuantBlock);
    const int zero_point = multiplied_format(plan_).zero_point;
    layout_.for_each_row(packed, [&](Int row, char* values, InputScale* scales, Int mr) {
      const Int offset = table ? table[first + row] - table[first] : row * m.stride[A];
      quantize_({origin.data + offset, values, scales, length, mr, zero_point});
    });
  }
  Int table_bytes() const override { return sizeof(*this); }

 private:
  const Plan& plan_;
  PackedInputs layout_;
  Int most_length_;
  void (*quantize_)(const QuantizeArgs&);
};

// The micro-kernel gets a QuantizedMatrix, which tells where a cache block lies.
class WeightSource : public Source {
 public:
  WeightSource(const Plan& plan, const Extents& extents)
      : plan_(plan), columns_(extents[kAxisN]), blocks_(extents[kAxisK]) {}

  void pack(const Origin& origin, char* packed) const override {
    const QuantizedMatrix weights =
        multiplied_weights(plan_, origin.arrays, origin.corner[kAxisN], columns_,
                           origin.corner[kAxisK], blocks_, packed + kMatrixBytes);
    std::memcpy(packed, &weights, sizeof weights);
  }
  Int table_bytes() const override { return sizeof(*this); }

 private:
  const Plan& plan_;
  Int columns_, blocks_;
};

// The plan's weights from this row, with which a panel starts, and this quantization block on.
QuantizedMatrix weights_from(const Plan& plan, char* const* arrays, Int row, Int block, Int rows,
                             Int columns) {
  const PlannedWeights& all = plan.weights;
  const Int panel_blocks = ceil_div(all.columns, kQuantBlock);
  const Int first = row / kPanelRows * panel_blocks + block;
  return {arrays[0] + first * all.format->block_bytes, arrays[1] + first * kPanelScaleBytes,
          std::min(rows, all.rows - row), std::min(columns, all.columns - block * kQuantBlock),
          panel_blocks};
}

class DequantizedSource : public Source {
 public:
  DequantizedSource(const Plan& plan, const View& view, const Extents& extents,
                    const Vectors& vectors)
      : plan_(plan),
        vectors_(vectors),
        row_axis_(plan.weights.is_transposed ? kAxisK : kAxisN),
        column_axis_(plan.weights.is_transposed ? kAxisN : kAxisK),
        rows_(extents[row_axis_]),
        columns_(extents[column_axis_]),
        step_bytes_(view.stride[kAxisK]) {}

  void pack(const Origin& origin, char* packed) const override {
    const QuantizedMatrix weights =
        weights_from(plan_, origin.arrays, origin.corner[row_axis_],
                     origin.corner[column_axis_] / kQuantBlock, rows_, columns_);
    const WeightFormat& format = *plan_.weights.format;
    (row_axis_ == kAxisK ? format.dequantize_rows : format.dequantize_columns)(
        weights, vectors_.begin(), step_bytes_, packed);
  }
  Int table_bytes() const override { return sizeof(*this) + vectors_.heap_bytes(); }

 private:
  const Plan& plan_;
  Vectors vectors_;
  int row_axis_, column_axis_;
  Int rows_, columns_, step_bytes_;
};

}  // namespace

QuantizedMatrix multiplied_weights(const Plan& plan, char* const* arrays, Int column, Int columns,
                                   Int block, Int blocks, char* room) {
  if (!plan.weights.is_transposed)
    return weights_from(plan, arrays, column, block, columns, blocks * kQuantBlock);
  const QuantizedMatrix given = weights_from(plan, arrays, block * kQuantBlock,
                                             column / kQuantBlock, blocks * kQuantBlock, columns);
  char* const scales = room + round_up(columns, kQuantBlock) * blocks * kQuantBlock;
  plan.weights.format->transpose(given, room, scales);
  return {room, scales, given.columns, given.rows, blocks};
}

std::unique_ptr<const Source> quantized_source_of(const Plan& plan, int operand, const View& view,
                                                  const Extents& extents, const Vectors& vectors) {
  if (operand == A) return std::make_unique<InputSource>(plan, view, extents);
  if (plan.quantizes_a()) return std::make_unique<WeightSource>(plan, extents);
  return std::make_unique<DequantizedSource>(plan, view, extents, vectors);
}

}  // namespace tilemul
