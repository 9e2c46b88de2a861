// Every kernel in the instruction set's tables, each on a problem made for it.
#include "ops/gemm/gemm.h"
#include "plan/cache_blocks.h"
#include "plan/choices.h"
#include "schedules.h"

using namespace tilemul;

namespace {

constexpr std::pair<DType, tilemul_dtype> kStoredTypes[] = {
    {DType::float32, TILEMUL_FLOAT32},     {DType::float64, TILEMUL_FLOAT64},
    {DType::complex64, TILEMUL_COMPLEX64}, {DType::complex128, TILEMUL_COMPLEX128},
    {DType::int32, TILEMUL_INT32},         {DType::int64, TILEMUL_INT64},
    {DType::float16, TILEMUL_FLOAT16},     {DType::bfloat16, TILEMUL_BFLOAT16}};

// The planner is bypassed: it would never choose some of these tiles.
void expect_tile(DType stored, tilemul_dtype dtype, Kernel kernel, int rows, int width) {
  Problem problem;
  problem.types.result = accumulator_of(stored);
  for (Format& format : problem.types.format) format.type = problem.types.result;
  problem.types.format[kernel == Kernel::dot ? A : B].type = stored;
  Plan plan(problem, isa());
  plan.kernel = kernel, plan.lane_axes = 1;
  plan.mr = rows, plan.nr = std::max(width, 1);
  const Int vector = plan.vector_lanes();
  const Int ragged = one_in(2) && width != 1 ? random_in(0, vector - 1) : 0;
  const Int lanes = width == 0 ? random_in(1, vector - 1) : width * vector - ragged;
  Int sizes[4] = {random_in(1, 2), rows * random_in(1, 2), lanes, random_in(1, 11)};  // by role
  if (kernel == Kernel::lanewise) std::swap(sizes[0], sizes[2]);
  if (kernel == Kernel::dot)
    sizes[2] = width * random_in(1, 2), sizes[3] = random_in(1, 6 * vector);

  std::vector<Role> roles{plan.lane_role()};
  for (Role role : {Role::batch, Role::m, Role::n, Role::k}) {
    if (role != roles[0]) roles.push_back(role);
  }
  for (Role role : roles)
    plan.axes.push_back({sizes[int(role)], {0, 0, 0}, sizes[int(role)], role, 0});
  std::vector<Array> arrays;
  std::string labels;
  for (int operand : {A, B, C}) {
    const bool is_widened = is_half(stored) && operand != plan.streamed();
    const DType type = plan.types.format[operand].type;
    std::vector<Axis*> axes;  // fastest first
    for (Axis& axis : plan.axes) {
      if (has(operand, axis.role)) axes.push_back(&axis);
    }
    if (one_in(2)) std::swap(axes[1], axes[2]);
    if (!has(operand, plan.lane_role())) axes = shuffled(axes);
    Sizes extents, strides;
    Int step = 1;
    for (Axis* axis : axes) {
      extents.push_back(axis->extent), strides.push_back(step), labels += *name_of(axis->role);
      axis->stride[operand] = step * size_of(type);
      step = step * axis->extent + one_in(4);
    }
    arrays.emplace_back(is_widened ? tilemul_dtype{TILEMUL_FLOAT32} : dtype, extents, strides);
    if (operand == C) break;
    plan.types.conj[operand] = arrays[operand].conjugate = is_complex(stored) && one_in(2);
    plan.packed[operand] = !is_half(stored) && one_in(4);
    labels += ",";
  }

  INFO(plan.describe_kernel(), "\n", plan.key());
  expect_operation(Gemm(plan, 1), arrays[A], arrays[B], arrays[C],
                   contract(labels, arrays[A], arrays[B], arrays[C]));
}

}  // namespace

TEST(every_tile) {
  for (const auto& [stored, dtype] : kStoredTypes) {
    for (Kernel kernel : {Kernel::outer, Kernel::lanewise, Kernel::dot}) {
      const Family& family = family_for(isa(), accumulator_of(stored));
      const TileTable& table = kernels_for(family, {stored})->tiles[int(kernel)];
      const bool has_one_lane = isa().vector_bytes == size_of(stored);
      for (int rows = 1; rows <= kMaxMr; ++rows) {
        for (int width = has_one_lane; width <= kMaxNr; ++width) {
          if (!table.by_shape[rows - 1][width]) continue;
          for (int round = 0; round < 12; ++round) expect_tile(stored, dtype, kernel, rows, width);
        }
      }
    }
  }
}

TEST(every_tiny_tile) {
  if (std::string(isa().name) == "generic") return;  // it has none
  for (tilemul_dtype dtype = TILEMUL_FLOAT32; dtype <= TILEMUL_COMPLEX128; ++dtype) {
    int tried = 0;
    for (Int shape = 0; shape < 4 * kMaxTinySide * kMaxTinySide; ++shape) {
      const Int k = shape % kMaxTinySide + 1, n = shape / kMaxTinySide % kMaxTinySide + 1;
      const Int count = random_in(2, 40), m = shape / 64 % 2 ? k : random_in(1, 9);
      const auto stack = [&](Int rows, Int columns) {
        const Sizes extents{count, rows, columns};
        return Array(dtype, extents, shape < 128 ? row_major(extents) : random_strides(extents));
      };
      Array a = stack(m, k), b = stack(k, n), c = stack(m, n);
      a.conjugate = one_in(2), b.conjugate = one_in(2);
      const Numbers product = contract("pik,pkj,pij", a, b, c);
      for (const Plan& plan : candidate_plans(problem_of("pik,pkj,pij", a, b, c), isa())) {
        if (!plan.tiny_kernel(plan.cache_block().lanes, plan.nr)) continue;
        INFO(plan.name(), "\n", plan.key());
        ++tried;
        expect_operation(Gemm(plan, 1), a, b, c, product);
      }
    }
    CHECK(tried >= 20);
  }
}

TEST(every_stationary_tile) {
  for (tilemul_dtype dtype :
       {TILEMUL_FLOAT32, TILEMUL_FLOAT64, TILEMUL_FLOAT16, TILEMUL_BFLOAT16}) {
    int tried = 0;
    for (int round = 0; round < 60; ++round) {
      const Int m = one_of<Int>({1, 2, 4, 5, 13}), k = random_in(32, 70), n = random_in(33, 150);
      const Array a(dtype, {m, k}), b(dtype, {k, n}, {n + random_in(0, 3), 1}), c(dtype, {m, n});
      const Problem problem = problem_of("ik,kj,ij", a, b, c);
      Plan sized = lane_choices(problem, isa())[0];
      if (!size_for_stationary_b(sized)) continue;
      Schedule schedule = schedule_of(sized);
      schedule.cache_blocks[0] = random_in(n / 3, n), schedule.split_k = random_in(1, 3);
      schedule.tile = {1, int(random_in(1, 3))};
      const std::optional<Plan> plan = scheduled_plan(problem, isa(), schedule);
      if (!plan) continue;
      INFO(plan->name(), "\n", plan->key());
      tried += plan->is_b_stationary();
      expect_operation(Gemm(*plan, 2), a, b, c, contract("ik,kj,ij", a, b, c), 2);
    }
    CHECK(tried >= 20);
  }
}

TEST(every_tile_that_packs) {
  if (std::string(isa().name) == "generic") return;  // it has none
  for (tilemul_dtype dtype : {TILEMUL_FLOAT32, TILEMUL_FLOAT64}) {
    int tried = 0;
    for (int shape = 0; shape < 3 * kMaxMr * kMaxNr; ++shape) {
      const int rows = shape % kMaxMr + 1, width = shape / kMaxMr % kMaxNr + 1;
      const Int lanes = isa().vector_bytes / (dtype == TILEMUL_FLOAT32 ? 4 : 8);
      const Int m = rows * random_in(1, 3), k = one_in(4) ? random_in(385, 450) : random_in(9, 40);
      const Int n = width * lanes * random_in(1, 2) - (width > 1) * random_in(0, lanes - 1);
      const Array a(dtype, {m, k}, {k, 1}), b(dtype, {k, n}, {n + random_in(0, 3), 1}),
          c(dtype, {m, n});
      const Problem problem = problem_of("ik,kj,ij", a, b, c);
      const Sizes blocks{n, one_of<Int>({m, rows}), one_of({k, k - 1, k / 2})};
      const auto plan =
          scheduled_plan(problem, isa(), {0, blocks, {one_in(2), true}, {rows, width}, 1});
      if (!plan || !plan->packs_b_in_tiles()) continue;
      INFO(plan->name(), "\n", plan->key());
      ++tried;
      expect_operation(Gemm(*plan, 1), a, b, c, contract("ik,kj,ij", a, b, c));
    }
    CHECK(tried >= 10);
  }
}

// The axis that the subtotals cut may be the loop's, or any of the segments'.
TEST(subtotals_of_several_axes) {
  for (int round = 0; round < 24; ++round) {
    const tilemul_dtype dtype = one_of({TILEMUL_FLOAT32, TILEMUL_COMPLEX64});
    const Sizes depth = shuffled(one_of({Sizes{2, 1, 401}, Sizes{3, 7, 50}, Sizes{5, 2, 193}}));
    const Int m = random_in(2, 9), n = random_in(2, 20);
    const Array a(dtype, {m, depth[0], depth[1], depth[2]}),
        b(dtype, {depth[0], depth[1], depth[2], n}), c(dtype, {m, n});
    const Problem problem = problem_of("ipqr,pqrj,ij", a, b, c);
    const Numbers product = contract("ipqr,pqrj,ij", a, b, c);
    Schedule schedule{0, {}, {one_in(2), one_in(2)}, {0, 0}, 1};
    const std::vector<Plan> choices = lane_choices(problem, isa());
    for (const Axis& axis : choices[0].axes) schedule.cache_blocks.push_back(axis.extent);
    const Plan plan = scheduled_plan(problem, isa(), schedule).value();
    INFO(plan.name(), "\n", plan.key());
    REQUIRE(plan.sums_by_subtotals());
    expect_operation(Gemm(plan, 1), a, b, c, product);
  }
}
