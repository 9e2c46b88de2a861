#include "plan/plan.h"

#include <cstdlib>
#include <utility>

#include "microkernels/weight_format.h"

namespace tilemul {

Plan::Plan(const Problem& problem, const Isa& isa, const Family& kernels)
    : Problem(problem), target(&isa), costs(&costs_of(isa)), family(&kernels) {
  const DType sum = types.accumulator();
  if (has_planes) {
    for (int operand : {A, B, C}) stored[operand] = &kernels.planes[operand];
    return;
  }
  for (int operand : {A, B}) stored[operand] = kernels_for(*family, types.format[operand]);
  // A narrow result wraps before it reaches a wide C.
  if (is_integer(sum) && size_of(types.result) != size_of(sum)) return;
  stored[C] = kernels_for(k_pack.size == 1 ? kernels : family_for(isa, sum), types.format[C]);
}

const TileTable& Plan::tiles() const {
  const bool widens = !packed[streamed()] && is_widened(streamed());
  return (widens ? stored[streamed()] : family->stored)->tiles[static_cast<int>(kernel)];
}

bool Plan::sums_by_subtotals() const {
  const auto is_sparse = [](const Axis& axis) { return axis.tag && axis.role != Role::batch; };
  return (types.result == DType::float32 || types.result == DType::complex64) &&
         kernel == Kernel::outer && !window && !quantizes_a() && !is_chained() &&
         (packed[B] || is_plain(B)) && std::none_of(axes.begin(), axes.end(), is_sparse);
}

bool Plan::packs_b_in_tiles() const {
  if (!packed[B] || kernel != Kernel::outer || lane_axes != 1 || !is_plain(B) || window || tables ||
      weights.format || is_triangle || axes[0].stride[B] != element_bytes() || k_pack.size > 1 ||
      !tiles().packing[mr - 1][nr]) {
    return false;
  }
  const int step = step_axis();
  for (int i = 0; i < axes.size(); ++i) {
    const Axis& axis = axes[i];
    if (axis.tag || (i > 0 && i != step && axis.role != Role::m && axis.cache_block > 1))
      return false;
  }
  // A tile goes down B's columns, which is slow unless L2 holds it beside its copy and the next
  // one.
  if (step < 0 || axes[step].cache_block <= kMaxTinySide ||
      elements_per_block(B) * element_bytes() > target->l2_bytes / 4) {
    return false;
  }
  return packed[A] ? packed_lanes(A).contains(step) : axes[step].stride[A] == element_bytes();
}

int Plan::stationary_depth() const {
  return kernel == Kernel::outer && stored[B] ? stored[B]->tiles[int(kernel)].stationary_depth : 0;
}

// A plan takes those kernels if its cache blocks are just as deep as their tile of B, in a dense
// product with a longer sum and one axis of rows.
bool Plan::is_b_stationary() const {
  const int step = packed[B] || lane_axes != 1 || !stored[C] || window ? -1 : step_axis();
  if (step < 0 || axes[step].cache_block != stationary_depth() ||
      axes[step].cache_block == axes[step].extent)
    return false;
  int row_axes = 0;
  for (int i = 0; i < axes.size(); ++i) {
    if (axes[i].tag || (axes[i].role == Role::k && axes[i].cache_block > 1 && i != step))
      return false;
    row_axes += axes[i].role == Role::m;
  }
  return row_axes <= 1 && extent_of(Role::m) <= kMostStationaryRows && !tables && !is_chained();
}

// Whether a dense product sums along one axis, and that is short enough for the tiny kernels.
bool Plan::has_tiny_sums() const {
  Int depth = 1;
  for (const Axis& axis : axes) {
    if (axis.tag || (axis.role == Role::k && std::exchange(depth, axis.extent) > 1)) return false;
  }
  return depth <= kMaxTinySide;
}

bool Plan::has_shallow_sums() const {
  return kernel != Kernel::dot && kernel != Kernel::sliding &&
         extent_of(Role::k) <= kMaxShallowTerms && k_pack.size == 1 &&
         !is_integer(types.accumulator()) && (packed[B] || is_plain(B)) && !is_chained();
}

MicroKernel Plan::tiny_kernel(Int lanes, int tile_width) const {
  if (lanes > kMaxTinySide || lanes > tile_width * vector_lanes() || kernel != Kernel::outer ||
      !family->tiny || !(packed[B] || is_plain(B)) || !has_tiny_sums()) {
    return nullptr;
  }
  const CacheBlockShape shape = cache_block();
  if (shape.columns > 1 || shape.depth != extent_of(Role::k) || tables || window) return nullptr;
  for (const Axis& axis : axes) {  // rows or matrices that span two axes are not evenly spaced
    const Int of_role = axis.role == Role::m       ? shape.rows
                        : axis.role == Role::batch ? shape.batch
                                                   : axis.cache_block;
    if (axis.cache_block > 1 && axis.cache_block < of_role) return nullptr;
  }
  return family->tiny->by_shape[shape.depth - 1][lanes - 1];
}

CacheBlockShape Plan::cache_block() const {
  Int lanes = 1, by_role[4] = {1, 1, 1, 1};
  for (int i = 0; i < axes.size(); ++i) {
    (i < lane_axes ? lanes : by_role[int(axes[i].role)]) *= axes[i].cache_block;
  }
  return {lanes, by_role[int(Role::batch)], by_role[int(Role::m)], by_role[int(Role::n)],
          by_role[int(Role::k)]};
}

Int Plan::elements_per_block(int operand) const {
  Int count = 1;
  for (const Axis& axis : axes) count *= has(operand, axis.role) ? axis.cache_block : 1;
  return count;
}

Footprint Plan::footprint(int operand) const {
  Footprint result;
  const Int element = stored_bytes(operand);
  result.run_bytes = element;
  result.bytes = real(element);
  for (const Axis& axis : axes) {
    if (!has(operand, axis.role)) continue;
    result.elements *= axis.cache_block;
    if (axis.stride[operand] == 0) continue;
    result.bytes *= real(axis.extent);
    if (axis.is_cut()) result.cache_blocks *= axis.cache_blocks();
  }
  for (int i : by_stride(operand)) {
    const Axis& axis = axes[i];
    const Int stride = std::abs(axis.stride[operand]);
    if (result.runs > 1 || stride > result.run_bytes + 32) {
      result.runs *= axis.cache_block;
    } else {
      result.run_bytes += stride * (axis.cache_block - 1);
      result.run_role = axis.role;
    }
  }
  if (is_interleaved(operand)) result.runs *= k_pack.size, result.bytes *= real(k_pack.size);
  return result;
}

Int Plan::cache_blocks_of(Role role) const {
  Int count = 1;
  for (const Axis& axis : axes) {
    if (axis.role == role && axis.is_cut()) count *= axis.cache_blocks();
  }
  return count;
}

Int Plan::output_cache_blocks() const {
  return cache_blocks_of(Role::batch) * cache_blocks_of(Role::m) * cache_blocks_of(Role::n);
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
  const auto moves_by_table = [&](const Axis& axis) {
    return axis.table[operand] && axis.cache_block > 1;
  };
  return tables && std::any_of(axes.begin(), axes.end(), moves_by_table);
}

AxisList Plan::cut_tables(int operand) const {
  AxisList list;
  for (int i = 0; tables && i < axes.size(); ++i) {
    if (axes[i].table[operand] && axes[i].cache_block > 1 && axes[i].is_cut()) list.push_back(i);
  }
  return list;
}

bool Plan::lanes_are_contiguous(int operand) const {
  Int expected = stored_bytes(operand);
  for (int i = 0; i < lane_axes; ++i) {
    if (axes[i].cache_block == 1) continue;
    if (axes[i].stride[operand] != expected) return false;
    // A ragged cut leaves a gap in the last cache block, so only the slowest lane axis may be cut.
    expected = axes[i].cache_block == axes[i].extent ? expected * axes[i].cache_block : INT64_MIN;
  }
  return true;
}

bool Plan::must_pack(int operand) const {
  if (is_window(operand) && window->is_padded) return true;
  for (int i = 0; tables && i < axes.size(); ++i) {
    // Micro-kernels take the offsets of a batch from a list, which a table can fill.
    const bool is_listed = axes[i].role == Role::batch && i >= lane_axes;
    if (axes[i].table[operand] && axes[i].cache_block > 1 && !is_listed) return true;
  }
  if (operand != B && is_b_stationary()) {
    // Read in place, more than four rows of A could crowd a set of the cache.
    const bool suits = cache_block().rows <= 4 && axes[step_axis()].stride[A] == element_bytes();
    if (operand == C || !suits) return true;
  }
  // A tile register is loaded from evenly spaced rows, whose steps are adjacent.
  if (operand != C && has_tile_registers(*family)) {
    const int step = step_axis(), row = first_row_axis();
    if (operand == B || step < 0 || axes[step].stride[A] != element_bytes() ||
        (row >= 0 && axes[row].cache_block < cache_block().rows)) {
      return true;
    }
  }
  // Less than a vector of halves is slow to read.
  const auto widens = [&] {
    return kernel == Kernel::dot ||
           (kernel == Kernel::outer && k_pack.size == 1 && cache_block().lanes >= vector_lanes());
  };
  if (!is_plain(operand) && !(operand == streamed() && is_widened(operand) && widens()))
    return true;
  return has(operand, lane_role()) && !lanes_are_contiguous(operand);
}

AxisList Plan::packed_lanes(int operand) const {
  if (packs_patch && is_window(operand)) return patch_lanes;
  AxisList list;
  if (has(operand, lane_role())) {
    for (int i = 0; i < lane_axes; ++i) list.push_back(i);
    return list;
  }
  if (is_b_stationary()) return {static_cast<std::uint8_t>(step_axis())};
  // Any layout serves a kernel that takes scalars. Rows of K stream best; else fill the vectors.
  const CacheBlockShape shape = cache_block();
  const Int other = operand == A ? shape.depth : shape.columns;
  Role role = operand == A ? Role::k : Role::n;
  if (other < vector_lanes() && other < shape.rows) role = Role::m;
  if (operand == A && is_interleaved(A) && shape.rows >= vector_lanes()) role = Role::m;
  if (std::max(other, shape.rows) < std::min(vector_lanes(), shape.batch)) role = Role::batch;
  if ((window || has_tile_registers(*family)) && operand != C) role = Role::k;
  for (int i = 0; i < axes.size(); ++i) {
    if (axes[i].role != role || (has_planes && axes[i].tag)) continue;
    list.push_back(i);
    if (axes[i].extent % axes[i].cache_block != 0) break;  // an edge cache block has a gap here
  }
  return list;
}

AxisList Plan::run_beside(int operand, const AxisList& lanes) const {
  AxisList run;
  Int expected = stored_bytes(operand);
  for (int i : by_stride(operand)) {
    if (axes[i].cache_block == 1) continue;
    if (lanes.contains(i) || axes[i].stride[operand] != expected) break;
    run.push_back(i);
    expected *= axes[i].cache_block;
  }
  return run;
}

bool Plan::is_chained() const {
  if (extent_of(Role::m) > 1 || kernel == Kernel::lanewise || kernel == Kernel::sliding ||
      has_tile_registers(*family))
    return false;
  if (kernel == Kernel::dot) return extent_of(Role::n) == 1;
  return family->parts == 1 && extent_of(Role::n) <= 2 * vector_lanes() && !has_tiny_sums();
}

int Plan::first_row_axis() const {
  for (int i = lane_axes; i < axes.size(); ++i) {
    if (axes[i].role == Role::m) return i;
  }
  return -1;
}

int Plan::step_axis() const {
  int best = -1;
  for (int i = lane_axes; i < axes.size(); ++i) {
    if (axes[i].role != Role::k) continue;
    if (window) return i;  // its planner has ordered them
    // The first is the nearest in memory, but a very short loop costs more than it saves.
    if (best < 0 || (axes[best].cache_block < 4 && axes[i].cache_block > axes[best].cache_block))
      best = i;
  }
  return best;
}

namespace {

const char* kernel_name(Kernel kernel) {
  constexpr const char* names[] = {"outer", "lanewise", "dot", "sliding"};
  return names[int(kernel)];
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
  return name_of(plan.swapped_operands ? swapped_role(role) : role);
}

}  // namespace

// Stored tunings hold these words, so they cannot change: "box" is the cache block, "sums" split-K.
std::string Plan::name() const {
  using std::to_string;
  std::string text = kernel_name(kernel);
  if (family->instruction) text.append(" ").append(family->instruction);
  text += (swapped_operands ? " ba " : " ab ") + to_string(mr) + "x" + to_string(nr) +
          " pack=" + packed_operands(*this) + " box=";
  for (int i = 0; i < axes.size(); ++i) {
    if (i > 0) text += i == lane_axes ? "|" : ",";
    text += role_name(*this, axes[i].role) + to_string(axes[i].cache_block);
    if (axes[i].is_cut()) text += "/" + to_string(axes[i].extent);
  }
  return split_k > 1 ? text + " sums=" + to_string(split_k) : text;
}

std::string Plan::describe_kernel() const {
  using std::to_string;
  const Int width = nr * (kernel == Kernel::dot ? 1 : vector_lanes());
  std::string text = std::string("kernel: ") + kernel_name(kernel) + " (" + target->name + ", " +
                     name_of(types.accumulator()) +
                     (family->instruction ? std::string(", ") + family->instruction : "") +
                     "), lanes along " + role_name(*this, lane_role()) + ", tile " + to_string(mr) +
                     " x " + to_string(width) + "\ncache block:";
  for (const Axis& axis : axes) {
    text += std::string(" ") + role_name(*this, axis.role) + " " + to_string(axis.cache_block) +
            "/" + to_string(axis.extent);
  }
  if (window && packed[window_operand()])
    text += packs_patch ? "\nwindow: a patch" : "\nwindow: panels";
  if (has_planes) text += "\ncomplex numbers: three real products";
  if (weights.format) text += std::string("\nweights: ") + weights.format->name;
  return text + (axes.empty() ? " one element" : "") + "\npacking: " + packed_operands(*this);
}

}  // namespace tilemul
