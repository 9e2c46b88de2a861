#include "output/matrix_region.h"

#include <cstdlib>
#include <cstring>

#include "base/element.h"

namespace tilemul {
namespace {

struct Matrix {
  char* data;
  MatrixStrides strides;
};

// Calls body(in a, step in a, in b, step in b, count) on runs that cover both matrices.
template <class Body>
void each_run(Matrix a, Matrix b, Int rows, Int columns, Body body) {
  constexpr Int kRun = 256;  // so few rows stay in L1 while each column passes
  MatrixStrides &in_a = a.strides, &in_b = b.strides;
  const auto is_gapless = [&](MatrixStrides x) { return x.row == columns * x.column; };
  const auto prefers_rows = [](MatrixStrides x) { return std::abs(x.column) < std::abs(x.row); };
  if (columns > 1 && is_gapless(in_a) && is_gapless(in_b)) {
    in_a.row = in_a.column, in_b.row = in_b.column, rows *= columns, columns = 1;
  } else if (columns >= 8 && prefers_rows(in_a) && prefers_rows(in_b)) {
    std::swap(in_a.row, in_a.column), std::swap(in_b.row, in_b.column), std::swap(rows, columns);
  }
  for (Int row = 0; row < rows; row += kRun) {
    for (Int column = 0; column < columns; ++column) {
      body(a.data + row * in_a.row + column * in_a.column, in_a.row,
           b.data + row * in_b.row + column * in_b.column, in_b.row, std::min(kRun, rows - row));
    }
  }
}

template <class Element>
inline void add_run(const char* __restrict from, Int from_step, char* __restrict to, Int to_step,
                    Int count) {
  for (Int i = 0; i < count; ++i) {
    for (std::size_t at = 0; at < sizeof(Element); at += sizeof(typename Element::value_type)) {
      typename Element::value_type term, sum;
      std::memcpy(&term, from + i * from_step + at, sizeof term);
      std::memcpy(&sum, to + i * to_step + at, sizeof sum);
      sum += term;
      std::memcpy(to + i * to_step + at, &sum, sizeof sum);
    }
  }
}

template <class Element>
void scale_run(char* data, Int step, Int count, const Scalar& factor) {
  using T = typename Element::value_type;
  const T real = std::is_integral_v<T> ? T(factor.whole) : T(factor.real);
  for (Int i = 0; i < count; ++i, data += step) {
    Element x, product;
    std::memcpy(&x, data, sizeof x);
    for (std::size_t p = 0; p < x.size(); ++p) {
      product[p] = x[p] * real;
      // A real factor must not turn an infinity into NaN.
      if (x.size() == 2 && factor.imag != 0) product[p] += (p ? x[0] : -x.back()) * T(factor.imag);
    }
    std::memcpy(data, &product, sizeof product);
  }
}

}  // namespace

void MatrixRegion::open_for_adding(const Output& output, bool leads) const {
  const Scalar& beta = output.open(*this, leads).beta;
  if (is_one(beta)) return;
  const Matrix sums{output.sums(*this), strides()};
  with_element(layout_.accumulator, [&](auto zero) {
    each_run(sums, sums, rows_, layout_.columns, [&](char* run, Int step, char*, Int, Int count) {
      if (!is_zero(beta)) return scale_run<decltype(zero)>(run, step, count, beta);
      // A beta of zero clears whatever was there, even a NaN.
      if (step == sizeof zero) return void(std::memset(run, 0, count * step));
      for (Int i = 0; i < count; ++i) std::memcpy(run + i * step, &zero, sizeof zero);
    });
  });
}

void MatrixRegion::add(const Output& output, const MatrixRegion& partial) const {
  const Matrix terms{partial.buffer, partial.strides()}, sums{output.sums(*this), strides()};
  with_element(layout_.accumulator, [&](auto element) {
    using Element = decltype(element);
    constexpr Int kBytes = sizeof element;
    each_run(terms, sums, rows_, layout_.columns,
             [](char* from, Int from_step, char* to, Int to_step, Int count) {
               // Constant steps let the compiler use vectors.
               if (from_step == kBytes && to_step == kBytes)
                 return add_run<Element>(from, kBytes, to, kBytes, count);
               add_run<Element>(from, from_step, to, to_step, count);
             });
  });
}

void MatrixRegion::close(const Output& output) const {
  constexpr Int kMostLines = 64;  // that `Lines` holds without allocating
  if (!layout_.has_post_ops || has_contiguous_columns()) return output.close(*this);
  for (Int first = 0; first < rows_; first += kMostLines)
    output.close(rows(first, std::min(first + kMostLines, rows_)));
}

PostOpArgs MatrixRegion::lines(Lines& room) const {
  const bool by_columns = has_contiguous_columns();
  const Int count = by_columns ? layout_.columns : rows_,
            length = by_columns ? rows_ : layout_.columns;
  const Line step =
      by_columns ? Line{strides().column, 0} : Line{strides().row, layout_.bias_stride};
  room.resize(count);
  for (Int i = 0; i < count; ++i) room[i] = {i * step.sums, i * step.bias};
  return {nullptr, nullptr, room.begin(), count, length, by_columns, {}};
}

}  // namespace tilemul
