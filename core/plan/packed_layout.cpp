#include "plan/packed_layout.h"

#include <tuple>

#include "plan/patch.h"
#include "plan/quantized.h"

namespace tilemul {
namespace {

// Rows a multiple of 1 KiB apart would fight over a few cache sets.
Int skewed(Int bytes) { return bytes % 1024 == 0 ? bytes + 64 : bytes; }

// A's quantization blocks are packed with their scales. B is a QuantizedMatrix, after which follow
// its values and scales if they are transposed.
void lay_out_quantized(const Plan& plan, int operand, View& view) {
  const CacheBlockShape shape = plan.cache_block();
  if (operand == A) {
    view.stride[kAxisM] =
        round_up(shape.depth * (input_block_bytes(plan) + sizeof(InputScale)), 64);
    view.bytes = shape.rows * view.stride[kAxisM];
  } else {
    view.bytes =
        kMatrixBytes + plan.weights.is_transposed * transposed_bytes(shape.lanes, shape.depth);
  }
}

}  // namespace

View view_of(const Plan& plan, int operand) {
  View view;
  const Axes& axes = plan.axes;
  for (const Axis& axis : axes) view.stride.push_back(axis.stride[operand]);
  view.element_bytes = plan.stored_bytes(operand);
  if (!plan.packed[operand]) return view;
  if (plan.quantizes_a() && operand != C) return lay_out_quantized(plan, operand, view), view;
  const bool is_patch = plan.packs_patch && plan.is_window(operand);
  if (is_patch && plan.overlapped) {
    view = view_of(patch_plan(plan), operand);
    return overlap_strides(plan, view.stride), view;
  }

  view.element_bytes = plan.element_bytes();
  view.lanes = plan.packed_lanes(operand);
  Int bytes = view.element_bytes;
  const auto stack = [&](int axis) {
    view.stride[axis] = bytes;
    bytes *= axes[axis].cache_block;
  };
  const auto stack_role = [&](Role role) {
    for (int i = 0; i < axes.size() && has(operand, role); ++i) {
      if (axes[i].role == role && !view.lanes.contains(i)) stack(i);
    }
  };
  for (int axis : view.lanes) stack(axis);
  const Int vector_bytes = plan.target->vector_bytes;
  const Int vectors = ceil_div(bytes, vector_bytes);
  // What a tile passes over lies in one panel.
  const bool in_panels =
      operand == B ? plan.kernel == Kernel::outer : operand == C && plan.is_b_stationary();
  if (in_panels && !is_patch) {
    bytes = plan.nr * vector_bytes;
    stack_role(operand == B ? Role::k : Role::m);
    view.panel_bytes = skewed(bytes);
    bytes = view.panel_bytes * ceil_div(vectors, plan.nr);
  } else {
    bytes = skewed(vectors * vector_bytes);
    stack_role(Role::k);
    stack_role(Role::m);
  }
  for (Role role : {Role::n, Role::batch}) stack_role(role);
  view.bytes = round_up(bytes, 64);
  return view;
}

bool packs_alike(const Plan& plan, const Plan& other, int operand) {
  const View view = view_of(plan, operand), other_view = view_of(other, operand);
  const auto traits = [&](const Plan& x, const View& packed) {
    const Format& format = x.types.format[operand];
    return std::tuple(x.packed[operand], x.family, x.kernel, x.stored[operand], x.types.result,
                      format.type, format.byte_swapped, format.rounded_to, x.k_pack.size,
                      x.k_pack.stride[operand], x.no_terms, x.quantizes_a() ? x.mr : 0,
                      x.weights.columns, x.weights.format, packed.panel_bytes ? x.nr : 0,
                      packed.bytes, packed.panel_bytes, x.axes.size());
  };
  if (plan.tables || other.tables || plan.window || other.window ||
      traits(plan, view) != traits(other, other_view) || !(view.lanes == other_view.lanes)) {
    return false;
  }
  for (int i = 0; i < plan.axes.size(); ++i) {
    const Axis &x = plan.axes[i], &y = other.axes[i];
    if (x.role != y.role) return false;
    if (has(operand, x.role) &&
        std::tie(x.extent, x.cache_block, x.stride[operand], view.stride[i]) !=
            std::tie(y.extent, y.cache_block, y.stride[operand], other_view.stride[i])) {
      return false;
    }
  }
  return true;
}

}  // namespace tilemul
