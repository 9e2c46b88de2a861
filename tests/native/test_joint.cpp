// Linear layers with a common input as one operation, against the same layers one by one.
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "base/convert.h"
#include "graph/program.h"
#include "harness.h"
#include "ops/gemm/joint.h"
#include "ops/gemm/joint_shares.h"
#include "ops/gemm/quantized.h"
#include "ops/gemm/special_cases.h"
#include "plan/planner.h"
#include "threads/scratch.h"

namespace {

using namespace tilemul;
using Bytes = std::vector<char>;

// The numbers repeat after a while, which saves time for large weights.
template <class Make>
Bytes stored(Int count, DType type, Make make) {
  std::vector<double> numbers(std::min<Int>(count, 4999));
  for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = double(make(Int(i)));
  Bytes bytes(count * size_of(type));
  convert(DType::float64, (const char*)numbers.data(), type, bytes.data(), numbers.size());
  const std::size_t period = numbers.size() * size_of(type);
  for (std::size_t i = period; i < bytes.size(); i += period)
    std::memcpy(&bytes[i], bytes.data(), std::min(period, bytes.size() - i));
  return bytes;
}

double fraction(Int) { return double(random_in(-1000, 1000)) / 777; }
double small_integer(Int) { return double(random_in(-3, 3)); }

struct Input {
  Int rows, features;
  DType type;
  int threads;
};

struct Layer {
  SharedOperation operation;
  std::vector<Bytes> operands;  // after the input
  Int result_bytes;
};

Layer dense_layer(const Input& x, Int outputs, Bytes weights, Bytes bias = {},
                  Activation activation = Activation::none) {
  const Int size = size_of(x.type);
  Contraction contraction;
  contraction.types = {{{x.type}, {x.type}, {x.type}}, x.type};
  contraction.types.post_ops =
      PostOps(bias.empty() ? std::nullopt : std::optional(x.type), activation);
  const auto label = [](LabelledArray& array, Ints labels, Ints shape, Ints strides) {
    array.labels = labels, array.shape = shape, array.strides = strides;
  };
  label(contraction.arrays[A], {0, 2}, {x.rows, x.features}, {x.features * size, size});
  label(contraction.arrays[B], {1, 2}, {outputs, x.features}, {x.features * size, size});
  label(contraction.arrays[C], {0, 1}, {x.rows, outputs}, {outputs * size, size});
  if (!bias.empty()) label(contraction.bias, {1}, {outputs}, {size});
  const Problem problem = contraction.problem();
  Layer layer{make_gemm(problem, best_plan(problem, isa()), x.threads),
              {std::move(weights)},
              x.rows * outputs * size};
  if (!bias.empty()) layer.operands.push_back(std::move(bias));
  return layer;
}

Layer int8_layer(const Input& x, Int outputs, int bits = 8, bool has_bias = false,
                 Activation activation = Activation::none) {
  const Int size = size_of(x.type);
  const PostOps post_ops(has_bias ? std::optional(x.type) : std::nullopt, activation);
  const QuantizedProblem problem{"int8",     x.type, x.rows, x.features * size, outputs,
                                 x.features, false,  bits,   post_ops};
  Layer layer{make_quantized_gemm(problem, x.threads), {}, x.rows * outputs * size};
  const Int panel_bytes = kPanelRows * round_up(x.features, 32);
  const Int bytes = ceil_div(outputs, kPanelRows) * panel_bytes;
  Bytes values = stored(bytes, DType::uint8, [](Int) { return random_in(1, 255); });
  // The weights ignore each row's first input, so an outlier there only spoils its neighbours.
  for (Int i = 0; i < round_up(outputs, kPanelRows); ++i)
    values[i / kPanelRows * panel_bytes + i % kPanelRows * 4] = char(128);
  layer.operands = {values, stored(bytes / 32, DType::bfloat16,
                                   [](Int) { return double(random_in(1, 255)) / 8192; })};
  if (has_bias) layer.operands.push_back(stored(outputs, x.type, fraction));
  return layer;
}

Layer any_layer(const Input& x, Int outputs, bool is_int8) {
  const Activation activation = one_in(3) ? Activation::silu : Activation::none;
  if (is_int8) return int8_layer(x, outputs, one_of({8, 8, 8, 15, 32}), one_in(2), activation);
  return dense_layer(x, outputs, stored(outputs * x.features, x.type, fraction),
                     stored(one_in(2) ? outputs : 0, x.type, fraction), activation);
}

// Returns the results. Only the first layer takes alpha.
std::vector<Bytes> expect_as_separate(Bytes x, std::vector<Layer> layers, int threads,
                                      Scalar alpha = kOne) {
  std::vector<SharedOperation> parts;
  std::vector<char*> inputs{x.data()}, outputs;
  std::vector<Bytes> separate, joined;
  for (Layer& layer : layers) {
    std::vector<char*> own{x.data()};
    for (Bytes& operand : layer.operands) own.push_back(operand.data());
    const Scratch workspace(layer.operation->workspace_bytes);
    layer.operation->run({own.data(), separate.emplace_back(layer.result_bytes, 1).data(),
                          parts.empty() ? alpha : kOne, kZero, workspace.data()});
    parts.push_back(layer.operation), inputs.insert(inputs.end(), own.begin() + 1, own.end());
    outputs.push_back(joined.emplace_back(layer.result_bytes, 2).data());
  }
  const SharedOperation joint = make_joint(parts, threads);
  CHECK(joint->input_count == int(inputs.size()));
  CHECK(joint->extra_output_count + 1 == int(outputs.size()));
  const Scratch workspace(joint->workspace_bytes);
  // Within a team, even a short loop is shared.
  run_with_team(threads, [&] {
    joint->run({inputs.data(), outputs[0], alpha, kZero, workspace.data(), one_in(5) ? 2 : threads,
                outputs.data() + 1});
  });
  for (std::size_t i = 0; i < layers.size(); ++i) CHECK((joined[i] == separate[i]));
  return joined;
}

std::vector<const Gemm*> gemms_of(const std::vector<Layer>& layers) {
  std::vector<const Gemm*> gemms;
  for (const Layer& layer : layers)
    gemms.push_back(&dynamic_cast<const Product&>(*layer.operation).usual_gemm());
  return gemms;
}

}  // namespace

TEST(joint_layers_have_the_bits_of_separate_ones) {
#ifdef TILEMUL_IS_EMULATED
  constexpr int kCases = 25;
#else
  constexpr int kCases = 120;
#endif
  for (int i = 0; i < kCases; ++i) {
    const Int rows = one_of<Int>({1, 1, 4, 5, 16, 70, 300});
    const Input x{rows, rows > 16 ? random_in(1, 100) : one_of<Int>({40, 576, 2200}),
                  one_of({DType::float32, DType::float32, DType::bfloat16, DType::float16}),
                  one_of({1, 2, 3, 8})};
    INFO("case ", i, ": ", rows, " x ", x.features, " on ", x.threads);
    const Int kind = random_in(0, 2), width = random_in(1, 200);
    std::vector<Layer> layers;
    for (Int count = random_in(2, 4); count > 0; --count) {
      layers.push_back(
          any_layer(x, one_of<Int>({width, width, 8, 192}), kind == 2 ? one_in(2) : kind == 1));
    }
    const bool has_outlier = one_in(3);  // for which int8 layers compute a row again
    const auto input = [&](Int at) { return at == 0 && has_outlier ? 3e4 : fraction(at); };
    expect_as_separate(stored(rows * x.features, x.type, input), layers, x.threads,
                       one_in(6) ? Scalar{-2, 0, -2} : kOne);
  }
}

TEST(joint_layers_with_split_sums_match_their_definition) {
  const Input x{3, 40000, DType::float32, 4};
  const Bytes input = stored(x.rows * x.features, x.type, small_integer);
  std::vector<Layer> layers;
  for (Int outputs : {5, 8})
    layers.push_back(dense_layer(x, outputs, stored(outputs * x.features, x.type, small_integer)));
  CHECK(gemms_of(layers)[1]->plan().split_k > 1);
  const std::vector<Bytes> results = expect_as_separate(input, layers, x.threads);
  const auto at = [](const Bytes& bytes, Int i) { return ((const float*)bytes.data())[i]; };
  for (std::size_t layer = 0; layer < layers.size(); ++layer) {
    const Int outputs = layers[layer].result_bytes / 4 / x.rows;
    for (Int i = 0; i < x.rows * outputs; ++i) {
      double sum = 0;
      for (Int k = 0; k < x.features; ++k) {
        sum += at(input, i / outputs * x.features + k) *
               at(layers[layer].operands[0], i % outputs * x.features + k);
      }
      CHECK(at(results[layer], i) == sum);
    }
  }
}

TEST(joint_layers_keep_subnormal_bfloat16) {
  for (Int rows : {2, 100}) {
    const Input x{rows, 64, DType::bfloat16, 2};
    std::vector<Layer> layers;
    for (double weight : {1.0, 0x1p-130, 1.0})
      layers.push_back(dense_layer(x, 48, stored(48 * 64, x.type, [=](Int) { return weight; })));
    const auto results =
        expect_as_separate(stored(rows * 64, x.type, [](Int) { return 4; }), layers, 2);
    CHECK((results[1] == stored(rows * 48, x.type, [](Int) { return 0x1p-122; })));
  }
}

TEST(other_operations_run_in_turn) {
  const Input x{6, 32, DType::float32, 2};
  Layer twice = dense_layer(x, 32, stored(32 * 32, x.type, fraction));
  twice.operation = std::make_shared<Program>(
      2, std::vector<Int>{twice.result_bytes},
      std::vector<Step>{{twice.operation, {0, 1}, 3}, {twice.operation, {3, 1}, 2}});
  const Bytes input = stored(6 * 32, x.type, fraction);
  expect_as_separate(input, {int8_layer(x, 40), twice, int8_layer(x, 9)}, 2);
  expect_as_separate(input, {twice, twice}, 2);
  CHECK_THROWS_AS(make_joint({}, 1), std::invalid_argument);
  const SharedOperation pair = make_joint({twice.operation, twice.operation}, 1);
  CHECK_THROWS_AS(make_joint({pair, twice.operation}, 1), std::invalid_argument);
}

TEST(joint_layers_have_even_shares_and_quantize_once) {
  for (Int rows : {1, 4, 16, 1024}) {
    for (int threads : {2, 3}) {
      const Input x{rows, 576, DType::float32, threads};
      const std::vector<Layer> layers{int8_layer(x, 576), int8_layer(x, 192), int8_layer(x, 192)};
      // Without integer instructions, many rows are read in place, and the weights dequantized.
      if (!gemms_of(layers)[0]->plan().quantizes_a()) continue;
      const JointShares shares(gemms_of(layers), threads);
      for (const JointShares::Member& member : shares.members()) CHECK(member.packing == 0);
      const Int tasks = shares.work().items;
      const int used = threads_worth(shares.work().cycles, threads);
      for (int thread = 0; thread < used; ++thread) {
        double cycles = 0;
        shares.visit_tasks(part_start(tasks, used, thread), part_start(tasks, used, thread + 1),
                           [&](const JointShares::Piece& piece) {
                             const Gemm& gemm = *shares.members()[piece.member].gemm;
                             cycles += gemm.cycles * double(piece.end - piece.first) /
                                       double(gemm.items());
                           });
        INFO(rows, " rows, thread ", thread, " of ", used);
        CHECK(cycles * used <= 1.1 * shares.work().cycles);
      }
    }
  }
}
