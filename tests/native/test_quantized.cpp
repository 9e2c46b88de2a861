// The GEMM with quantized weights. Each quantization block of inputs is whole numbers up to 126
// times a power of two, so that even bytes hold them exactly.
#include <cmath>
#include <stdexcept>

#include "array.h"
#include "base/convert.h"
#include "graph/program.h"
#include "ops/gemm/quantized.h"

namespace {

using tilemul::Activation, tilemul::DType, tilemul::PostOps, tilemul::QuantizedProblem;

// Gapless, and ending at a guard page.
struct Stored {
  Stored(const std::vector<double>& numbers, DType stored_as)
      : type(stored_as),
        count(Int(numbers.size())),
        memory(TILEMUL_UINT8, {count * size_of(type)}, {1}) {
    convert(DType::float64, reinterpret_cast<const char*>(numbers.data()), type, memory.data(),
            count);
  }
  std::vector<double> read() const {
    std::vector<double> numbers(count);
    convert(type, memory.data(), DType::float64, reinterpret_cast<char*>(numbers.data()), count);
    return numbers;
  }

  DType type;
  Int count;
  Array memory;
};

template <class Make>
std::vector<double> numbers(Int count, Make make) {
  std::vector<double> list(count);
  for (Int i = 0; i < count; ++i) list[i] = double(make(i));
  return list;
}

// Written from the description of the layout in weight_format.h.
struct Packed {
  Packed(const std::vector<double>& plain_values, const std::vector<double>& plain_scales,
         Int outputs, int bits = 8)
      : values(lay_out_values(plain_values, outputs, bits), DType::uint8),
        scales(lay_out_scales(plain_scales, outputs), DType::bfloat16) {}

  static std::vector<double> lay_out_values(const std::vector<double>& plain, Int outputs,
                                            int bits) {
    const Int inputs = Int(plain.size()) / outputs, lines = (inputs + 31) / 32 * bits;
    return numbers((outputs + 15) / 16 * lines * 64, [&](Int i) {
      const Int row = i / (64 * lines) * 16 + i % 64 / 4,
                first = i / 64 % lines * 32 / bits + i % 4;
      const auto stored = [&](Int input) {
        return (row < outputs && input < inputs ? plain[row * inputs + input] : 0) +
               (1 << (bits - 1));
      };
      return bits == 8 ? stored(first) : stored(first) + 16 * stored(first + 4);
    });
  }
  static std::vector<double> lay_out_scales(const std::vector<double>& plain, Int outputs) {
    const Int blocks = Int(plain.size()) / outputs;
    return numbers((outputs + 15) / 16 * blocks * 16, [&](Int i) {
      const Int row = i / (16 * blocks) * 16 + i % 16;
      return row < outputs ? plain[row * blocks + i / 16 % blocks] : 0;
    });
  }

  Stored values, scales;
};

void expect_right(Int rows, Int outputs, Int inputs, DType type, bool is_transposed,
                  int input_bits = 8) {
  const int bits = one_of({4, 8});
  const Int most = (1 << (bits - 1)) - 1;
  INFO(rows, " x ", outputs, " x ", inputs, ", ", input_bits, " bits, int", bits);
  const Int blocks = (inputs + 31) / 32;
  const Int summed = is_transposed ? outputs : inputs, kept = is_transposed ? inputs : outputs;
  const Int apart = summed + random_in(0, 3);
  const bool has_bias = one_in(2), has_relu = one_in(3), has_factors = one_in(6);
  const double alpha = has_factors ? -0.5 : 1, beta = has_factors ? 2 : 0;
  // The extremes would show an instruction that saturates.
  const auto values = numbers(outputs * inputs, [&](Int) {
    return one_of<Int>({most, -most - 1, random_in(-most, most)});
  });
  const auto scales =
      numbers(outputs * blocks, [](Int) { return std::ldexp(random_in(0, 255), -20); });
  const auto bias = numbers(kept, [](Int) { return random_in(-3, 3); });
  double unit = 0;
  const auto x = numbers((rows - 1) * apart + summed, [&](Int i) {
    const Int k = i % apart;
    if (k >= summed) return double(NAN);
    if (k % 32 == 0) return 126 * (unit = std::ldexp(one_in(2) ? 1 : -1, int(random_in(-4, 0))));
    return k % 32 == 1 ? 0 : unit * double(one_of<Int>({63, -63, random_in(-63, 63)}));
  });

  const Stored operands[] = {{x, type}, {bias, type}};
  const Packed weights(values, scales, outputs, bits);
  char* const data[] = {operands[0].memory.data(), weights.values.memory.data(),
                        weights.scales.memory.data(), operands[1].memory.data()};
  const PostOps post_ops(has_bias ? std::optional(type) : std::nullopt,
                         has_relu ? Activation::relu : Activation::none);
  const QuantizedProblem problem{bits == 8 ? "int8" : "int4",
                                 type,
                                 rows,
                                 apart * size_of(type),
                                 outputs,
                                 inputs,
                                 is_transposed,
                                 input_bits,
                                 post_ops};
  const auto run = [&](int threads) {
    const Stored out(numbers(rows * kept, [&](Int i) { return has_factors ? i % 5 : NAN; }), type);
    make_quantized_gemm(problem, threads)
        ->run({data, out.memory.data(), {alpha}, {beta}, nullptr, threads});
    return out.read();
  };
  const std::vector<double> result = run(1);
  const double rounding = type == DType::float32 ? 0 : type == DType::float16 ? 0x1p-11 : 0x1p-8;
  // The gradient of many rows may round the weights again, and is then right only by norm.
  const bool is_rounded = is_transposed && input_bits == 8 && rows >= 16;
  double errors = 0, squares = 0;
  for (Int i = 0; i < rows * kept; ++i) {
    double sum = 0, sizes = 12;
    for (Int k = 0; k < summed; ++k) {
      const Int output = is_transposed ? k : i % kept, input = is_transposed ? i % kept : k;
      const double term = x[i / kept * apart + k] * values[output * inputs + input] *
                          scales[output * blocks + input / 32];
      sum += term, sizes += std::abs(term);
    }
    sum = alpha * sum + beta * double(i % 5) + (has_bias ? bias[i % kept] : 0);
    squares += sum * sum;
    if (has_relu) sum = std::max(sum, 0.0);
    errors += std::pow(result[i] - sum, 2);
    if (!is_rounded) CHECK(std::abs(result[i] - sum) <= 1e-6 * sizes + rounding * std::abs(sum));
  }
  CHECK(errors <= 0.02 * 0.02 * squares + 1e-9);
  CHECK(run(int(random_in(2, 8))) == result);
}

DType any_float() { return one_of({DType::float32, DType::float16, DType::bfloat16}); }

}  // namespace

TEST(every_tile_of_quantized_weights) {
  for (Int rows = 1; rows <= 13; ++rows) {
    for (int bits : {8, 15, 32}) {
      for (DType type : {DType::float32, any_float()})
        expect_right(rows, random_in(1, 100), random_in(1, 140), type, false, bits);
    }
    expect_right(11 + 2 * rows, random_in(1, 100), random_in(1, 200), any_float(), false, 8);
    expect_right(rows, random_in(1, 40), random_in(1, 300), any_float(), true);
    expect_right(15 + rows, random_in(1, 140), random_in(30, 300), any_float(), true);
  }
}

TEST(rows_that_quantizing_would_spoil_are_computed_again) {
  for (Int rows : {1, 4, 5, 23}) {
    constexpr Int kOutputs = 150, kInputs = 160;
    // Each block's first input is an outlier, which the weights ignore.
    const auto values =
        numbers(kOutputs * kInputs, [](Int i) { return i % 32 ? random_in(-127, 127) : 0; });
    const auto x = numbers(rows * kInputs, [&](Int i) {
      const double outliers[] = {0x1p127, 1, 300, 1e6};
      return i % 32 ? double(random_in(-1000, 1000)) / 512 : outliers[(i / kInputs + rows - 1) % 4];
    });
    const Stored inputs(x, DType::float32);
    const Packed weights(values, std::vector<double>(kOutputs * kInputs / 32, 1), kOutputs);
    const Stored out(numbers(rows * kOutputs, [](Int) { return NAN; }), DType::float32);
    const Stored before_relu(numbers(rows * kOutputs, [](Int) { return NAN; }), DType::float32);
    char* const data[] = {inputs.memory.data(), weights.values.memory.data(),
                          weights.scales.memory.data(), before_relu.memory.data()};
    const PostOps post_ops(std::nullopt, Activation::relu, true);
    const QuantizedProblem problem{"int8",  DType::float32, rows, 4 * kInputs, kOutputs,
                                   kInputs, false,          8,    post_ops};
    make_quantized_gemm(problem, 3)
        ->run({data, out.memory.data(), tilemul::kOne, tilemul::kZero, nullptr, 3});
    const std::vector<double> result = before_relu.read(), activated = out.read();
    for (std::size_t i = 0; i < result.size(); ++i) CHECK(activated[i] == std::max(result[i], 0.0));
    for (Int row = 0; row < rows; ++row) {
      double errors = 0, squares = 0;
      for (Int output = 0; output < kOutputs; ++output) {
        double sum = 0;
        for (Int k = 0; k < kInputs; ++k)
          sum += x[row * kInputs + k] * values[output * kInputs + k];
        errors += std::pow(result[row * kOutputs + output] - sum, 2), squares += sum * sum;
      }
      CHECK(errors < 0.03 * 0.03 * squares);
    }
  }
}

TEST(quantized_weights_in_several_cache_blocks) {
  for (bool is_transposed : {false, true}) {
    const DType type = any_float();
    expect_right(280, 300, 9, type, is_transposed);
    expect_right(2, 35, 16500, type, is_transposed);
    expect_right(7, 131, 2100, DType::float32, is_transposed);
    expect_right(35, 40, 2100, type, is_transposed, one_of({8, 15, 32}));
    expect_right(17, 2100, 70, type, is_transposed);
    expect_right(1, 9000, 64, type, is_transposed);
  }
}

TEST(int8_layers_are_steps_of_a_program) {
  constexpr Int kRows = 9, kSide = 64;
  const Stored x(numbers(kRows * kSide, [](Int) { return random_in(-9, 9); }), DType::float32);
  // Twice each input's right neighbour.
  const auto shift = [](Int i) { return i % kSide == (i / kSide + 1) % kSide; };
  const Packed weights(numbers(kSide * kSide, shift), std::vector<double>(kSide * kSide / 32, 2),
                       kSide);
  const auto layer = tilemul::make_quantized_gemm(
      {"int8", DType::float32, kRows, 4 * kSide, kSide, kSide, false, 15}, 2);
  const tilemul::Program program(3, {4 * kRows * kSide},
                                 {{layer, {0, 1, 2}, 4}, {layer, {4, 1, 2}, 3}});

  const Stored out(numbers(kRows * kSide, [](Int) { return NAN; }), DType::float32);
  const Array workspace(TILEMUL_UINT8, {tilemul::round_up(program.workspace_bytes, 64)}, {1});
  char* const data[] = {x.memory.data(), weights.values.memory.data(),
                        weights.scales.memory.data()};
  program.run({data, out.memory.data(), tilemul::kOne, tilemul::kZero, workspace.data(), 2});
  const std::vector<double> given = x.read(), result = out.read();
  for (Int i = 0; i < kRows * kSide; ++i)
    CHECK(result[i] == 4 * given[i / kSide * kSide + (i + 2) % kSide]);
}

TEST(quantized_problems_without_kernels_are_refused) {
  const auto make = [](const QuantizedProblem& problem) { make_quantized_gemm(problem, 1); };
  CHECK_THROWS_AS(make({"int3", DType::float32, 1, 4, 1, 1}), std::invalid_argument);
  CHECK_THROWS_AS(make({"int8", DType::float64, 1, 8, 1, 1}), std::invalid_argument);
  CHECK_THROWS_AS(make({"int8", DType::float32, 1, 4, 0, 1}), std::invalid_argument);
  CHECK_THROWS_AS(make({"int8", DType::float32, 1, 4, 1, 1, false, 0}), std::invalid_argument);
}
