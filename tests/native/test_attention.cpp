// Attention through the C interface, and both its passes as a program, against their definitions.
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>
#include <stdexcept>

#include "array.h"
#include "base/convert.h"
#include "capi/arguments.h"
#include "graph/program.h"
#include "ops/attention/attention.h"
#include "threads/scratch.h"

namespace {

using Reals = std::vector<double>;

Array random_operand(tilemul_dtype dtype, const Sizes& extents) {
  const Array array = one_in(2) ? Array(dtype, extents) : Array(dtype, extents, row_major(extents));
  array.write_values();
  return array;
}

tilemul::StridedShape shape_of(const Array& array) {
  const auto tensor = tilemul::read_tensor(*array.tensor(), "array", false);
  return {tensor.shape, tensor.strides};
}

// In row-major order.
Reals read(const Array& array) {
  Reals numbers(array.values.size());
  for (Int i = 0; i < Int(numbers.size()); ++i) {
    Int offset = 0;
    for (Int axis = 3, rest = i; axis >= 0; rest /= array.extents[axis--])
      offset += rest % array.extents[axis] * array.strides[axis];
    tilemul::convert(tilemul::read_dtype(array.dtype, "array"),
                     array.data() + offset * bytes_of(array.dtype), tilemul::DType::float64,
                     reinterpret_cast<char*>(&numbers[i]), 1);
  }
  return numbers;
}

void expect_near(const Array& array, const Reals& expected) {
  const double error = array.dtype == TILEMUL_FLOAT64   ? 1e-13
                       : array.dtype == TILEMUL_FLOAT32 ? 3e-5
                                                        : 1e-2;
  const Reals found = read(array);
  for (std::size_t i = 0; i < found.size(); ++i)
    CHECK(std::abs(found[i] - expected[i]) <= error * (4 + std::abs(expected[i])));
}

struct Case {
  Int batch = random_in(1, 2), kv_heads = random_in(1, 2), heads = kv_heads * random_in(1, 3);
  Int queries = one_in(3) ? random_in(1, 3) : random_in(0, 70);
  Int keys = queries < 4 && one_in(2) ? random_in(500, 600) : random_in(0, 90);
  Int features = one_of<Int>({1, 8, 19, 32}), outputs = one_of<Int>({3, 16, 70});
  tilemul_dtype dtype = one_of<tilemul_dtype>(
      {TILEMUL_FLOAT32, TILEMUL_FLOAT32, TILEMUL_FLOAT64, TILEMUL_FLOAT16, TILEMUL_BFLOAT16});
  bool causal = one_in(2);
  Int window = one_in(2) ? random_in(1, 40) : 0, block = one_of<Int>({0, 0, 3, 16});
  double scale = 0.3 / std::sqrt(double(features));
  std::vector<std::uint8_t> key_mask = {};
  Sizes rows = {}, columns = {};
  Reals bias = {};  // if not empty, for each head, query and key; minus infinity hides the key

  Case() {
    for (Int i = one_in(3) ? batch * keys : 0; i > 0; --i) key_mask.push_back(!one_in(4));
    for (Int row = 0; block && row * block < queries; ++row) {
      for (Int column = 0; column * block < keys; ++column) {
        if (stores(row, column)) rows.push_back(row), columns.push_back(column);
      }
    }
  }

  static bool stores(Int row, Int column) { return (5 * row + column * column) % 7 < 4; }
  bool sees(Int entry, Int query, Int key) const {
    const Int distance = query + keys - queries - key;
    return (!causal || distance >= 0) && (!window || std::abs(distance) < window) &&
           (key_mask.empty() || key_mask[entry * keys + key]) &&
           (!block || stores(query / block, key / block));
  }
};

struct Expected {
  Reals result, deltas, d_q, d_k, d_v;
};

Expected by_definition(const Case& x, const Reals& q, const Reals& k, const Reals& v,
                       const Reals& upstream) {
  Expected e{Reals(upstream.size()), {}, Reals(q.size()), Reals(k.size()), Reals(v.size())};
  const auto dot = [](const double* a, const double* b, Int count) {
    return std::inner_product(a, a + count, b, 0.0);
  };
  const auto add = [](double* sums, double factor, const double* terms, Int count) {
    for (Int i = 0; i < count; ++i) sums[i] += factor * terms[i];
  };
  const Int d = x.features, dv = x.outputs;
  for (Int i = 0; i < x.batch * x.heads * x.queries; ++i) {
    const Int head = i / x.queries, first = head / (x.heads / x.kv_heads) * x.keys;
    std::vector<std::pair<Int, double>> weights;
    double total = 0;
    for (Int j = first; j < first + x.keys; ++j) {
      if (!x.sees(head / x.heads, i % x.queries, j - first)) continue;
      const double bias = x.bias.empty() ? 0 : x.bias[i * x.keys + j - first];
      if (bias == -INFINITY) continue;
      const double score = x.scale * dot(&q[i * d], &k[j * d], d) + bias;
      total += weights.emplace_back(j, std::exp(score)).second;
    }
    for (auto& [j, weight] : weights) add(&e.result[i * dv], weight /= total, &v[j * dv], dv);
    const double delta = e.deltas.emplace_back(dot(&e.result[i * dv], &upstream[i * dv], dv));
    for (const auto& [j, weight] : weights) {
      const double d_score = x.scale * weight * (dot(&upstream[i * dv], &v[j * dv], dv) - delta);
      add(&e.d_q[i * d], d_score, &k[j * d], d), add(&e.d_k[j * d], d_score, &q[i * d], d);
      add(&e.d_v[j * dv], weight, &upstream[i * dv], dv);
    }
  }
  return e;
}

void expect_attention(const Case& x) {
  INFO(x.batch, " x ", x.heads, " heads on ", x.kv_heads, ", ", x.queries, " x ", x.keys,
       ", features ", x.features, " and ", x.outputs, ", dtype ", int(x.dtype), ", window ",
       x.window, ", block ", x.block, ", masked ", !x.key_mask.empty());
  const Array q = random_operand(x.dtype, {x.batch, x.heads, x.queries, x.features});
  const Array k = random_operand(x.dtype, {x.batch, x.kv_heads, x.keys, x.features});
  const Array v = random_operand(x.dtype, {x.batch, x.kv_heads, x.keys, x.outputs});
  const Array upstream = random_operand(x.dtype, {x.batch, x.heads, x.queries, x.outputs});
  const Array out(x.dtype, upstream.extents);
  const Expected expected = by_definition(x, read(q), read(k), read(v), read(upstream));

  const tilemul_layout layout{x.queries,          x.keys,        x.block,         x.block,
                              Int(x.rows.size()), x.rows.data(), x.columns.data()};
  const tilemul_attention_options options{
      x.causal, x.window,    x.key_mask.empty() ? nullptr : x.key_mask.data(),
      &layout,  x.block > 0, &x.scale};
  out.poison();
  CHECK_OK(tilemul_attention(&options, q.tensor(), q.data(), k.tensor(), k.data(), v.tensor(),
                             v.data(), out.tensor(), out.data()));
  expect_near(out, expected.result);

  tilemul::AttentionProblem problem;
  problem.type = tilemul::read_dtype(x.dtype, "q");
  problem.q = shape_of(q), problem.k = shape_of(k), problem.v = shape_of(v);
  problem.causal = x.causal, problem.scale = x.scale;
  if (x.window) problem.window = x.window;
  if (options.key_mask) problem.key_mask = {{x.batch, x.keys}, {x.keys, 1}};
  if (x.block) problem.layouts = {tilemul::read_layout(layout)};

  const tilemul_dtype sums = x.dtype == TILEMUL_FLOAT64 ? x.dtype : TILEMUL_FLOAT32;
  const auto gapless = [&](const Sizes& extents) {
    const Array array(sums, extents, row_major(extents));
    return array.poison(), array;
  };
  const Array statistics = gapless({x.batch, x.heads, x.queries, tilemul::kStatistics});
  const Array deltas = gapless({x.batch, x.heads, x.queries, 1});
  const Array d_q = gapless(q.extents), d_k = gapless(k.extents), d_v = gapless(v.extents);
  if (x.queries) {
    tilemul::convert(tilemul::DType::float64, (const char*)expected.deltas.data(),
                     accumulator_of(problem.type), deltas.data(), expected.deltas.size());
  }

  // The statistics pass from the forward step to the backward one as a temporary.
  enum : Int { kUpstream, kDeltas, kQ, kK, kV, kMask, kOut, kDq, kDk, kDv, kTemporary };
  tilemul::Step forward{
      attention_forward(problem, shape_of(out).strides, true), {kQ, kK, kV}, kOut};
  tilemul::Step backward{
      attention_backward(problem, shape_of(upstream), shape_of(statistics), shape_of(deltas)),
      {kUpstream, kTemporary, kDeltas, kQ, kK, kV},
      kDq};
  forward.extra_writes = {kTemporary}, backward.extra_writes = {kDk, kDv};
  if (options.key_mask) forward.reads.push_back(kMask), backward.reads.push_back(kMask);
  const tilemul::Program program(kOut, {Int(statistics.values.size()) * bytes_of(sums)},
                                 {forward, backward}, 3);
  const tilemul::Scratch workspace(program.workspace_bytes);
  char* const inputs[] = {upstream.data(), deltas.data(), q.data(),
                          k.data(),        v.data(),      (char*)options.key_mask};
  char* const gradients[] = {d_q.data(), d_k.data(), d_v.data()};
  out.poison();
  program.run({inputs, out.data(), tilemul::kOne, tilemul::kZero, workspace.data(),
               one_of({1, 2, 7}), gradients});
  expect_near(out, expected.result);
  expect_near(d_q, expected.d_q), expect_near(d_k, expected.d_k), expect_near(d_v, expected.d_v);
}

// Bands, with or without gaps, and some rows that show nothing.
void expect_masked_attention(Case x) {
  using tilemul::DType;
  x.key_mask.clear(), x.block = 0, x.window = one_in(4) ? x.window : 0;
  if (x.queries > 3 && one_in(6)) x.keys = random_in(257, 300), x.batch = 1, x.outputs = 3;
  const DType type = tilemul::read_dtype(x.dtype, "q");
  const tilemul_dtype stored =
      one_of<tilemul_dtype>({TILEMUL_UINT8, TILEMUL_UINT8, x.dtype, TILEMUL_FLOAT32});
  const bool is_boolean = stored == TILEMUL_UINT8;
  const Sizes whole{x.batch, x.heads, x.queries, x.keys};
  Sizes extents = whole;
  for (int axis = 0; axis < 4; ++axis) extents[axis] = one_in(axis < 3 ? 3 : 12) ? 1 : whole[axis];
  const Array mask =
      one_in(3) ? Array(stored, extents) : Array(stored, extents, row_major(extents));
  const Int start = random_in(-x.queries, x.keys / 2), width = random_in(1, x.keys + x.queries + 1);
  const Int gaps = one_of<Int>({0, 0, 2, 200});
  INFO(x.batch, " x ", x.heads, " heads on ", x.kv_heads, ", ", x.queries, " x ", x.keys,
       ", dtype ", int(x.dtype), ", mask of ", int(stored), " from ", start, " for ", width,
       ", gaps ", gaps);
  const Int count = x.batch * x.heads * x.queries * x.keys;
  for (Int i = 0; i < count; ++i) {
    Int at[4], offset = 0;
    for (Int axis = 3, rest = i; axis >= 0; rest /= whole[axis--])
      at[axis] = rest % whole[axis] % extents[axis], offset += at[axis] * mask.strides[axis];
    const Int hash = (((at[0] * 7 + at[1]) * 101 + at[2]) * 1009 + at[3]) * 2654435761 >> 9;
    const Int along = at[3] - at[2] - start - 5 * at[1] - 40 * at[0];
    const bool shows = along >= 0 && along < width && at[2] % 23 != 9 && (!gaps || hash % gaps);
    const double bias = x.bias.emplace_back(!shows ? -INFINITY : is_boolean ? 0 : hash / 7 % 9 - 4);
    const double element = is_boolean ? shows * (1 + hash % 255) : bias;
    tilemul::convert(DType::float64, reinterpret_cast<const char*>(&element),
                     tilemul::read_dtype(stored, "mask"), mask.data() + offset * bytes_of(stored),
                     1);
  }
  const Array q = random_operand(x.dtype, {x.batch, x.heads, x.queries, x.features});
  const Array k = random_operand(x.dtype, {x.batch, x.kv_heads, x.keys, x.features});
  const Array v = random_operand(x.dtype, {x.batch, x.kv_heads, x.keys, x.outputs});
  const Array out(x.dtype, {x.batch, x.heads, x.queries, x.outputs});

  tilemul::AttentionProblem problem;
  problem.type = type, problem.q = shape_of(q), problem.k = shape_of(k), problem.v = shape_of(v);
  problem.causal = x.causal, problem.scale = x.scale;
  if (x.window) problem.window = x.window;
  problem.set_mask({shape_of(mask), is_boolean
                                        ? std::nullopt
                                        : std::optional(tilemul::read_dtype(stored, "mask"))});
  problem.check();
  const auto attention = attention_forward(problem, shape_of(out).strides, false);
  char* const inputs[] = {q.data(), k.data(), v.data(), mask.data()};
  const auto run = [&](int threads) {
    out.poison();
    attention->run({inputs, out.data(), tilemul::kOne, tilemul::kZero, nullptr, threads});
    return read(out);
  };
  const Reals alone = run(1);
  CHECK(run(int(random_in(2, 7))) == alone);
  expect_near(out, by_definition(x, read(q), read(k), read(v), Reals(alone.size())).result);
}

// Of four queries on two keys, with the scores 1 and -1.
std::vector<float> attend_to_two(const void* mask, std::optional<tilemul::DType> bias_type,
                                 float second_value) {
  tilemul::AttentionProblem problem;
  problem.type = tilemul::DType::float32, problem.scale = 1;
  problem.q = {{1, 1, 4, 1}, {0, 0, 4, 4}}, problem.k = problem.v = {{1, 1, 2, 1}, {0, 0, 4, 4}};
  const Int step = bias_type ? 4 : 1;
  problem.set_mask({{{1, 1, 4, 2}, {0, 0, 2 * step, step}}, bias_type});
  const float q[] = {1, 1, 1, 1}, k[] = {1, -1}, v[] = {2, second_value};
  char* const inputs[] = {(char*)q, (char*)k, (char*)v, (char*)mask};
  std::vector<float> out(4, 7);
  attention_forward(problem, problem.q.strides, false)->run({inputs, (char*)out.data()});
  return out;
}

}  // namespace

TEST(attention_with_any_mask) {
#ifdef TILEMUL_IS_EMULATED
  constexpr int kCases = 50;
#else
  constexpr int kCases = 150;
#endif
  for (int i = 0; i < kCases; ++i) {
    INFO("case ", i);
    expect_masked_attention(Case());
  }
}

TEST(extreme_biases) {
  const float bias[] = {-FLT_MAX, -FLT_MAX, -INFINITY, -INFINITY, -FLT_MAX, 0, NAN, -INFINITY};
  const std::vector<float> out = attend_to_two(bias, tilemul::DType::float32, 4);
  CHECK(out[0] == 3);  // the bias has absorbed the scores
  CHECK(out[1] == 0);
  CHECK(out[2] == 4);
  CHECK(std::isnan(out[3]));
}

TEST(a_nan_behind_a_boolean_mask_does_not_show) {
  const char shows[] = {1, 0, 0, 0, 1, 1, 1, 0};
  const std::vector<float> out = attend_to_two(shows, std::nullopt, NAN);
  CHECK(out[0] == 2);
  CHECK(out[1] == 0);
  CHECK(std::isnan(out[2]));
  CHECK(out[3] == 2);
}

TEST(bad_masks_are_refused) {
  const auto check = [](const tilemul::AttentionMask& mask) {
    tilemul::AttentionProblem problem;
    problem.type = tilemul::DType::float32;
    problem.q = problem.k = problem.v = {{1, 2, 3, 1}, {24, 12, 4, 4}};
    problem.set_mask(mask), problem.check();
  };
  CHECK_THROWS_AS(check({{{3, 3}, {3, 1}}, {}}), std::invalid_argument);
  CHECK_THROWS_AS(check({{{1, 1, 1, 2}, {0, 0, 0, 1}}, {}}), std::invalid_argument);
  CHECK_THROWS_AS(check({{{1, 3, 3, 3}, {0, 0, 0, 1}}, {}}), std::invalid_argument);
  CHECK_THROWS_AS(check({{{1, 2, 3, 3}, {0, 0, 6, 2}}, tilemul::DType::float16}),
                  std::invalid_argument);
}

TEST(attention_and_its_gradients) {
#ifdef TILEMUL_IS_EMULATED
  constexpr int kCases = 60;
#else
  constexpr int kCases = 150;
#endif
  for (int i = 0; i < kCases; ++i) {
    INFO("case ", i);
    expect_attention(Case());
  }
}

TEST(a_hidden_nan_does_not_show) {
  const Int extents[] = {1, 1, 3, 1};
  const tilemul_tensor tensor{TILEMUL_FLOAT32, 4, extents, nullptr, 0};
  const float zeros[3] = {}, v[3] = {2, 4, NAN};
  float out[3];
  tilemul_attention_options options{};
  options.causal = 1;
  CHECK_OK(tilemul_attention(&options, &tensor, zeros, &tensor, zeros, &tensor, v, &tensor, out));
  CHECK(out[0] == 2);
  CHECK(out[1] == 3);
  CHECK(std::isnan(out[2]));
}

TEST(attention_takes_alpha_and_refuses_beta) {
  const tilemul::StridedShape shape{{1, 1, 2, 1}, {8, 8, 4, 4}};
  tilemul::AttentionProblem problem;
  problem.type = tilemul::DType::float32, problem.q = problem.k = problem.v = shape;
  const auto attention = attention_forward(problem, shape.strides, false);
  float zeros[2] = {}, v[2] = {2, 4}, out[2] = {7, 7};
  char* const inputs[] = {(char*)zeros, (char*)zeros, (char*)v};
  CHECK_THROWS_AS(attention->run({inputs, (char*)out, tilemul::kOne, tilemul::kOne}),
                  std::invalid_argument);
  CHECK(out[0] == 7);
  attention->run({inputs, (char*)out, {-2, 0, -2}});
  CHECK(out[1] == -6);
}

TEST(bad_attention_is_refused) {
  const Int extents[] = {1, 1, 3, 1}, shorter[] = {1, 1, 2, 1};
  const tilemul_tensor good{TILEMUL_FLOAT32, 4, extents, nullptr, 0};
  const float inputs[3] = {};
  float out[3] = {7};
  const auto refuses = [&](const char* message, const tilemul_tensor* v, const void* v_data,
                           tilemul_tensor result, tilemul_attention_options options = {}) {
    INFO(std::string(message));
    CHECK(tilemul_attention(&options, &good, inputs, &good, inputs, v, v_data, &result, out) ==
          TILEMUL_INVALID_ARGUMENT);
    CHECK(std::strstr(tilemul_last_error(), message));
    CHECK(out[0] == 7);
  };
  const tilemul_tensor cut{TILEMUL_FLOAT32, 4, shorter, nullptr, 0};
  refuses("v is NULL", nullptr, inputs, good), refuses("v is NULL", &good, nullptr, good);
  refuses("only their features", &cut, inputs, good);
  refuses("out has the extents", &good, inputs, cut), refuses("out overlaps v", &good, out, good);
  refuses("another dtype", &good, inputs, {TILEMUL_FLOAT16, 4, extents, nullptr, 0});
  refuses("window", &good, inputs, good, {0, -1, nullptr, nullptr, 0, nullptr});
  refuses("layouts is NULL", &good, inputs, good, {0, 0, nullptr, nullptr, 1, nullptr});
}
