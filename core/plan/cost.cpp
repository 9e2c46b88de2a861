#include "plan/cost.h"

#include <cstdlib>

namespace tilemul {
namespace {

constexpr double kBoxCycles = 150;  // finding a box and calling into it
constexpr double kLastLevelBytes = 24 << 20;
constexpr Int kL1Bytes = 32 << 10;

double real(Int x) { return static_cast<double>(x); }

// Registers per sum, and issue slots per multiply-add.
double parts_of(DType sum) { return is_complex(sum) || sum == DType::int64 ? 2 : 1; }
double slots_of(DType sum) { return is_integer(sum) ? 1.2 : 1; }

double tile_cycles(const Plan& plan, double rows, double width, double steps, double segments) {
  const DType sum = plan.types.accumulator();
  const double parts = parts_of(sum), products = parts * rows * width;
  double loads = width, finish = 0;
  switch (plan.kernel) {
    case Kernel::outer:
      loads += parts * rows, finish = 12 + 1.2 * products;
      break;
    case Kernel::lanewise:
      loads += rows * width, finish = 12 + 1.2 * products;
      break;
    case Kernel::dot:
      loads += rows, finish = 16 + 3 * products;
      break;
  }
  // Two multiply-adds and two loads a cycle; they get in each other's way a little.
  const double throughput = std::max(products * slots_of(sum), loads) / 2 + 0.04 * (loads + 3);
  // Short sums of neighbouring tiles overlap, which hides the latency of a multiply-add.
  const bool chained = plan.kernel == Kernel::dot && rows * width == 1;
  const double latency = chained || steps * segments <= 4 ? 1.5 : 4.2;
  return segments * (steps * std::max(throughput, latency) + 2) + finish;
}

// Whether this many lines, `stride` apart, fall into too few sets of a cache with 8 ways.
bool aliases(Int stride, Int lines, Int cache_bytes) {
  const Int way = cache_bytes / 8, power = std::min(way, stride & -stride);
  return power > 64 && lines > 8 * way / power;
}

}  // namespace

Int inner_steps(const Plan& plan) {
  const int step = plan.step_axis();
  if (step < 0) return 1;
  // Packed on both sides, the K axes fuse.
  return plan.packed[A] && plan.packed[B] ? plan.box().depth : plan.axes[step].tile;
}

double kernel_cycles(const Plan& plan, const BoxShape& box, Int steps, int tile_rows,
                     int tile_columns) {
  const Int vectors = ceil_div(box.lanes, plan.vector_lanes());
  const bool ragged = box.lanes % plan.vector_lanes() != 0;
  const bool is_dot = plan.kernel == Kernel::dot;
  const Int across = is_dot ? box.columns : vectors;
  const double row_tiles = real(ceil_div(box.rows, tile_rows));
  const double rows = real(box.rows) / row_tiles;
  const double length = is_dot ? real(vectors) + 0.5 * ragged : real(steps);
  const double segments = is_dot ? real(box.depth) : real(box.depth) / real(steps);
  // Tiles come in two widths that differ by one.
  const Int tiles = ceil_div(across, tile_columns), width = across / tiles, wider = across % tiles;
  double cycles = real(tiles - wider) * tile_cycles(plan, rows, real(width), length, segments);
  if (wider) cycles += real(wider) * tile_cycles(plan, rows, real(width + 1), length, segments);
  if (!is_dot && ragged && width == 1 && !wider) cycles += 2 * rows + 0.3 * real(box.depth);
  return real(box.sites) * row_tiles * (real(is_dot ? 1 : box.columns) * cycles + rows);
}

void choose_tile(Plan& plan, const BoxShape& box, Int steps) {
  const TileTable& table = plan.tiles();
  const Int across =
      plan.kernel == Kernel::dot ? box.columns : ceil_div(box.lanes, plan.vector_lanes());
  double best = 0;
  for (int width = 1; width <= std::min<Int>(kMaxTileColumns, across); ++width) {
    int rows = static_cast<int>(std::min<Int>(kMaxTileRows, box.rows));
    while (rows > 0 && !table.by_shape[rows - 1][width]) --rows;
    if (rows == 0) break;
    // B streams from L2, so a taller tile wins a near tie.
    const double cycles = kernel_cycles(plan, box, steps, rows, width) * (1 + 0.15 / rows);
    if (width == 1 || cycles < best)
      best = cycles, plan.tile_rows = rows, plan.tile_columns = width;
  }
}

double in_place_slowdown(const Plan& plan, const BoxShape& box, Int depth) {
  const int step = plan.step_axis();
  if (plan.kernel == Kernel::dot || step < 0) return 1;
  double slowdown = 1;
  for (int operand : {A, B}) {
    const Int stride = std::abs(plan.axes[step].stride[operand]);
    if (plan.packed[operand] || stride <= 128 || depth <= 8) continue;
    const Int across = operand == A ? box.rows : box.lanes * box.columns;
    const bool in_l1 = across * depth * plan.element_bytes() <= kL1Bytes;
    if (aliases(stride, depth, plan.target->l2_bytes / 2)) {
      slowdown += 1;
    } else if (aliases(stride, depth, kL1Bytes)) {
      slowdown += 0.25;
    } else if (!in_l1) {
      slowdown += stride >= 2048 ? 0.15 : 0.06;
    }
  }
  return slowdown;
}

double move_cycles(const Plan& plan, int operand) {
  if (!plan.packed[operand]) return 0;
  const AxisList lanes = plan.packed_lanes(operand);
  Int count = 1, contiguous = 1, places = 1, run = 1;
  const Int element = size_of(plan.types.format[operand].type);
  for (int i : lanes) {
    if (count == contiguous && plan.axes[i].stride[operand] == contiguous * element) {
      contiguous *= plan.axes[i].tile;
    }
    count *= plan.axes[i].tile;
  }
  for (int i = 0; i < plan.axes.size(); ++i) {
    if (has(operand, plan.axes[i].role) && !lanes.contains(i)) places *= plan.axes[i].tile;
  }
  if (!plan.types.is_plain(operand) && !plan.types.is_widened(operand)) {
    return real(places) * (40 + real(count) * (contiguous == count ? 0.7 : 2.5));
  }
  const Int width = plan.vector_lanes(), side = 16 / plan.element_bytes();
  for (int i : plan.run_beside(operand, lanes)) run *= plan.axes[i].tile;
  const double moved_together = real(run) / real(ceil_div(run, side));
  const double scattered = (real(width) * (operand == C ? 1.2 : 0.8) + 2) / moved_together;
  double whole = 0;  // the share of vectors
  if (contiguous >= width) {
    whole = contiguous == count || contiguous % width == 0 ? 1 : 1 - real(width) / real(contiguous);
  }
  const double vectors = real(ceil_div(count, width));
  return 30 + real(places) * (whole + vectors * (whole * 1.5 + (1 - whole) * scattered)) +
         vectors * (1 - whole) * real(width);
}

double fetch_cycles(const Plan& plan, const Footprint& footprint) {
  if (footprint.bytes <= real(plan.target->l2_bytes)) return 0;
  const double per_byte = footprint.bytes <= kLastLevelBytes / 2 ? 0.07 : 0.17;
  // Each run starts cold, and drags in the rest of its first and last lines.
  const double run = real(footprint.run_bytes);
  return footprint.bytes / real(footprint.boxes) * per_byte * (1 + 192 / run);
}

double total_cycles(const Plan& plan) {
  const BoxShape box = plan.box();
  const double depth_boxes = real(plan.boxes_of(Role::k));
  const double row_boxes = real(plan.boxes_of(Role::m));
  const double boxes = real(plan.output_boxes()) * depth_boxes;
  double box_terms = 1;
  for (const Axis& axis : plan.axes) box_terms *= real(axis.tile);
  const double full_boxes = plan.terms() / box_terms;  // edge boxes count for less
  const double fill = full_boxes / boxes;

  double work = kernel_cycles(plan, box, inner_steps(plan), plan.tile_rows, plan.tile_columns) *
                in_place_slowdown(plan, box, box.depth) * full_boxes;
  double memory = 0;
  for (int operand : {A, B, C}) {
    const Footprint footprint = plan.footprint(operand);
    const double distinct = real(footprint.boxes);
    const double packed_bytes = real(footprint.elements * plan.element_bytes());
    // A box of B serves a strip of rows; one of A is read again for each box of N.
    double visits = operand == A ? boxes : operand == B ? boxes / row_boxes : boxes / depth_boxes;
    visits = std::max(visits, distinct);
    const bool cached =
        operand != C && plan.packed[operand] &&
        distinct / real(plan.boxes_of(Role::batch)) * packed_bytes <= kPackCacheBytes;
    work += (cached ? distinct : visits) * fill * move_cycles(plan, operand);
    memory +=
        (cached ? distinct : visits) * fetch_cycles(plan, footprint) * (operand == C ? 1.5 : 1);
    if (operand == C && depth_boxes > 1) {  // C is read and written again for each box of K
      const bool near = row_boxes * packed_bytes <= real(plan.target->l2_bytes) / 2;
      work += full_boxes * packed_bytes *
              (packed_bytes <= kL1Bytes / 2 ? 0.01
               : near                       ? 0.04
                                            : 0.06);
    }
  }
  work += boxes * kBoxCycles;
  return std::max(work, memory) + 0.5 * std::min(work, memory);
}

}  // namespace tilemul
