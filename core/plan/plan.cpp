#include "plan/plan.h"

#include <cstdlib>

namespace tilemul {

const KernelSet& Plan::kernels() const {
  const bool reads_half = !packed[streamed()] && types.is_widened(streamed());
  return target->sets[int(reads_half ? types.format[streamed()].type : types.accumulator())];
}

BoxShape Plan::box() const {
  Int lanes = 1, by_role[4] = {1, 1, 1, 1};
  for (int i = 0; i < axes.size(); ++i) {
    (i < lane_axes ? lanes : by_role[int(axes[i].role)]) *= axes[i].tile;
  }
  return {lanes, by_role[int(Role::batch)], by_role[int(Role::m)], by_role[int(Role::n)],
          by_role[int(Role::k)]};
}

Footprint Plan::footprint(int operand) const {
  Footprint result;
  const Int element = size_of(types.format[operand].type);
  result.run_bytes = element;
  result.bytes = static_cast<double>(element);
  for (const Axis& axis : axes) {
    if (!has(operand, axis.role)) continue;
    result.elements *= axis.tile;
    if (axis.stride[operand] == 0) continue;
    result.bytes *= static_cast<double>(axis.extent);
    if (axis.tile < axis.extent) result.boxes *= ceil_div(axis.extent, axis.tile);
  }
  for (int i : by_stride(operand)) {
    const Axis& axis = axes[i];
    const Int stride = std::abs(axis.stride[operand]);
    if (result.runs > 1 || stride > result.run_bytes + 32) {
      result.runs *= axis.tile;
    } else {
      result.run_bytes += stride * (axis.tile - 1);
      result.run_role = axis.role;
    }
  }
  return result;
}

Int Plan::boxes_of(Role role) const {
  Int count = 1;
  for (const Axis& axis : axes) {
    if (axis.role == role && axis.tile < axis.extent) count *= ceil_div(axis.extent, axis.tile);
  }
  return count;
}

Int Plan::output_boxes() const {
  return boxes_of(Role::batch) * boxes_of(Role::m) * boxes_of(Role::n);
}

AxisList Plan::by_stride(int operand) const {
  AxisList list;
  for (int i = 0; i < axes.size(); ++i) {
    if (axes[i].stride[operand] != 0) list.push_back(i);
  }
  list.sort_by([&](int i) { return std::abs(axes[i].stride[operand]); });
  return list;
}

bool Plan::lanes_are_contiguous(int operand) const {
  Int expected = size_of(types.format[operand].type);
  for (int i = 0; i < lane_axes; ++i) {
    if (axes[i].tile == 1) continue;
    if (axes[i].stride[operand] != expected) return false;
    // A ragged tile leaves a gap in the last box, so only the slowest lane axis may be cut.
    expected = axes[i].tile == axes[i].extent ? expected * axes[i].tile : INT64_MIN;
  }
  return true;
}

bool Plan::must_pack(int operand) const {
  const bool widens = operand == streamed() && kernel != Kernel::lanewise;
  if (!types.is_plain(operand) && !(widens && types.is_widened(operand))) return true;
  return has(operand, lane_role()) && !lanes_are_contiguous(operand);
}

AxisList Plan::packed_lanes(int operand) const {
  AxisList list;
  if (has(operand, lane_role())) {
    for (int i = 0; i < lane_axes; ++i) list.push_back(i);
    return list;
  }
  // Any layout serves a kernel that takes scalars. Rows of K stream best; else fill the vectors.
  const BoxShape shape = box();
  const Int other = operand == A ? shape.depth : shape.columns;
  Role role = operand == A ? Role::k : Role::n;
  if (other < vector_lanes() && other < shape.rows) role = Role::m;
  if (std::max(other, shape.rows) < std::min(vector_lanes(), shape.sites)) role = Role::batch;
  for (int i = 0; i < axes.size(); ++i) {
    if (axes[i].role != role) continue;
    list.push_back(i);
    if (axes[i].extent % axes[i].tile != 0) break;  // an edge box has a gap here
  }
  return list;
}

AxisList Plan::run_beside(int operand, const AxisList& lanes) const {
  AxisList run;
  Int expected = size_of(types.format[operand].type);
  for (int i : by_stride(operand)) {
    if (axes[i].tile == 1) continue;
    if (lanes.contains(i) || axes[i].stride[operand] != expected) break;
    run.push_back(i);
    expected *= axes[i].tile;
  }
  return run;
}

bool Plan::is_chained() const {
  if (extent_of(Role::m) > 1 || kernel == Kernel::lanewise) return false;
  if (kernel == Kernel::dot) return extent_of(Role::n) == 1;
  const DType sum = types.accumulator();
  return !is_complex(sum) && sum != DType::int64 && extent_of(Role::n) <= 2 * vector_lanes();
}

int Plan::step_axis() const {
  int best = -1;
  for (int i = lane_axes; i < axes.size(); ++i) {
    if (axes[i].role != Role::k) continue;
    // The first is the nearest in memory, but a very short loop costs more than it saves.
    if (best < 0 || (axes[best].tile < 4 && axes[i].tile > axes[best].tile)) best = i;
  }
  return best;
}

namespace {

const char* kernel_name(Kernel kernel) {
  return kernel == Kernel::outer ? "outer" : kernel == Kernel::dot ? "dot" : "lanewise";
}

std::string packed_operands(const Plan& plan) {
  std::string names;
  if (plan.packed[plan.swapped_operands ? B : A]) names += "a";
  if (plan.packed[plan.swapped_operands ? A : B]) names += "b";
  if (plan.packed[C]) names += "c";
  return names.empty() ? "none" : names;
}

// In the caller's terms: m belongs to its first operand.
const char* role_name(const Plan& plan, Role role) {
  if (!plan.swapped_operands) return name_of(role);
  return name_of(role == Role::m ? Role::n : role == Role::n ? Role::m : role);
}

}  // namespace

std::string Plan::name() const {
  using std::to_string;
  std::string text = kernel_name(kernel);
  text += (swapped_operands ? " ba " : " ab ") + to_string(tile_rows) + "x" +
          to_string(tile_columns) + " pack=" + packed_operands(*this) + " box=";
  for (int i = 0; i < axes.size(); ++i) {
    if (i > 0) text += i == lane_axes ? "|" : ",";
    text += role_name(*this, axes[i].role) + to_string(axes[i].tile);
    if (axes[i].tile < axes[i].extent) text += "/" + to_string(axes[i].extent);
  }
  return k_chunks > 1 ? text + " sums=" + to_string(k_chunks) : text;
}

std::string Plan::describe_kernel() const {
  using std::to_string;
  const Int width = tile_columns * (kernel == Kernel::dot ? 1 : vector_lanes());
  std::string text = std::string("kernel: ") + kernel_name(kernel) + " (" + target->name + ", " +
                     name_of(types.accumulator()) + "), lanes along " +
                     role_name(*this, lane_role()) + ", tile " + to_string(tile_rows) + " x " +
                     to_string(width) + "\nbox:";
  for (const Axis& axis : axes) {
    text += std::string(" ") + role_name(*this, axis.role) + " " + to_string(axis.tile) + "/" +
            to_string(axis.extent);
  }
  return text + (axes.empty() ? " one element" : "") + "\npacking: " + packed_operands(*this);
}

}  // namespace tilemul
