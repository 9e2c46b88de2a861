// SpMM over an index of int32 or int64 that is read in place.
#include <cmath>
#include <utility>

#include "harness.h"
#include "ops/spmm/spmm.h"

using namespace tilemul;

namespace {

// Unsorted, with duplicates. Its arrays have no room to spare, so a sanitizer sees any overrun.
template <class Index, class T>
struct Matrix {
  static constexpr DType kType = sizeof(T) == 4 ? DType::float32 : DType::float64;

  Int height, width;
  std::vector<Index> starts, columns;
  std::vector<T> values;

  Matrix(Int rows, Int width_in_columns, Int longest_row, Int band)
      : height(rows), width(width_in_columns), starts(rows + 1) {
    for (Int row = 0; row < height; ++row)
      starts[row + 1] =
          Index(starts[row] + random_in(0, row == 1 ? 20 * longest_row : longest_row));
    columns = std::vector<Index>(starts[height]), values = std::vector<T>(starts[height]);
    each([&](Int row, Int entry) {
      columns[entry] = Index((row * width / height + random_in(0, band)) % width);
      values[entry] = T(random_in(-2, 2));
    });
  }

  template <class Visit>
  void each(Visit visit) const {
    for (Int row = 0; row < height; ++row) {
      for (Int entry = starts[row]; entry < starts[row + 1]; ++entry) visit(row, entry);
    }
  }
  static NarrowInts borrowed(const std::vector<Index>& list) {
    return NarrowInts::borrow(reinterpret_cast<const char*>(list.data()), list.size(),
                              sizeof(Index));
  }
  std::shared_ptr<const BlockIndex> index() const {
    return BlockIndex::borrow({height, 1}, {width, 1}, borrowed(starts), borrowed(columns));
  }
};

template <class Index, class T>
void expect_spmm(Matrix<Index, T>& w, Int vectors, bool transposed) {
  const Int summed = transposed ? w.height : w.width, element = sizeof(T);
  std::vector<T> x(summed * vectors), y((w.height + w.width - summed) * vectors, NAN);
  for (T& number : x) number = T(random_in(-2, 2));
  std::vector<T> expected(y.size());
  w.each([&](Int row, Int entry) {
    const Int to = transposed ? w.columns[entry] : row, from = row + w.columns[entry] - to;
    for (Int i = 0; i < vectors; ++i)
      expected[to * vectors + i] += w.values[entry] * x[from * vectors + i];
  });
  const Ints strides{vectors * element, element};
  const SpmmProblem problem{transposed,
                            {},
                            {element, element, element},
                            {summed, vectors},
                            strides,
                            strides,
                            0,
                            0,
                            {{{w.kType}, {w.kType}, {w.kType}}, w.kType}};
  char* const inputs[] = {reinterpret_cast<char*>(w.values.data()),
                          reinterpret_cast<char*>(x.data())};
  make_spmm(w.index(), problem)
      ->run({inputs, reinterpret_cast<char*>(y.data()), kOne, kZero, nullptr, 3});
  INFO(w.height, " x ", w.width, " times ", vectors, transposed ? ", transposed" : "");
  CHECK(y == expected);
}

template <class Index, class T>
void expect_every_kernel() {
  tilemul_set_num_threads(3);
  using W = Matrix<Index, T>;
  W small(30, 50, 40, 50), short_rows(20000, 9000, 5, 9000), long_row(3, 700, 4000, 700),
      banded(9000, 150000, 12, 30);
  for (bool transposed : {false, true}) {
    for (Int vectors = 1; vectors <= 140; vectors += 1 + vectors / 16)
      expect_spmm(small, vectors, transposed);
    for (W* w : {&short_rows, &long_row, &banded}) expect_spmm(*w, 1, transposed);
    expect_spmm(long_row, 9, transposed), expect_spmm(short_rows, 31, transposed);
  }
}

template <class Index>
void expect_damage_to_be_found() {
  Matrix<Index, float> w(70, 50, 3, 50);
  w.index()->check();
  const auto expect_refusal = [&](Index& number, Index wrong) {
    const Index right = std::exchange(number, wrong);
    CHECK_THROWS_AS(w.index()->check(), std::invalid_argument);
    number = right;
  };
  constexpr Index kHighBit = Index{1} << (8 * sizeof(Index) - 2);
  for (Index& column : w.columns) {
    for (Index wrong : {Index{-1}, Index{50}, kHighBit}) expect_refusal(column, wrong);
  }
  for (Int row = 1; row <= w.height; ++row)
    expect_refusal(w.starts[row], w.starts[row - 1] - 1), expect_refusal(w.starts[row], kHighBit);
}

}  // namespace

TEST(borrowed_times_dense) {
  expect_every_kernel<std::int32_t, double>();
  expect_every_kernel<Int, float>();
}

TEST(damaged_indices_are_refused) {
  expect_damage_to_be_found<std::int32_t>();
  expect_damage_to_be_found<Int>();
}
