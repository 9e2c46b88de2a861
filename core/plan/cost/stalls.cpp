#include "plan/cost/stalls.h"

#include <cstdlib>

#include "plan/cost/kernel_cost.h"

namespace tilemul {
namespace {

constexpr Int kWays = 8;
constexpr double kTlbPages = 96;

// How far `count` lines, `stride` apart, overfill the sets of L1 that they fall into, from 0 to 1.
// Only a few sets at a time are slow to fill.
double set_conflict(Int stride, Int count) {
  constexpr Int kWayBytes = Int(kL1Bytes) / kWays;
  const Int power = std::min(stride & -stride, kWayBytes);
  if (power < 8 * kLine) return 0;
  const double sets = real(kWayBytes) / real(power);
  const double squared = real(count * count) / (sets * sets * kWays * kWays);
  return squared * squared / (1 + squared * squared) / sets;
}

const Axis* first_row_axis(const Plan& plan) {
  for (const Axis& axis : plan.axes) {
    if (axis.role == Role::m && axis.cache_block > 1) return &axis;
  }
  return nullptr;
}

// The bytes of A's lines that a tile touches in place, for each byte that it uses.
double spread_of_rows(const Plan& plan) {
  Int run = plan.element_bytes();
  const Axis* const first_row = first_row_axis(plan);
  for (int i : plan.by_stride(A)) {
    const Axis& axis = plan.axes[i];
    const bool is_whole = axis.role == Role::k || i < plan.lane_axes;
    if (axis.stride[A] != run || (!is_whole && &axis != first_row)) break;
    run *= is_whole ? axis.cache_block : std::min<Int>(plan.mr, axis.cache_block);
  }
  return real(run + 56) / real(run);
}

}  // namespace

double crowded_bytes(const Plan& plan, int operand, const Footprint& footprint,
                     double cache_bytes) {
  const Int element = plan.stored_bytes(operand), way = Int(cache_bytes) / kWays;
  double most = real(footprint.runs * (footprint.run_bytes + 48));
  const auto power = [&](const Axis& axis) {
    const Int stride = axis.stride[operand];
    return axis.cache_block == 1 || std::abs(stride) <= footprint.run_bytes
               ? element
               : std::min(way, stride & -stride);
  };
  for (const Axis& axis : plan.axes) {
    if (power(axis) <= 128) continue;
    Int bytes = power(axis);
    for (const Axis& other : plan.axes)
      bytes *= power(other) >= power(axis) ? other.cache_block : 1;
    most = std::max(most, real(bytes));
  }
  return most;
}

double stall_cycles(const Plan& plan, const CacheBlockShape& block,
                    const Footprint (&footprints)[3]) {
  const Costs& cost = *plan.costs;
  const double l2 = real(plan.target->l2_bytes), element = real(plan.element_bytes());
  const bool is_dot = plan.kernel == Kernel::dot;
  const double depth = real(block.depth * (is_dot ? block.lanes : 1));
  const double across = real(block.columns * (is_dot ? 1 : block.lanes));
  const double row_tiles = real(ceil_div(block.rows, plan.mr));
  const double tile_width = std::min(across, real(plan.nr * (is_dot ? 1 : plan.vector_lanes())));
  const double batch = real(block.batch), rows = real(block.rows);
  const double a_lanes = plan.kernel == Kernel::lanewise ? tile_width : 1;
  const double bytes[3] = {rows * depth * element * (a_lanes > 1 ? real(block.lanes) : 1),
                           depth * across * element, rows * across * element};

  if (plan.is_b_stationary()) {
    const double all = batch * bytes[C];
    return all * (cost.stationary_sums_past_l1 * misses(all, kL1Bytes) +
                  cost.stationary_sums_past_l2 * misses(all, l2));
  }

  // By how much an operand that is read in place seems to outgrow its bytes.
  double in_l1[3] = {1, 1, 1}, in_l2[3] = {1, 1, 1};
  for (int operand : {A, B, C}) {
    if (plan.packed[operand]) continue;
    const double dense = real(footprints[operand].elements) * element;
    in_l1[operand] =
        std::clamp(crowded_bytes(plan, operand, footprints[operand], kL1Bytes) / dense, 1.0, 64.0);
    in_l2[operand] =
        std::clamp(crowded_bytes(plan, operand, footprints[operand], l2) / dense, 1.0, 64.0);
  }

  // Each row of tiles reads all of B, and each tile its own rows of A.
  const double spread = plan.packed[A] ? 1 : spread_of_rows(plan);
  const double a_panel = bytes[A] / row_tiles * std::max(in_l1[A], spread),
               b_panel = depth * tile_width * element;
  const double b_reads = bytes[B] * (row_tiles - 1);
  const double resident =
      bytes[B] * in_l2[B] + cost.rivals_of_b * (bytes[A] * in_l2[A] + bytes[C] * in_l2[C]);
  double cycles =
      b_reads * (cost.b_reread_past_l1 * misses(bytes[B] * in_l1[B] + a_panel, kL1Bytes) +
                 cost.b_reread_past_l2 * misses(resident, 3 * l2));
  if (bytes[B] > l2 / 2 && plan.cache_blocks_of(Role::m) > 1) {
    const double streamed = footprints[A].bytes + footprints[C].bytes;
    cycles += bytes[B] * row_tiles * cost.b_reread_beside_memory *
              misses(streamed, kUsableL3Bytes) * misses_past_half(bytes[B], l2);
  }
  cycles += bytes[C] * (cost.c_past_l1 * misses(bytes[C] * in_l1[C], kL1Bytes) +
                        cost.c_past_l2 * misses(bytes[C] * in_l2[C], l2));
  cycles += bytes[A] * (spread - 1) *
            (cost.unused_a + cost.unused_a_past_l1 * misses(a_panel + b_panel, kL1Bytes) *
                                 (across / tile_width - 1));
  if (is_dot) {
    const double again = plan.cache_blocks_of(Role::m) > 1 ? b_reads + bytes[B] : b_reads;
    const double missing = misses_past_half(bytes[B], l2);
    return batch * (cycles * cost.dot_stalls + again * missing * cost.dot_b_past_l2);
  }

  // A step that lands on a new line, with nothing to have fetched it.
  const double steps = real(block.depth) * row_tiles * across / tile_width;
  const int step = plan.step_axis();
  for (int operand : {A, B}) {
    // Only A's packer goes along the steps.
    if (step < 0 || (operand == B && plan.packed[B])) continue;
    const Int stride = std::abs(plan.axes[step].stride[operand]);
    const Footprint& stored = footprints[operand];
    const double lines =
        stride > kLine ? real(stored.runs * (stored.run_bytes / kLine + 1)) / batch : 0;
    const double pages = real(plan.axes[step].cache_block) * std::min(real(stride) / kPage, 1.0);
    const double past_tlb = lines * misses(stored.bytes, 3 * l2) * misses(pages, kTlbPages);
    if (plan.packed[operand]) {
      cycles += cost.packed_line_of_many_pages * past_tlb;
      continue;
    }
    const double far_lines = lines * misses(stored.bytes, l2);
    cycles += far_lines * (operand == A ? cost.a_line_by_steps : cost.b_line_by_steps) +
              past_tlb * cost.line_of_many_pages;
    const double missing = misses(operand == A ? a_panel : bytes[B] * in_l1[B], kL1Bytes);
    const double conflict = set_conflict(stride, block.depth);
    if (operand == B) {
      const double miss = stride > 512 ? cost.b_far_step_miss : cost.b_near_step_miss;
      cycles += steps * (cost.b_step_in_place + miss * missing + cost.b_step_conflict * conflict);
    } else if (stride >= kLine) {
      cycles += steps * (cost.a_step_in_place + cost.a_step_miss * missing +
                         cost.a_step_conflict * conflict);
    }
  }
  if (const Axis* const row = first_row_axis(plan)) {
    // Beside its rows, a tile keeps lines of the other operands in each set.
    const auto conflict = [&](int operand) {
      const Int lines = std::min<Int>(row->cache_block, plan.mr) + 2;
      return plan.packed[operand] ? 0 : set_conflict(row->stride[operand], lines);
    };
    cycles +=
        steps * cost.a_rows_conflict * conflict(A) + bytes[C] * cost.c_rows_conflict * conflict(C);
  }
  return batch * cycles;
}

double packing_stalls(const Plan& plan, int operand, const Footprint& footprint) {
  const Costs& cost = *plan.costs;
  const double l2 = real(plan.target->l2_bytes),
               bytes = real(footprint.elements * plan.element_bytes());
  const AxisList lanes = plan.packed_lanes(operand);
  const bool transposes =
      !lanes.empty() && plan.axes[lanes[0]].stride[operand] != plan.stored_bytes(operand);
  const double crowded =
      operand == C ? cost.unpacked_to_crowded_sets : cost.packed_from_crowded_sets;
  const double across = operand == C ? cost.unpacked_across : cost.packed_across;
  return cost.packed_past_l1 * misses(bytes, kL1Bytes) + cost.packed_past_l2 * misses(bytes, l2) +
         crowded * misses(crowded_bytes(plan, operand, footprint, kL1Bytes) - bytes, 8 * kL1Bytes) +
         (transposes ? across * misses(footprint.bytes, l2) : 0);
}

}  // namespace tilemul
