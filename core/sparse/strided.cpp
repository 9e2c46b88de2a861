#include "sparse/strided.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

#include "base/convert.h"

namespace tilemul {
namespace {

constexpr Int kRun = 128;  // elements; so few rows stay in L1 while each column passes

template <int Bytes>
void copy_run(const char* from, Int from_step, char* to, Int to_step, Int count) {
  if (from_step == Bytes && to_step == Bytes) return void(std::memcpy(to, from, count * Bytes));
  for (Int i = 0; i < count; ++i) std::memcpy(to + i * to_step, from + i * from_step, Bytes);
}

void copy_run(DType type, const char* from, Int from_step, char* to, Int to_step, Int count) {
  constexpr std::array kBySize{copy_run<1>, copy_run<2>, copy_run<4>, copy_run<8>, copy_run<16>};
  kBySize[__builtin_ctz(size_of(type))](from, from_step, to, to_step, count);
}

template <class T, int Parts>
void scale_run(char* data, Int step, Int count, T real, T imag) {
  for (Int i = 0; i < count; ++i, data += step) {
    T x[Parts], product[Parts];
    std::memcpy(x, data, sizeof x);
    for (int p = 0; p < Parts; ++p) {
      product[p] = x[p] * real;
      // A real factor must not turn an infinity into NaN.
      if (Parts == 2 && imag != 0) product[p] += (p ? x[0] : -x[Parts - 1]) * imag;
    }
    std::memcpy(data, product, sizeof product);
  }
}

void scale_run(DType type, char* data, Int step, Int count, const Scalar& factor) {
  const auto [real, imag, whole] = factor;
  switch (accumulator_of(type)) {
    case DType::float32:
      return scale_run<float, 1>(data, step, count, float(real), 0);
    case DType::float64:
      return scale_run<double, 1>(data, step, count, real, 0);
    case DType::complex64:
      return scale_run<float, 2>(data, step, count, float(real), float(imag));
    case DType::complex128:
      return scale_run<double, 2>(data, step, count, real, imag);
    case DType::int32:
      return scale_run<std::uint32_t, 1>(data, step, count, std::uint32_t(whole), 0);
    default:
      return scale_run<std::uint64_t, 1>(data, step, count, whole, 0);
  }
}

// Whether the rows follow each other without a gap, and so can be taken as one column.
bool joins_rows(const StridedMatrix& matrix, Int columns) {
  return matrix.row_stride == columns * matrix.column_stride;
}

}  // namespace

void copy_converted(StridedMatrix from, StridedMatrix to, Int rows, Int columns) {
  if (columns > 1 && joins_rows(from, columns) && joins_rows(to, columns)) {
    from.row_stride = from.column_stride, to.row_stride = to.column_stride;
    rows *= columns, columns = 1;
  }
  char before[16 * kRun], after[16 * kRun];
  for (Int row = 0; row < rows; row += kRun) {
    const Int count = std::min(kRun, rows - row);
    for (Int column = 0; column < columns; ++column) {
      const char* const source = from.from_row(row).data + column * from.column_stride;
      char* const target = to.from_row(row).data + column * to.column_stride;
      if (from.type == to.type) {
        copy_run(to.type, source, from.row_stride, target, to.row_stride, count);
      } else {
        copy_run(from.type, source, from.row_stride, before, size_of(from.type), count);
        convert(from.type, before, to.type, after, count);
        copy_run(to.type, after, size_of(to.type), target, to.row_stride, count);
      }
    }
  }
}

void scale(StridedMatrix matrix, Int rows, Int columns, const Scalar& factor) {
  if (is_one(factor)) return;
  // Runs go along the shorter stride.
  if (columns > 1 && joins_rows(matrix, columns)) {
    matrix.row_stride = matrix.column_stride, rows *= columns, columns = 1;
  } else if (columns > 1 && std::abs(matrix.column_stride) < std::abs(matrix.row_stride)) {
    std::swap(matrix.row_stride, matrix.column_stride), std::swap(rows, columns);
  }
  const char zero[16] = {};
  for (Int column = 0; column < columns; ++column) {
    char* const run = matrix.data + column * matrix.column_stride;
    if (!is_zero(factor)) {
      scale_run(matrix.type, run, matrix.row_stride, rows, factor);
    } else if (matrix.row_stride == size_of(matrix.type)) {
      std::memset(run, 0, rows * matrix.row_stride);
    } else {
      copy_run(matrix.type, zero, 0, run, matrix.row_stride, rows);
    }
  }
}

}  // namespace tilemul
