#include <algorithm>

#include "reference.h"

namespace {

// Distinct places on a line: even, in runs with gaps, or in any order.
Sizes random_places(Int count, bool may_repeat) {
  Sizes places = steps(count);
  switch (random_in(0, may_repeat ? 4 : 3)) {
    case 0:
      return shuffled(places);
    case 1:
      for (Int run = random_in(2, 30), i = 0; i < count; ++i) places[i] += i / run;
      return places;
    case 4:
      for (Int& place : places) place = random_in(0, count / 2);
  }
  return places;
}

struct Scattered {
  std::vector<Sizes> tables;
  Array array;

  tilemul_offsets offsets() const {
    const bool is_shared = std::count(tables[0].begin(), tables[0].end(), 0) == array.extents[0];
    return {array.dtype, is_shared ? nullptr : tables[0].data(), tables[1].data(), tables[2].data(),
            array.conjugate};
  }
};

Scattered scatter(tilemul_dtype dtype, const Sizes& extents, bool is_input) {
  std::vector<Sizes> tables;
  Sizes room;
  for (Int extent : extents) {
    const Sizes& table = tables.emplace_back(random_places(extent, is_input));
    room.push_back(extent ? *std::max_element(table.begin(), table.end()) + 1 : 0);
  }
  Sizes strides = random_strides(room);
  if (is_input && one_in(6)) strides[0] = 0;
  for (int axis = 0; axis < 3; ++axis) {
    const Int origin = axis == 0 ? 0 : random_in(-5, 5);
    for (Int& offset : tables[axis]) offset = offset * strides[axis] + origin;
  }
  Scattered result{tables, Array(dtype, tables)};
  result.array.conjugate = is_input && one_in(2);
  return result;
}

void expect_offsets(tilemul_dtype dtype, const Sizes& sizes) {
  const Int count = sizes[0], m = sizes[1], n = sizes[2], k = sizes[3];
  const Scattered a = scatter(operand_dtype(dtype), {count, m, k}, true);
  const Scattered b = scatter(operand_dtype(dtype), {count, k, n}, true);
  const Scattered c = scatter(dtype, {count, m, n}, false);
  const tilemul_offsets in_a = a.offsets(), in_b = b.offsets(), in_c = c.offsets();
  tilemul_plan* plan;
  CHECK_OK(tilemul_plan_offsets(count, m, n, k, &in_a, &in_b, &in_c, &plan));
  expect_candidates(plan, a.array, b.array, c.array,
                    contract("pik,pkj,pij", a.array, b.array, c.array));
}

}  // namespace

TEST(small_products) {
  for (int round = 0; round < 1000; ++round) {
    expect_offsets(any_dtype(),
                   {random_in(0, 5), random_in(0, 12), random_in(0, 24), random_in(0, 12)});
  }
}

TEST(many_tiny_matrices) {
  for (int round = 0; round < 30; ++round) {
    expect_offsets(any_dtype(),
                   {random_in(300, 900), random_in(1, 6), random_in(1, 6), random_in(1, 6)});
  }
}

TEST(products_of_many_tiles) {
  for (int round = 0; round < 16; ++round) {
    const Sizes s = shuffled(Sizes{random_in(1, 9), random_in(130, 200), random_in(400, 600)});
    expect_offsets(any_dtype(), {random_in(1, 2), s[0], s[1], s[2]});
  }
  expect_offsets(TILEMUL_FLOAT32, {1, 270, 260, 40});
}

TEST(halves_are_rounded_once_over_tiles_of_the_sum) {
  for (int round = 0; round < 6; ++round) expect_offsets(TILEMUL_BFLOAT16, {1, 5, 4, 30011});
}
