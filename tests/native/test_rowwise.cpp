// Lists of row-wise instructions, against the same instructions taken one number at a time in
// double precision.
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "row_case.h"

using namespace tilemul;
using namespace row_case;

namespace {

#ifdef TILEMUL_IS_EMULATED
constexpr int kRandomLists = 150, kSweptNumbers = 1500;
#else
constexpr int kRandomLists = 1200, kSweptNumbers = 20000;
#endif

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
