#include "reference.h"

namespace {

struct Pattern {
  Int size[2], block[2];
  Sizes rows = {}, columns = {};

  Int count() const { return Int(rows.size()); }
  Sizes value_extents() const { return {count(), block[0], block[1]}; }
  tilemul_layout layout() const {
    return {size[0], size[1], block[0], block[1], count(), rows.data(), columns.data()};
  }

  // Calls visit(index among the values, index in the dense matrix).
  template <class Visit>
  void each_element(Visit visit) const {
    for (Int value = 0; value < count() * block[0] * block[1]; ++value) {
      const Int i = value / (block[0] * block[1]);
      const Int row = rows[i] * block[0] + value / block[1] % block[0];
      const Int column = columns[i] * block[1] + value % block[1];
      if (row < size[0] && column < size[1]) visit(value, row * size[1] + column);
    }
  }
};

Pattern random_pattern(Int most_rows, Int most_columns) {
  Pattern pattern{{random_in(0, most_rows), random_in(0, most_columns)}, {}};
  for (Int& side : pattern.block) side = one_in(25) ? 150 : one_of<Int>({1, 3, 4, 8, 16, 32});
  const Int sparsity = one_of<Int>({1, 2, 2, 6});
  for (Int row = 0; row * pattern.block[0] < pattern.size[0]; ++row) {
    for (Int column = 0; column * pattern.block[1] < pattern.size[1]; ++column) {
      if (one_in(sparsity)) pattern.rows.push_back(row), pattern.columns.push_back(column);
    }
  }
  return pattern;
}

Array random_input(tilemul_dtype result, const Sizes& extents) {
  Array array(operand_dtype(result), extents);
  array.conjugate = one_in(2);
  return array;
}

void expect_sparse(const Pattern& pattern, tilemul_op op, Sizes extents) {
  const tilemul_dtype dtype = any_dtype();
  const bool is_transposed = op != TILEMUL_NO_TRANSPOSE;
  const Int axis = random_in(0, Int(extents.size()));
  std::string labels = std::string("pq").substr(0, extents.size());
  extents.insert(extents.begin() + axis, pattern.size[!is_transposed]);
  const Array w = random_input(dtype, pattern.value_extents()), x = random_input(dtype, extents);
  extents[axis] = pattern.size[is_transposed];
  const Array out(dtype, extents);

  const Numbers values = w.as_read();
  Numbers dense(pattern.size[0] * pattern.size[1]);
  pattern.each_element([&](Int value, Int place) {
    dense[place] = op == TILEMUL_CONJUGATE_TRANSPOSE ? values[value].conjugate() : values[value];
  });
  const Labelled matrix{is_transposed ? "ji" : "ij", {pattern.size[0], pattern.size[1]}, dense};
  const Labelled vectors{std::string(labels).insert(axis, "j"), x.extents, x.as_read()};
  const tilemul_layout layout = pattern.layout();
  tilemul_plan* plan;
  CHECK_OK(
      tilemul_plan_sparse(&layout, op, w.tensor(), x.tensor(), int(axis), out.tensor(), &plan));
  expect_candidates(plan, w, x, out, contract(matrix, vectors, labels.insert(axis, "i"), extents));
}

void expect_sampled(const Pattern& pattern, Int depth) {
  const tilemul_dtype dtype = any_dtype();
  const Array a = random_input(dtype, {pattern.size[0], depth});
  const Array b = random_input(dtype, {depth, pattern.size[1]});
  const Array c(dtype, pattern.value_extents());
  const Numbers dense = contract({"ik", a.extents, a.as_read()}, {"kj", b.extents, b.as_read()},
                                 "ij", {pattern.size[0], pattern.size[1]});
  const Number alpha = random_scalar(dtype), beta = one_in(2) ? random_scalar(dtype) : Number{};
  Numbers expected = c.values;  // beyond the matrix's edge they stay
  pattern.each_element([&](Int value, Int place) {
    expected[value] = alpha * dense[place] + beta * c.values[value];
  });

  const tilemul_layout layout = pattern.layout();
  tilemul_plan* plan;
  CHECK_OK(tilemul_plan_sampled(&layout, a.tensor(), b.tensor(), c.tensor(), &plan));
  CHECK_OK(tilemul_execute(plan, alpha, a.data(), b.data(), beta, c.data()));
  tilemul_plan_destroy(plan);
  c.expect(expected);
}

}  // namespace

TEST(sparse_times_dense) {
  for (int round = 0; round < 400; ++round) {
    const auto op = tilemul_op(random_in(TILEMUL_NO_TRANSPOSE, TILEMUL_CONJUGATE_TRANSPOSE));
    const Sizes extents =
        one_of<Sizes>({{}, {random_in(0, 70)}, {random_in(1, 4), random_in(1, 9)}});
    expect_sparse(round % 20 ? random_pattern(50, 50) : random_pattern(200, 200), op, extents);
  }
}

TEST(long_block_rows) {
  for (int round = 0; round < 10; ++round) {
    expect_sparse(random_pattern(12, 8000), TILEMUL_NO_TRANSPOSE, {17});
  }
}

TEST(sampled_products) {
  for (int round = 0; round < 300; ++round) {
    context = "round " + std::to_string(round);
    const Int depth = random_in(0, round % 10 == 1 ? 700 : 20);
    expect_sampled(round % 20 ? random_pattern(50, 50) : random_pattern(200, 200), depth);
  }
}
