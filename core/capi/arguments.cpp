#include "capi/arguments.h"

#include <cmath>
#include <cstdlib>

namespace tilemul {
namespace {

// Only the plain cases: whether strides collide at all is a knapsack problem.
void check_distinct_elements(const LabelledArray& c, const char* name) {
  for (int i = 0; i < c.shape.size(); ++i) {
    if (c.shape[i] == 1) continue;
    if (c.strides[i] == 0)
      refuse("axis ", i, " of ", name, " has stride 0, so its elements coincide");
    for (int j = 0; j < i; ++j) {
      if (std::abs(c.strides[i]) != std::abs(c.strides[j])) continue;
      refuse("axes ", j, " and ", i, " of ", name, " have one stride, so its elements coincide");
    }
  }
}

}  // namespace

DType read_dtype(tilemul_dtype dtype, const char* name) {
  constexpr DType types[] = {DType::float32, DType::float64,  DType::complex64, DType::complex128,
                             DType::float16, DType::bfloat16, DType::int8,      DType::int16,
                             DType::int32,   DType::int64,    DType::uint8,     DType::uint16,
                             DType::uint32,  DType::uint64};
  if (dtype < TILEMUL_FLOAT32 || dtype > TILEMUL_UINT64) {
    refuse("the dtype of ", name, " is ", dtype, ", which is no tilemul_dtype");
  }
  return types[dtype - TILEMUL_FLOAT32];
}

void check_op(tilemul_op op, const char* name) {
  if (op < TILEMUL_NO_TRANSPOSE || op > TILEMUL_CONJUGATE_TRANSPOSE) {
    refuse(name, " is ", op, ", which is no tilemul_op");
  }
}

void check_size(Int size, const char* name) {
  if (size < 0) refuse(name, " is negative: ", size);
}

Scalar read_scalar(tilemul_scalar value, DType result, const char* name) {
  if (value.imag != 0 && !is_complex(result)) {
    refuse(name, " has an imaginary part, but c is ", name_of(result));
  }
  if (!is_integer(result)) return {value.real, value.imag, 0};
  if (!(value.real >= -0x1p63 && value.real < 0x1p63) || value.real != std::floor(value.real)) {
    refuse(name, " must be a whole number of 64 bits, as c is ", name_of(result));
  }
  return {value.real, 0, static_cast<Int>(value.real)};
}

LabelledArray read_tensor(const tilemul_tensor& given, const char* name, bool is_written) {
  if (given.rank < 0 || given.rank > kMaxAxes) {
    refuse("the rank of ", name, " is ", given.rank, ", but must be from 0 to ", kMaxAxes);
  }
  if (given.rank > 0 && !given.extents) refuse("the extents of ", name, " are NULL");
  LabelledArray tensor;
  for (int i = 0; i < given.rank; ++i) {
    if (given.extents[i] < 0) refuse("axis ", i, " of ", name, " has a negative extent");
    tensor.shape.push_back(given.extents[i]);
    tensor.strides.push_back(0);
  }
  if (is_empty(tensor)) return tensor;

  const Int element = size_of(read_dtype(given.dtype, name));
  Int elements = 1;
  double span = 0;
  for (int i = given.rank - 1; i >= 0; --i) {
    const Int extent = tensor.shape[i], stride = given.strides ? given.strides[i] : elements;
    if (extent == 1) continue;
    span += std::abs(double(stride)) * double(extent) * double(element);
    if (span >= double(kMaxSpanBytes) || __builtin_mul_overflow(elements, extent, &elements)) {
      refuse(name, " is too large to address");
    }
    tensor.strides[i] = stride * element;
  }
  if (is_written) check_distinct_elements(tensor, name);
  return tensor;
}

char* read_pointer(const void* data, bool is_empty, const char* name) {
  static char nothing;
  return is_empty ? &nothing : const_cast<char*>(&required(static_cast<const char*>(data), name));
}

std::shared_ptr<const BlockIndex> read_layout(const tilemul_layout& layout) {
  if (layout.count > 0) {
    required(layout.row_of_block, "row_of_block");
    required(layout.column_of_block, "column_of_block");
  }
  const Side rows{layout.rows, layout.block_rows}, columns{layout.columns, layout.block_columns};
  return std::make_shared<BlockIndex>(
      rows, columns,
      pattern_of(rows, columns, layout.row_of_block, layout.column_of_block, layout.count));
}

}  // namespace tilemul
