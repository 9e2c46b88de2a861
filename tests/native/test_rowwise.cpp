// Lists of row-wise instructions, against the same instructions taken one number at a time in
// double precision.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "array.h"
#include "ops/rowwise/row_problem.h"
#include "ops/rowwise/rowwise.h"
#include "threads/pool.h"

using namespace tilemul;

namespace {

#ifdef TILEMUL_IS_EMULATED
constexpr int kRandomLists = 150, kSweptNumbers = 1500;
#else
constexpr int kRandomLists = 1200, kSweptNumbers = 20000;
#endif

using Values = std::vector<double>;  // row-major
constexpr double kInfinity = INFINITY, kNan = NAN;
constexpr char kPoison = 0x5a;

Ints ints(const Sizes& sizes) {
  Ints list;
  for (Int size : sizes) list.push_back(size);
  return list;
}

// To the nearest number of the type, ties to even.
double rounded(double x, DType type) {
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

double decoded(const char* from, DType type) {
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
    const Int element = size_of(type), page = sysconf(_SC_PAGESIZE);
    layout = {type, {}, element * element_strides.back()};
    for (std::size_t axis = 0; axis < extents.size(); ++axis) {
      const Int stride = element * element_strides[axis];
      if (axis + 1 < extents.size()) layout.outer_strides.push_back(stride);
      for (Int outer : std::exchange(offsets, {})) {
        for (Int i = 0; i < extents[axis]; ++i) offsets.push_back(outer + i * stride);
      }
    }
    const auto [least, most] = std::minmax_element(offsets.begin(), offsets.end());
    const Int span = *most - *least + element, mapped = round_up(span, page) + 2 * page;
    void* const start = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(start != MAP_FAILED);
    mapping.reset(static_cast<char*>(start), [=](char* first) { munmap(first, mapped); });
    pages = mapping.get() + page, bytes = mapped - 2 * page;
    CHECK(mprotect(pages, bytes, PROT_READ | PROT_WRITE) == 0);
    data = pages - *least + (one_in(3) ? 0 : bytes - span);
    std::memset(pages, kPoison, bytes);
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
  std::string contents() const { return {pages, std::size_t(bytes)}; }
  // Poisons the elements, and says whether all around them still is.
  bool wipe() const {
    for (Int offset : offsets) std::memset(data + offset, kPoison, size_of(layout.type));
    return contents() == std::string(bytes, kPoison);
  }

  RowArray layout;
  Sizes offsets{0};
  std::shared_ptr<char> mapping;
  char *pages, *data;
  Int bytes;
};

double elementwise(Opcode opcode, double a, double b, double c) {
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
bool is_exact(Opcode op) {
  if (op == Opcode::sqrt || op == Opcode::rsqrt || op == Opcode::relu) return true;
  return (op < Opcode::exp || op > Opcode::silu) && op != Opcode::sum && op != Opcode::max;
}

// The activations flush their tails, and in those GELU magnifies the rounding of an exponent.
double error_allowed(Opcode opcode, double x, double result) {
  if (is_exact(opcode)) return 0;
  const bool is_gelu = opcode == Opcode::gelu || opcode == Opcode::gelu_tanh;
  const bool flushes = is_gelu || opcode == Opcode::sigmoid || opcode == Opcode::silu;
  const double ulps = is_gelu ? 5 + (x < 0 ? 3 * std::min(x * x, 200.) : 0) : 3;
  return ulps * 0x1p-23 * std::abs(result) + (flushes && x < -9 ? 2e-36 : 0x1p-149);
}

bool agrees(double got, double wanted, double error) {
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

DType any_stored_type() {
  return one_in(2) ? DType::float32 : one_of({DType::float16, DType::bfloat16, DType::boolean});
}
DType any_loaded_type() {
  return one_in(10) ? one_of({DType::int32, DType::int64}) : any_stored_type();
}

void expect_random_list(const Sizes& outer, Int first_length, Int instructions) {
  RowCase list(outer);
  list.broadcasts = true;
  Sizes values{list.load(first_length, any_loaded_type())};
  const auto any_value = [&] {
    return one_in(2) ? values.back() : values[random_in(0, Int(values.size()) - 1)];
  };
  const auto operand_for = [&](Int length) {
    for (int attempt = 0; attempt < 3; ++attempt) {
      const Int value = any_value();
      if (list.length_of(value) == length || list.length_of(value) == 1) return value;
    }
    return values.emplace_back(list.load(length, any_loaded_type()));
  };
  const auto store = [&](Int value) {
    const bool spreads = list.length_of(value) == 1 && one_in(2);
    list.store(value, spreads ? first_length : list.length_of(value), any_stored_type());
  };
  const auto new_value = [&]() -> Int {
    const Int length = one_in(4) ? first_length : list.length_of(any_value());
    switch (random_in(0, 11)) {
      case 0:
        return list.load(one_in(4) ? 1 : length, any_loaded_type());
      case 1:
        return one_in(2) ? list.gather(length, any_loaded_type())
                         : list.add(Opcode::constant, 1, {}, one_of({0.1, -2., 0., 1e30}));
      case 2:
        return list.add(one_of({Opcode::sum, Opcode::max}), 1, {any_value()});
      case 3: {
        const Sizes factors{operand_for(length), operand_for(length)};
        return list.add(Opcode::sum, 1,
                        {values.emplace_back(list.add(Opcode::multiply, length, factors))});
      }
      case 4:
      case 5: {
        Sizes parts(random_in(1, 3));
        Int joined = 0;
        for (Int& part : parts) joined += list.length_of(part = any_value());
        return joined > 4 * first_length ? parts[0] : list.add(Opcode::concatenate, joined, parts);
      }
      default: {
        const Opcode opcode = one_in(2) ? one_of({Opcode::add, Opcode::subtract, Opcode::negate})
                                        : Opcode(random_in(0, kElementwiseOpcodes - 1));
        Sizes operands(opcode < Opcode::add ? 1 : opcode < Opcode::where ? 2 : 3);
        for (Int& operand : operands) operand = operand_for(length);
        return list.add(opcode, length, operands);
      }
    }
  };
  while (list.count() < instructions) {
    values.push_back(new_value());
    if (one_in(5)) store(any_value());
  }
  store(values.back());
  list.expect_reference();
}

// x + x, for the tests to spoil.
RowProblem doubling() {
  const RowArray array{DType::float32, {32}, 4};
  return {{3},
          {array},
          {array},
          {{Opcode::load, 8, {0}}, {Opcode::add, 8, {0, 0}}, {Opcode::store, 8, {1, 0}}}};
}

}  // namespace

TEST(random_lists_of_row_instructions) {
  for (int round = 0; round < kRandomLists; ++round) {
    CAPTURE(round);
    Sizes outer(random_in(0, 3));
    for (Int& extent : outer) extent = random_in(1, outer.size() == 1 ? 20 : 4);
    const Int length = one_of<Int>({2, 4, 8, 16, 32, 64}) + random_in(-1, 1);
    expect_random_list(outer, length, random_in(1, 20));
  }
}

TEST(many_blocks_of_rows) {
  for (int round = 0; round < kRandomLists / 150; ++round) {
    expect_random_list({random_in(600, 3000)}, random_in(1, 3), 10);
    expect_random_list(shuffled(Sizes{2, 3, random_in(30, 60)}), random_in(15, 65), 10);
    expect_random_list({random_in(1, 7)}, random_in(1000, 2500), 10);
  }
  expect_random_list({2, 1, 2, 2, 2, 2, 2, 2}, 5, 10);
}

TEST(the_longest_row) {
  RowCase list({2});
  list.add(Opcode::sum, 1, {list.load(kMaxRowLength, DType::float32)});
  list.expect_reference();
}

TEST(unary_instructions_over_the_whole_range) {
  std::vector<float> numbers;
  for (float x : {0.f, 1e-45f, 1e-38f, 0.5f, 1.f, 64.f, 87.f, 88.7f, 88.73f, 103.f, 104.f, 65504.f,
                  65520.f, 3.4e38f, INFINITY, NAN})
    numbers.insert(numbers.end(), {x, -x});
  while (numbers.size() < kSweptNumbers) {
    const std::uint64_t bits = random_bits();
    const float unit = float(std::int32_t(bits)) * 0x1p-31f;
    numbers.push_back(
        one_of({read_as<float>((const char*)&bits), unit * 2, unit * 10, unit * 110}));
  }
  RowCase list({});
  const Int x = list.load(kSweptNumbers, DType::float32);
  for (Int i = 0; i < kSweptNumbers; ++i) list.inputs[0].set(i, numbers[i]);
  for (int op = 0; op < int(Opcode::add); ++op) {
    const Int y = list.add(Opcode(op), kSweptNumbers, {x});
    if (is_exact(Opcode(op))) list.store(y, kSweptNumbers, DType::float32);
  }
  list.expect_reference();
}

TEST(binary_instructions_on_special_numbers) {
  const float numbers[] = {0.f, -0.f, 1, -1, 1e-45f, 3e38f, INFINITY, -INFINITY, NAN};
  RowCase list({9});
  const Int a = list.load(9, DType::float32), b = list.load(9, DType::float32);
  for (Int i = 0; i < 81; ++i)
    list.inputs[0].set(i, numbers[i / 9]), list.inputs[1].set(i, numbers[i % 9]);
  for (int op = int(Opcode::add); op < int(Opcode::where); ++op)
    list.store(list.add(Opcode(op), 9, {a, b}), 9, DType::float32);
  list.store(list.add(Opcode::where, 9, {a, b, a}), 9, DType::float32);
  list.add(Opcode::max, 1, {a}), list.add(Opcode::max, 1, {b});
  list.expect_reference();
}

TEST(a_copy_keeps_every_bit) {
  for (DType type : {DType::float16, DType::bfloat16, DType::float32}) {
    RowCase list({3});
    list.store(list.load(1001, type), 1001, type);
    const GuardedArray &from = list.inputs[0], &to = list.outputs[0];
    for (Int i = 0; i < 3003; ++i) from.set(i, random_bits() | (one_in(2) ? 0x7f807f80 : 0));
    list.run(1);
    for (Int i = 0; i < 3003; ++i)
      CHECK(!std::memcmp(from.data + from.offsets[i], to.data + to.offsets[i], size_of(type)));
  }
}

TEST(a_sum_has_the_same_bits_however_its_row_comes) {
  constexpr Int kRows = 40, kLength = 203;
  std::vector<float> x(kRows * kLength), sums(kRows), alone(1);
  for (float& number : x) number = float(random_in(-9999, 9999)) / 777;
  const auto sum_squares = [&](Int first, std::vector<float>& out, bool is_fused) {
    const RowProblem problem{{Int(out.size())},
                             {{DType::float32, {4 * kLength}, 4}},
                             {{DType::float32, {4}, 4}},
                             {{Opcode::load, kLength, {0}},
                              {Opcode::multiply, kLength, {0, 0}},
                              {Opcode::abs, kLength, {1}},
                              {Opcode::sum, 1, {is_fused ? 1 : 2}},
                              {Opcode::store, 1, {3, 0}}}};
    char* const input = reinterpret_cast<char*>(&x[first * kLength]);
    make_rowwise(problem)->run({&input, reinterpret_cast<char*>(out.data())});
  };
  sum_squares(0, sums, true);
  for (Int row = 0; row < kRows; ++row) {
    sum_squares(row, alone, row % 2);
    CHECK(alone[0] == sums[row]);
  }
}

TEST(an_index_out_of_range_is_not_followed) {
  for (Int index : {-1, 5, 1 << 30}) {
    RowCase list({2000});
    list.store(list.gather(40, DType::float32), 40, DType::float32);
    list.inputs[1].set(random_in(0, 1999), index);
    for (int threads : {1, 3}) CHECK_THROWS_AS(list.run(threads), std::out_of_range);
  }
}

TEST(bad_row_problems_are_refused) {
  void (*const mistakes[])(RowProblem&) = {
      [](RowProblem& p) { p.outer = {0}; },
      [](RowProblem& p) { p.outer = {3, 1}; },
      [](RowProblem& p) { p.outer = {Int{1} << 62}; },
      [](RowProblem& p) { p.outer = ints(Sizes(9, 1)); },
      [](RowProblem& p) { p.outputs.clear(); },
      [](RowProblem& p) { p.inputs[0].type = DType::float64; },
      [](RowProblem& p) { p.inputs[0].step = INT64_MIN; },
      [](RowProblem& p) { p.outputs[0].type = DType::int32; },
      [](RowProblem& p) { p.instructions[0].arguments = {1}; },
      [](RowProblem& p) { p.instructions[0].length = 0; },
      [](RowProblem& p) { p.instructions[0].length = 4; },
      [](RowProblem& p) { p.instructions[0] = {Opcode::constant, 8, {}}; },
      [](RowProblem& p) { p.instructions[0] = {Opcode::gather, 8, {0, 0}, 3}; },
      [](RowProblem& p) { p.instructions[1].arguments = {0}; },
      [](RowProblem& p) { p.instructions[1].arguments = {0, 1}; },
      [](RowProblem& p) { p.instructions[1].arguments = {-1, 0}; },
      [](RowProblem& p) { p.instructions[1].opcode = Opcode::concatenate; },
      [](RowProblem& p) { p.instructions[1] = {Opcode::sum, 8, {0}}; },
      [](RowProblem& p) { p.instructions[2].arguments = {1, 1}; },
      [](RowProblem& p) { p.instructions.push_back({Opcode::abs, 8, {2}}); },
      [](RowProblem& p) { p.instructions.push_back({Opcode::load, kMaxRowLength + 1, {0}}); },
  };
  for (const auto& spoil : mistakes) {
    CAPTURE(&spoil - mistakes);
    RowProblem problem = doubling();
    spoil(problem);
    CHECK_THROWS_AS(make_rowwise(problem), std::invalid_argument);
  }
  CHECK_THROWS_AS(make_rowwise(doubling())->run({nullptr, nullptr, kOne, kOne}),
                  std::invalid_argument);
  CHECK_THROWS_AS(opcode_named("power"), std::invalid_argument);
  CHECK(opcode_named("concatenate") == Opcode::concatenate);
}
