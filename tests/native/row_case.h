// A list of row-wise instructions with its arrays, and its reference in double precision.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "array.h"
#include "ops/rowwise/row_problem.h"
#include "ops/rowwise/rowwise.h"
#include "threads/pool.h"

namespace row_case {

using namespace tilemul;

using Values = std::vector<double>;  // row-major
constexpr double kInfinity = INFINITY, kNan = NAN;
constexpr char kPoison = 0x5a;

inline Ints ints(const Sizes& sizes) {
  Ints list;
  for (Int size : sizes) list.push_back(size);
  return list;
}

// To the nearest number of the type, ties to even.
inline double rounded(double x, DType type) {
  if (type == DType::boolean) return x != 0;
  if (!is_half(type) || !std::isfinite(x)) return float(x);
  const int digits = type == DType::float16 ? 11 : 8, most = type == DType::float16 ? 15 : 127;
  const double spacing = std::ldexp(1, std::max(x ? std::ilogb(x) : 0, 1 - most) + 1 - digits);
  const double nearest = std::nearbyint(x / spacing) * spacing;
  return std::abs(nearest) < std::ldexp(2, most) ? nearest : x * kInfinity;
}

template <class T>
T read_as(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline double decoded(const char* from, DType type) {
  if (type == DType::boolean) return *from != 0;
  if (type == DType::int32) return float(read_as<std::int32_t>(from));
  if (type == DType::int64) return float(read_as<Int>(from));
  if (type == DType::float32) return read_as<float>(from);
  const int bits = read_as<std::uint16_t>(from), width = type == DType::float16 ? 10 : 7;
  const int top = 0x7fff >> width, exponent = bits >> width & top, digits = bits % (1 << width);
  const double size = exponent == top ? (digits ? kNan : kInfinity)
                                      : std::ldexp(digits + (exponent ? 1 << width : 0),
                                                   std::max(exponent, 1) - top / 2 - width);
  return bits >> 15 ? -size : size;
}

// An array that begins or ends at a guard page, and whose gaps are poisoned.
struct GuardedArray {
  GuardedArray(DType type, const Sizes& extents, const Sizes& element_strides) {
    const Int element = size_of(type);
    layout = {type, {}, element * element_strides.back()};
    for (std::size_t axis = 0; axis < extents.size(); ++axis) {
      const Int stride = element * element_strides[axis];
      if (axis + 1 < extents.size()) layout.outer_strides.push_back(stride);
      for (Int outer : std::exchange(offsets, {})) {
        for (Int i = 0; i < extents[axis]; ++i) offsets.push_back(outer + i * stride);
      }
    }
    const auto [least, most] = std::minmax_element(offsets.begin(), offsets.end());
    const Int span = *most - *least + element;
    pages = GuardedPages(span);
    data = pages.first - *least + (one_in(3) ? 0 : pages.bytes - span);
    std::memset(pages.first, kPoison, pages.bytes);
  }

  template <class T>
  void set(Int index, T value) const {
    std::memcpy(data + offsets[index], &value, size_of(layout.type));
  }
  // Mostly ordinary numbers.
  void randomize() const {
    const bool has_specials = one_in(4);
    for (Int i = 0; i < Int(offsets.size()); ++i) {
      const bool is_special = has_specials && one_in(20);
      const std::uint64_t bits = random_bits();
      if (layout.type == DType::float32) {
        set(i, is_special ? one_of<float>({0.f, -0.f, INFINITY, -INFINITY, NAN, 1e-40f, 3e38f, 1})
                          : float(std::int32_t(bits)) * 0x1p-29f);
      } else if (is_half(layout.type)) {
        set(i, is_special ? bits : (bits & 0x81ff) + 0x3e00);
      } else {
        set(i, is_special ? bits : bits % 3);
      }
    }
  }
  Values values() const {
    Values all;
    for (Int offset : offsets) all.push_back(decoded(data + offset, layout.type));
    return all;
  }
  std::string contents() const { return {pages.first, std::size_t(pages.bytes)}; }
  // Poisons the elements, and says whether all around them still is.
  bool wipe() const {
    for (Int offset : offsets) std::memset(data + offset, kPoison, size_of(layout.type));
    return contents() == std::string(pages.bytes, kPoison);
  }

  RowArray layout;
  Sizes offsets{0};
  GuardedPages pages;
  char* data;
};

inline double elementwise(Opcode opcode, double a, double b, double c) {
  const auto logistic = [](double x) { return 1 / (1 + std::exp(-x)); };
  // clang-format off
  switch (opcode) {
    case Opcode::negate: return -a;
    case Opcode::abs: return std::abs(a);
    case Opcode::exp: return std::exp(a);
    case Opcode::log: return std::log(a);
    case Opcode::sqrt: return std::sqrt(a);
    case Opcode::rsqrt: return 1 / double(float(std::sqrt(a)));
    case Opcode::tanh: return std::tanh(a);
    case Opcode::sigmoid: return logistic(a);
    case Opcode::erf: return std::erf(a);
    case Opcode::sin: return std::sin(a);
    case Opcode::cos: return std::cos(a);
    case Opcode::relu: return a < 0 ? 0 : a;
    case Opcode::gelu: return a * std::erfc(-a / std::sqrt(2)) / 2;
    case Opcode::gelu_tanh: return a * logistic(std::sqrt(8 / M_PI) * (a + 0.044715 * a * a * a));
    case Opcode::silu: return a * logistic(a);
    case Opcode::round_float16: return rounded(a, DType::float16);
    case Opcode::round_bfloat16: return rounded(a, DType::bfloat16);
    case Opcode::add: return a + b;
    case Opcode::subtract: return a - b;
    case Opcode::multiply: return a * b;
    case Opcode::divide: return a / b;
    case Opcode::maximum: return std::isnan(b) ? b : std::max(a, b);
    case Opcode::minimum: return std::isnan(b) ? b : std::min(a, b);
    case Opcode::less: return a < b;
    case Opcode::less_equal: return a <= b;
    case Opcode::equal: return a == b;
    case Opcode::not_equal: return a != b;
    default: return a != 0 ? b : c;
  }
  // clang-format on
}

// Whether IEEE 754 fixes the bits of the result.
inline bool is_exact(Opcode op) {
  if (op == Opcode::sqrt || op == Opcode::rsqrt || op == Opcode::relu) return true;
  return (op < Opcode::exp || op > Opcode::silu) && op != Opcode::sum && op != Opcode::max;
}

// The activations flush their tails, and in those GELU magnifies the rounding of an exponent.
inline double error_allowed(Opcode opcode, double x, double result) {
  if (is_exact(opcode)) return 0;
  const bool is_gelu = opcode == Opcode::gelu || opcode == Opcode::gelu_tanh;
  const bool flushes = is_gelu || opcode == Opcode::sigmoid || opcode == Opcode::silu;
  const double ulps = is_gelu ? 5 + (x < 0 ? 3 * std::min(x * x, 200.) : 0) : 3;
  return ulps * 0x1p-23 * std::abs(result) + (flushes && x < -9 ? 2e-36 : 0x1p-149);
}

inline bool agrees(double got, double wanted, double error) {
  if (std::isnan(wanted)) return std::isnan(got);
  if (wanted == 0 && error <= 0x1p-149)
    return got == 0 && std::signbit(got) == std::signbit(wanted);
  return got == float(wanted) || (std::isfinite(wanted) && std::abs(got - wanted) <= error);
}

// A problem with its arrays. The result of each inexact instruction is stored, checked, and then
// taken over by the reference, so that errors do not add up.
class RowCase {
 public:
  explicit RowCase(const Sizes& outer) : outer_(outer) {
    problem.outer = ints(outer);
    for (Int extent : outer) rows_ *= extent;
  }

  Int add(Opcode opcode, Int length, const Sizes& arguments, double value = 0) {
    const Int index = count();
    problem.instructions.push_back({opcode, length, ints(arguments), value});
    witnesses_.push_back(is_exact(opcode) ? -1 : Int(outputs.size()));
    if (!is_exact(opcode)) store(index, length, DType::float32);
    return index;
  }
  Int load(Int length, DType type) {
    return add(Opcode::load, length, {add_input(type, shape_of(length))});
  }
  Int gather(Int length, DType type) {
    const Int rows = random_in(1, 5), table = add_input(type, {rows, length});
    const Int indices = add_input(one_of({DType::int32, DType::int64}), shape_of(1));
    for (Int i = 0; i < rows_; ++i) inputs[indices].set(i, random_in(0, rows - 1));
    return add(Opcode::gather, length, {table, indices}, double(rows));
  }
  void store(Int value, Int length, DType type) {
    const Sizes shape = shape_of(length);
    outputs.emplace_back(type, shape, one_in(2) ? row_major(shape) : random_strides(shape));
    problem.outputs.push_back(outputs.back().layout);
    add(Opcode::store, length, {value, Int(outputs.size()) - 1});
  }
  Int count() const { return Int(problem.instructions.size()); }
  Int length_of(Int value) const { return problem.instructions[value].length; }

  void run(int threads) const {
    std::vector<char*> data;
    for (const auto* arrays : {&inputs, &outputs})
      for (const GuardedArray& array : *arrays) data.push_back(array.data);
    char* const* const out = &data[inputs.size()];
    const SharedOperation operation = make_rowwise(problem);
    run_with_team(threads, [&] {
      operation->run({data.data(), *out, kOne, kZero, nullptr, threads, out + 1});
    });
  }

  void expect_reference() const {
    run(1);
    std::vector<Values> values;
    for (const RowInstruction& instruction : problem.instructions) {
      Values errors(rows_ * instruction.length), wanted = evaluate(instruction, values, errors);
      const Int index = Int(values.size());
      const Int output =
          instruction.opcode == Opcode::store ? instruction.arguments[1] : witnesses_[index];
      const Values& got = values.emplace_back(output < 0 ? wanted : outputs[output].values());
      for (std::size_t i = 0; output >= 0 && i < got.size(); ++i) {
        if (errors[i] == kInfinity || agrees(got[i], wanted[i], errors[i])) continue;
        FAIL(std::string(name_of(instruction.opcode)), " ", index, ", element ", i, ": ", got[i],
             " differs from ", wanted[i], " by ", got[i] - wanted[i]);
      }
      for (double& x : values.back()) x = float(x);
    }
    std::vector<std::string> alone;
    for (const GuardedArray& output : outputs) {
      alone.push_back(output.contents());
      CHECK(output.wipe());
    }
    run(3);
    for (std::size_t i = 0; i < outputs.size(); ++i) CHECK(bool(outputs[i].contents() == alone[i]));
  }

  RowProblem problem;
  std::vector<GuardedArray> inputs, outputs;
  bool broadcasts = false;  // whether new inputs may have strides of 0

 private:
  Sizes shape_of(Int length) const {
    Sizes shape = outer_;
    shape.push_back(length);
    return shape;
  }

  Int add_input(DType type, const Sizes& shape) {
    Sizes strides = one_in(2) ? row_major(shape) : random_strides(shape);
    for (Int& stride : strides) stride = broadcasts && one_in(6) ? 0 : stride;
    inputs.emplace_back(type, shape, strides).randomize();
    problem.inputs.push_back(inputs.back().layout);
    return Int(inputs.size()) - 1;
  }

  Values evaluate(const RowInstruction& instruction, const std::vector<Values>& values,
                  Values& errors) const {
    const auto& [opcode, length, arguments, number] = instruction;
    if (opcode == Opcode::load) return inputs[arguments[0]].values();
    if (opcode == Opcode::constant) return Values(rows_, number);
    Values result;
    if (opcode == Opcode::gather) {
      const Values table = inputs[arguments[0]].values();
      for (double index : inputs[arguments[1]].values())
        std::copy_n(&table[Int(index) * length], length, std::back_inserter(result));
      return result;
    }
    for (Int row = 0; row < rows_; ++row) {
      const auto start = [&](Int value) { return &values[value][row * length_of(value)]; };
      if (opcode == Opcode::concatenate) {
        for (Int part : arguments)
          std::copy_n(start(part), length_of(part), std::back_inserter(result));
      } else if (instruction.is_reduction()) {
        const Opcode combine = opcode == Opcode::sum ? Opcode::add : Opcode::maximum;
        const Int terms = length_of(arguments[0]);
        double total = opcode == Opcode::sum ? 0 : -kInfinity, size = 0;
        for (const double *x = start(arguments[0]), *end = x + terms; x != end; ++x)
          total = elementwise(combine, total, *x, 0), size += std::isfinite(*x) ? std::abs(*x) : 0;
        result.push_back(total);
        // The order decides the sign of a largest zero, and whether a huge sum overflows.
        const double error = size > 3e38 ? kInfinity : size * 0x1p-24 * double(8 + terms / 16);
        errors[row] = 0x1p-148 + (opcode == Opcode::sum ? error : 0);
      } else {
        for (Int i = 0; i < length; ++i) {
          double x[3] = {};
          for (int j = 0; j < instruction.operand_count(); ++j)
            x[j] = start(arguments[j])[length_of(arguments[j]) > 1 ? i : 0];
          result.push_back(opcode == Opcode::store
                               ? rounded(x[0], outputs[arguments[1]].layout.type)
                               : elementwise(opcode, x[0], x[1], x[2]));
          errors[row * length + i] = error_allowed(opcode, x[0], result.back());
        }
      }
    }
    return result;
  }

  Sizes outer_, witnesses_;
  Int rows_ = 1;
};

}  // namespace row_case
