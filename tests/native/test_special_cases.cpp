// Products that can be had for less: an array times itself, real times complex, and the 3M method.
#include "ops/gemm/gemm.h"
#include "ops/gemm/special_cases.h"
#include "plan/recast.h"
#include "schedules.h"

using namespace tilemul;

namespace {

// Every candidate, on the same memory twice and then on another array of the same strides.
void expect_gram(tilemul_dtype dtype, Int count, Int side, Int depth) {
  const Array a(dtype, {count, depth, side}), c(dtype, {count, side, side});
  Array same = a, other(dtype, a.extents, a.strides);
  same.conjugate = other.conjugate = is_complex(dtype) && one_in(2);
  const std::string labels = "pki,pkj,pij";
  const Numbers gram = contract(labels, a, same, c), product = contract(labels, a, other, c);
  const Problem problem = problem_of(labels, a, same, c);
  for (Plan plan : candidate_plans(problem, isa())) {
    if (one_in(2) &&
        plan.choice >= 0) {  // many cache blocks, some of them wholly above the diagonal
      Schedule schedule = schedule_of(plan);
      for (Int& cache_block : schedule.cache_blocks)
        cache_block = random_in(ceil_div(cache_block, 4), cache_block);
      schedule.tile = {0, 0}, schedule.split_k = random_in(1, 3);
      plan = scheduled_plan(problem, isa(), schedule).value_or(plan);
    }
    INFO(plan.name(), "\n", plan.key());
    const int threads = one_of({1, 2, 4});
    const SharedOperation operation = make_gemm(problem, plan, threads);
    for (int round = 0; round < 2; ++round) expect_operation(*operation, a, same, c, gram, threads);
    expect_operation(*operation, a, other, c, product, threads);
  }
}

}  // namespace

TEST(an_array_times_itself) {
  for (tilemul_dtype dtype = TILEMUL_FLOAT32; dtype <= TILEMUL_INT64; ++dtype) {
    expect_gram(dtype, 1, random_in(50, 80), 4 * random_in(25, 30));
    expect_gram(dtype, 3, random_in(24, 40), random_in(100, 120));
  }
}

TEST(real_times_complex) {
  for (int round = 0; round < 40; ++round) {
    const tilemul_dtype complex = one_of({TILEMUL_COMPLEX64, TILEMUL_COMPLEX128});
    const tilemul_dtype real = one_of({TILEMUL_FLOAT32, TILEMUL_FLOAT64, TILEMUL_INT8});
    const Int count = one_of({1, 1, 3}), m = random_in(1, 40), k = random_in(1, 60),
              n = random_in(1, 40);
    Array a(round % 2 ? real : complex, {count, m, k}),
        b(round % 2 ? complex : real, {count, k, n});
    a.conjugate = one_in(2), b.conjugate = one_in(2);
    const Array c(complex, {count, m, n});
    expect_contraction("pik,pkj,pij", a, b, c);
    if (a.conjugate || b.conjugate) continue;
    CHECK(!is_complex(searched_plan(problem_of("pik,pkj,pij", a, b, c), isa()).types.result));
  }
}

// Every candidate, so that each operand is packed both along its lines and across them.
TEST(three_real_products_for_a_complex_one) {
  for (int round = 0; round < 4; ++round) {
    const tilemul_dtype dtype = round % 2 ? TILEMUL_COMPLEX64 : TILEMUL_COMPLEX128;
    const Int count = round < 2 ? 1 : 2, m = random_in(22, 25), k = random_in(64, 70),
              n = random_in(64, 70);
    Array a(dtype, {count, m, 3, k}), b(dtype, {count, k, n});
    a.conjugate = one_in(2), b.conjugate = one_in(2);
    const Array c(dtype, {count, m, 3, n});
    const Numbers product = contract("piqk,pkj,piqj", a, b, c);
    const Problem problem = problem_of("piqk,pkj,piqj", a, b, c),
                  three = as_three_products(problem).value();
    const SharedOperation usual =
        make_gemm(problem, best_plan(problem, isa()), 2);  // for complex factors
    for (Plan plan : candidate_plans(three, isa())) {
      Schedule schedule = schedule_of(plan);
      for (int i = 0; i < plan.axes.size(); ++i) {
        if (!plan.axes[i].tag && one_in(2))
          schedule.cache_blocks[i] = random_in(1, plan.axes[i].extent);
      }
      schedule.split_k = random_in(1, 2);
      plan = scheduled_plan(three, isa(), schedule).value_or(plan);
      INFO(plan.name(), "\n", plan.key());
      const Gemm gemm(plan, one_of({1, 2}));
      expect_scaled(c, product, [&](Number alpha, Number beta) {
        char* const inputs[] = {a.data(), b.data()};
        const auto scalar = [](Number x) {
          return Scalar{double(Int(x.real)), double(Int(x.imag))};
        };
        const Operation& operation = alpha.imag == 0 && beta.imag == 0 ? gemm : *usual;
        operation.run({inputs, c.data(), scalar(alpha), scalar(beta), nullptr, 2});
      });
    }
  }
}
