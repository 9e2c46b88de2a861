// The families of dot-product instructions: every tile, on values that would show a saturation.
#include <cstdlib>
#include <set>
#include <tuple>

#include "microkernels/self_test.h"
#include "ops/gemm/gemm.h"
#include "plan/choices.h"
#include "schedules.h"

using namespace tilemul;

namespace {

struct Range {
  tilemul_dtype dtype;
  Int least, most;
};
constexpr Range kInt8{TILEMUL_INT8, -128, 127}, kUint8{TILEMUL_UINT8, 0, 255},
    kInt16{TILEMUL_INT16, -32768, 32767}, kUint16{TILEMUL_UINT16, 0, 65535},
    kSevenBits{TILEMUL_UINT8, 0, 127}, kSignedSevenBits{TILEMUL_INT8, 0, 127},
    kBfloat16{TILEMUL_BFLOAT16, -3, 3};

// Most of its values are the ends of the range.
Array matrix(Range range, Int rows, Int columns) {
  const Sizes extents{rows, columns};
  Array array(range.dtype, extents,
              one_of({row_major(extents), Sizes{1, rows}, random_strides(extents)}));
  for (Number& value : array.values)
    value.real = one_of({range.least, range.most, random_in(range.least, range.most)});
  array.write_values();
  return array;
}

// Returns the families that took part.
std::set<const Family*> expect_tiles(Range of_a, Range of_b, tilemul_dtype result) {
  std::set<const Family*> families;
  for (int shape = 0; shape < 2 * kMaxMr * kMaxNr; ++shape) {
    const int rows = shape % kMaxMr + 1, width = shape / kMaxMr % kMaxNr + 1;
    const Int lanes = isa().vector_bytes / 4;
    const int tall = 4 * rows - int(random_in(0, 3));  // for tile registers
    const Int m = (one_in(3) ? tall : rows) * random_in(1, 2),
              n = width * lanes - one_of<Int>({0, random_in(0, lanes - 1)});
    const Int k = 4 * one_of({random_in(1, 6), random_in(1, 3 * lanes)});
    const Array a = matrix(of_a, m, k), b = matrix(of_b, k, n), c(result, {m, n});
    const Numbers product = contract("ik,kj,ij", a, b, c);
    Problem problem = problem_of("ik,kj,ij", a, b, c);
    problem.types.format[A].has_seven_bits = of_a.least == 0 && of_a.most == 127;
    problem.types.format[B].has_seven_bits = of_b.least == 0 && of_b.most == 127;
    for (const Plan& choice : lane_choices(problem, isa())) {
      if (choice.k_pack.size == 1) continue;
      Schedule schedule{choice.choice, {}, {one_in(3), one_in(3)}, {rows, width}, 1};
      if (has_tile_registers(*choice.family)) schedule.tile = {tall, (width + 1) / 2};
      for (const Axis& axis : choice.axes)
        schedule.cache_blocks.push_back(one_in(5) ? random_in(1, axis.extent) : axis.extent);
      const std::optional<Plan> plan = scheduled_plan(problem, isa(), schedule);
      if (!plan) continue;
      INFO(plan->name(), "\n", plan->key());
      expect_operation(Gemm(*plan, 1), a, b, c, product);
      families.insert(plan->family);
    }
  }
  return families;
}

}  // namespace

TEST(every_tile_of_every_instruction) {
  std::set<const Family*> tried = expect_tiles(kBfloat16, kBfloat16, TILEMUL_BFLOAT16);
  for (Range a : {kInt8, kUint8, kSevenBits, kInt16}) {
    for (Range b : {kInt8, kUint8, kSevenBits, kInt16})
      tried.merge(expect_tiles(a, b, TILEMUL_INT32));
  }
  for (Range both : {kInt8, kUint8, kInt16, kUint16})
    tried.merge(expect_tiles(both, both, both.dtype));
  // Of two families for the same types, the slower is tried in a run that disables the faster.
  std::set<std::tuple<DType, DType, bool>> served;
  for (const auto& [set, family] : dot_product_families(isa())) {
    const std::string instruction = family->instruction;
    INFO(instruction);
    const bool is_fastest =
        served.emplace(family->packed[A], family->packed[B], has_tile_registers(*family)).second;
    CHECK(tried.count(family) == is_fastest);
  }
  // An emulator has every instruction, and must not let one pass untried.
#ifdef TILEMUL_IS_EMULATED
  if (!std::getenv("TILEMUL_DISABLE_CPU_FEATURES"))
    CHECK(Int(dot_product_families(isa()).size()) == isa().k_packs->count);
#endif
}

TEST(the_self_test_finds_a_wrong_kernel) {
  [[maybe_unused]] int tried = 0;
  for (const auto& [set, family] : dot_product_families(isa())) {
    if (!has_tile_registers(*family)) continue;
    ++tried;
    Family wrong = *family;
    CHECK(passes_self_test(wrong));
    wrong.packed[one_of({A, B})] = DType::float16;
    if (is_integer(family->accumulator)) {
      wrong = *family;
      wrong.packed[B] = is_signed(wrong.packed[B]) ? DType::uint8 : DType::int8;
    }
    CHECK(!passes_self_test(wrong));
  }
#ifdef TILEMUL_MODELS_AMX
  if (!std::getenv("TILEMUL_DISABLE_CPU_FEATURES") && isa().vector_bytes == 64) CHECK(tried == 5);
#endif
}

TEST(a_plan_looks_at_the_bytes_of_each_call) {
  const Int m = 40, k = 64, n = 48;
  for (const auto& [narrow, wide] :
       {std::pair(kSevenBits, kUint8), std::pair(kSignedSevenBits, kInt8)}) {
    for (bool is_first : {true, false}) {
      Array a = matrix(is_first ? narrow : kInt8, m, k),
            b = matrix(is_first ? kInt8 : narrow, k, n);
      const Array c(TILEMUL_INT32, {m, n});
      Array& changed = is_first ? a : b;
      tilemul_plan* const plan = plan_contraction("ik,kj,ij", a, b, c);
      for (Int stray : {Int{0}, k + 1, m * k - 1, Int{-1}}) {
        for (Number& value : changed.values) value.real = 127;
        if (stray >= 0) changed.values[stray].real = wide.least + (wide.least == 0) * wide.most;
        changed.write_values();
        expect_scaled(c, contract("ik,kj,ij", a, b, c), [&](Number alpha, Number beta) {
          CHECK_OK(tilemul_execute(plan, alpha, a.data(), b.data(), beta, c.data()));
        });
      }
      tilemul_plan_destroy(plan);
    }
  }
}

TEST(a_sum_of_any_length) {
  for (Int k = 1; k < 20; ++k) {
    expect_contraction("ik,kj,ij", matrix(kUint8, 30, 200 + k), matrix(kInt8, 200 + k, 35),
                       Array(TILEMUL_INT32, {30, 35}));
  }
}
