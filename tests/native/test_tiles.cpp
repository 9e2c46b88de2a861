// Every kernel in the instruction set's tables, each on a problem made for it.
#include "plan/boxes.h"
#include "plan/planner.h"
#include "reference.h"
#include "run/product.h"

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
  plan.tile_rows = rows, plan.tile_columns = std::max(width, 1);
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

  context = plan.describe_kernel() + "\n" + plan.key();
  const Product product(plan, 1);
  expect_scaled(arrays[C], contract(labels, arrays[A], arrays[B], arrays[C]),
                [&](Number alpha, Number beta) {
                  const auto scalar = [](Number x) {
                    return Scalar{double(Int(x.real)), double(Int(x.imag)), Int(x.real)};
                  };
                  char* const inputs[] = {arrays[A].data(), arrays[B].data()};
                  product.run({inputs, arrays[C].data(), scalar(alpha), scalar(beta)});
                });
}

}  // namespace

TEST(every_tile) {
  for (const auto& [stored, dtype] : kStoredTypes) {
    for (Kernel kernel : {Kernel::outer, Kernel::lanewise, Kernel::dot}) {
      const Family& family = family_for(isa(), accumulator_of(stored), stored, stored);
      const TileTable& table = kernels_for(family, {stored})->tiles[int(kernel)];
      const bool has_one_lane = isa().vector_bytes == size_of(stored);
      for (int rows = 1; rows <= kMaxTileRows; ++rows) {
        for (int width = has_one_lane; width <= kMaxTileColumns; ++width) {
          if (!table.by_shape[rows - 1][width]) continue;
          for (int round = 0; round < 12; ++round) expect_tile(stored, dtype, kernel, rows, width);
        }
      }
    }
  }
}
