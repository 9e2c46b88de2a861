#include "plan/plan.h"

#include <cstdlib>
#include <utility>

namespace tilemul {

Plan::Plan(const Problem& problem, const Isa& isa, const Family& kernels)
    : Problem(problem), target(&isa), costs(&costs_of(isa)), family(&kernels) {
  const DType sum = types.accumulator();
  for (int operand : {A, B}) stored[operand] = kernels_for(*family, types.format[operand]);
  // A narrow result wraps before it reaches a wide C.
  if (is_integer(sum) && size_of(types.result) != size_of(sum)) return;
  stored[C] = kernels_for(group.size == 1 ? kernels : family_for(isa, sum), types.format[C]);
}

const TileTable& Plan::tiles() const {
  const bool widens = !packed[streamed()] && is_widened(streamed());
  return (widens ? stored[streamed()] : family->stored)->tiles[static_cast<int>(kernel)];
}

int Plan::patch_depth() const {
  return kernel == Kernel::outer && stored[B] ? stored[B]->tiles[int(kernel)].patch_depth : 0;
}

// Its boxes are one patch deep, in a dense product with a longer sum and one axis of rows.
bool Plan::takes_patches() const {
  const int step = packed[B] || lane_axes != 1 || !stored[C] ? -1 : step_axis();
  if (step < 0 || axes[step].box != patch_depth() || axes[step].box == axes[step].extent)
    return false;
  int row_axes = 0;
  for (int i = 0; i < axes.size(); ++i) {
    if (axes[i].tag || (axes[i].role == Role::k && axes[i].box > 1 && i != step)) return false;
    row_axes += axes[i].role == Role::m;
  }
  return row_axes <= 1 && extent_of(Role::m) <= kMostPatchRows && !tables && !is_chained();
}

// Along one axis, of a dense product.
bool Plan::has_tiny_sums() const {
  Int depth = 1;
  for (const Axis& axis : axes) {
    if (axis.tag || (axis.role == Role::k && std::exchange(depth, axis.extent) > 1)) return false;
  }
  return depth <= kMaxTinySide;
}

bool Plan::has_shallow_sums() const {
  return kernel != Kernel::dot && extent_of(Role::k) <= kMaxShallowTerms && group.size == 1 &&
         !is_integer(types.accumulator()) && (packed[B] || is_plain(B)) && !is_chained();
}

TileKernel Plan::tiny_kernel(Int lanes, int tile_width) const {
  if (lanes > kMaxTinySide || lanes > tile_width * vector_lanes() || kernel != Kernel::outer ||
      !family->tiny || !(packed[B] || is_plain(B)) || !has_tiny_sums()) {
    return nullptr;
  }
  const BoxShape shape = box();
  if (shape.columns > 1 || shape.depth != extent_of(Role::k) || tables) return nullptr;
  for (const Axis& axis : axes) {
    const Int of_role = axis.role == Role::m       ? shape.rows
                        : axis.role == Role::batch ? shape.sites
                                                   : axis.box;
    if (axis.box > 1 && axis.box < of_role) return nullptr;  // two axes are not evenly spaced
  }
  return family->tiny->by_shape[shape.depth - 1][lanes - 1];
}

BoxShape Plan::box() const {
  Int lanes = 1, by_role[4] = {1, 1, 1, 1};
  for (int i = 0; i < axes.size(); ++i) {
    (i < lane_axes ? lanes : by_role[int(axes[i].role)]) *= axes[i].box;
  }
  return {lanes, by_role[int(Role::batch)], by_role[int(Role::m)], by_role[int(Role::n)],
          by_role[int(Role::k)]};
}

Footprint Plan::footprint(int operand) const {
  Footprint result;
  const Int element = stored_bytes(operand);
  result.run_bytes = element;
  result.bytes = static_cast<double>(element);
  for (const Axis& axis : axes) {
    if (!has(operand, axis.role)) continue;
    result.elements *= axis.box;
    if (axis.stride[operand] == 0) continue;
    result.bytes *= static_cast<double>(axis.extent);
    if (axis.box < axis.extent) result.boxes *= ceil_div(axis.extent, axis.box);
  }
  for (int i : by_stride(operand)) {
    const Axis& axis = axes[i];
    const Int stride = std::abs(axis.stride[operand]);
    if (result.runs > 1 || stride > result.run_bytes + 32) {
      result.runs *= axis.box;
    } else {
      result.run_bytes += stride * (axis.box - 1);
      result.run_role = axis.role;
    }
  }
  if (is_interleaved(operand))
    result.runs *= group.size, result.bytes *= static_cast<double>(group.size);
  return result;
}

Int Plan::boxes_of(Role role) const {
  Int count = 1;
  for (const Axis& axis : axes) {
    if (axis.role == role && axis.box < axis.extent) count *= ceil_div(axis.extent, axis.box);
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

bool Plan::follows_tables(int operand) const {
  const auto moves_by_table = [&](const Axis& axis) { return axis.table[operand] && axis.box > 1; };
  return tables && std::any_of(axes.begin(), axes.end(), moves_by_table);
}

AxisList Plan::cut_tables(int operand) const {
  AxisList list;
  for (int i = 0; tables && i < axes.size(); ++i) {
    if (axes[i].table[operand] && axes[i].box > 1 && axes[i].box < axes[i].extent)
      list.push_back(i);
  }
  return list;
}

bool Plan::lanes_are_contiguous(int operand) const {
  Int expected = stored_bytes(operand);
  for (int i = 0; i < lane_axes; ++i) {
    if (axes[i].box == 1) continue;
    if (axes[i].stride[operand] != expected) return false;
    // A ragged cut leaves a gap in the last box, so only the slowest lane axis may be cut.
    expected = axes[i].box == axes[i].extent ? expected * axes[i].box : INT64_MIN;
  }
  return true;
}

bool Plan::must_pack(int operand) const {
  for (int i = 0; tables && i < axes.size(); ++i) {
    // Kernels take their sites from a list, which a table can fill.
    const bool is_of_sites = axes[i].role == Role::batch && i >= lane_axes;
    if (axes[i].table[operand] && axes[i].box > 1 && !is_of_sites) return true;
  }
  if (operand != B && takes_patches()) {
    // More rows than a patch has steps could crowd a set of the cache.
    const bool suits = box().rows <= 4 && axes[step_axis()].stride[A] == element_bytes();
    if (operand == C || !suits) return true;
  }
  // Less than a vector of halves is slow to read.
  const auto widens = [&] {
    return kernel == Kernel::dot ||
           (kernel == Kernel::outer && group.size == 1 && box().lanes >= vector_lanes());
  };
  if (!is_plain(operand) && !(operand == streamed() && is_widened(operand) && widens()))
    return true;
  return has(operand, lane_role()) && !lanes_are_contiguous(operand);
}

AxisList Plan::packed_lanes(int operand) const {
  AxisList list;
  if (has(operand, lane_role())) {
    for (int i = 0; i < lane_axes; ++i) list.push_back(i);
    return list;
  }
  if (takes_patches()) return {static_cast<std::uint8_t>(step_axis())};
  // Any layout serves a kernel that takes scalars. Rows of K stream best; else fill the vectors.
  const BoxShape shape = box();
  const Int other = operand == A ? shape.depth : shape.columns;
  Role role = operand == A ? Role::k : Role::n;
  if (other < vector_lanes() && other < shape.rows) role = Role::m;
  if (operand == A && is_interleaved(A) && shape.rows >= vector_lanes()) role = Role::m;
  if (std::max(other, shape.rows) < std::min(vector_lanes(), shape.sites)) role = Role::batch;
  for (int i = 0; i < axes.size(); ++i) {
    if (axes[i].role != role) continue;
    list.push_back(i);
    if (axes[i].extent % axes[i].box != 0) break;  // an edge box has a gap here
  }
  return list;
}

AxisList Plan::run_beside(int operand, const AxisList& lanes) const {
  AxisList run;
  Int expected = stored_bytes(operand);
  for (int i : by_stride(operand)) {
    if (axes[i].box == 1) continue;
    if (lanes.contains(i) || axes[i].stride[operand] != expected) break;
    run.push_back(i);
    expected *= axes[i].box;
  }
  return run;
}

bool Plan::is_chained() const {
  if (extent_of(Role::m) > 1 || kernel == Kernel::lanewise) return false;
  if (kernel == Kernel::dot) return extent_of(Role::n) == 1;
  return family->parts == 1 && extent_of(Role::n) <= 2 * vector_lanes() && !has_tiny_sums();
}

int Plan::step_axis() const {
  int best = -1;
  for (int i = lane_axes; i < axes.size(); ++i) {
    if (axes[i].role != Role::k) continue;
    // The first is the nearest in memory, but a very short loop costs more than it saves.
    if (best < 0 || (axes[best].box < 4 && axes[i].box > axes[best].box)) best = i;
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
  if (family->instruction) text.append(" ").append(family->instruction);
  text += (swapped_operands ? " ba " : " ab ") + to_string(tile_rows) + "x" +
          to_string(tile_columns) + " pack=" + packed_operands(*this) + " box=";
  for (int i = 0; i < axes.size(); ++i) {
    if (i > 0) text += i == lane_axes ? "|" : ",";
    text += role_name(*this, axes[i].role) + to_string(axes[i].box);
    if (axes[i].box < axes[i].extent) text += "/" + to_string(axes[i].extent);
  }
  return k_chunks > 1 ? text + " sums=" + to_string(k_chunks) : text;
}

std::string Plan::describe_kernel() const {
  using std::to_string;
  const Int width = tile_columns * (kernel == Kernel::dot ? 1 : vector_lanes());
  std::string text = std::string("kernel: ") + kernel_name(kernel) + " (" + target->name + ", " +
                     name_of(types.accumulator()) +
                     (family->instruction ? std::string(", ") + family->instruction : "") +
                     "), lanes along " + role_name(*this, lane_role()) + ", tile " +
                     to_string(tile_rows) + " x " + to_string(width) + "\nbox:";
  for (const Axis& axis : axes) {
    text += std::string(" ") + role_name(*this, axis.role) + " " + to_string(axis.box) + "/" +
            to_string(axis.extent);
  }
  return text + (axes.empty() ? " one element" : "") + "\npacking: " + packed_operands(*this);
}

}  // namespace tilemul
