#include "plan/cost/kernel_cost.h"

#include <cstdlib>

namespace tilemul {
namespace {

// B streams from L2, so a taller tile wins a near tie.
constexpr double kShortTilePenalty = 0.5;

double real(Int x) { return static_cast<double>(x); }

// Registers per sum, and issue slots per multiply-add.
double parts_of(DType sum) { return is_complex(sum) || sum == DType::int64 ? 2 : 1; }
double slots_of(DType sum) { return is_integer(sum) ? 1.2 : 1; }

double tile_cycles(const Plan& plan, double rows, double width, double steps, double segments) {
  const DType sum = plan.types.accumulator();
  const double parts = parts_of(sum), products = parts * rows * width;
  double loads = width, finish = 0, loop = 0;
  switch (plan.kernel) {
    case Kernel::outer:
      loads += parts * rows, finish = 13 + 1.5 * products;
      loop = products >= 8 && steps >= 4 ? 0.1 : 0.67;
      break;
    case Kernel::lanewise:
      loads += rows * width, finish = 8 + 2.3 * products, loop = 3;
      break;
    case Kernel::dot:
      loads += rows, finish = 11 + 4.8 * products, loop = 2;
      break;
  }
  // Two multiply-adds and two loads a cycle; they get in each other's way a little.
  const double throughput = std::max(products * slots_of(sum), loads) / 2 + 0.23 * loads + loop;
  // Short sums of neighbouring tiles overlap, which hides the latency of a multiply-add.
  const bool chained = rows == 1 && width <= 2 && plan.is_chained();
  const double latency = chained || steps * segments <= 8 ? 1.5 : 5.3;
  return segments * (steps * std::max(throughput, latency) + 4.7) + finish;
}

}  // namespace

Int inner_steps(const Plan& plan) {
  const int step = plan.step_axis();
  if (step < 0) return 1;
  // Packed on both sides, the K axes fuse.
  return plan.packed[A] && plan.packed[B] ? plan.box().depth : plan.axes[step].box;
}

double kernel_cycles(const Plan& plan, const BoxShape& box, Int steps, int tile_rows,
                     int tile_columns) {
  const Int vectors = ceil_div(box.lanes, plan.vector_lanes());
  const bool ragged = box.lanes % plan.vector_lanes() != 0;
  const bool is_dot = plan.kernel == Kernel::dot;
  const Int across = is_dot ? box.columns : vectors;
  const double row_tiles = real(ceil_div(box.rows, tile_rows));
  const double rows = real(box.rows) / row_tiles;
  const double length = is_dot ? real(vectors) + 0.33 * ragged : real(steps);
  const double segments = is_dot ? real(box.depth) : real(box.depth) / real(steps);
  // Tiles come in two widths that differ by one.
  const Int tiles = ceil_div(across, tile_columns), width = across / tiles, wider = across % tiles;
  double cycles = real(tiles - wider) * tile_cycles(plan, rows, real(width), length, segments);
  if (wider) cycles += real(wider) * tile_cycles(plan, rows, real(width + 1), length, segments);
  if (!is_dot && ragged && width == 1 && !wider) cycles += 2.5 * rows + 0.33 * real(box.depth);
  return real(box.sites) * row_tiles * (real(is_dot ? 1 : box.columns) * cycles + 2.4 * rows);
}

double choose_tile(Plan& plan, const BoxShape& box, Int steps) {
  const TileTable& table = plan.tiles();
  const Int across =
      plan.kernel == Kernel::dot ? box.columns : ceil_div(box.lanes, plan.vector_lanes());
  double best = 0;
  for (int width = 1; width <= std::min<Int>(kMaxTileColumns, across); ++width) {
    int rows = static_cast<int>(std::min<Int>(kMaxTileRows, box.rows));
    while (rows > 0 && !table.by_shape[rows - 1][width]) --rows;
    if (rows == 0) break;

    const double cycles =
        kernel_cycles(plan, box, steps, rows, width) * (1 + kShortTilePenalty / rows);
    if (width == 1 || cycles < best)
      best = cycles, plan.tile_rows = rows, plan.tile_columns = width;
  }
  return best / (1 + kShortTilePenalty / plan.tile_rows);
}

double move_cycles(const Plan& plan, int operand) {
  if (!plan.packed[operand]) return 0;
  const AxisList lanes = plan.packed_lanes(operand);
  Int count = 1, contiguous = 1, places = 1, run = 1;
  const Int element = size_of(plan.types.format[operand].type);
  for (int i : lanes) {
    if (count == contiguous && plan.axes[i].stride[operand] == contiguous * element) {
      contiguous *= plan.axes[i].box;
    }
    count *= plan.axes[i].box;
  }
  for (int i = 0; i < plan.axes.size(); ++i) {
    if (has(operand, plan.axes[i].role) && !lanes.contains(i)) places *= plan.axes[i].box;
  }
  if (!plan.is_plain(operand) && !plan.is_widened(operand)) {
    return real(places) * (40 + real(count) * (contiguous == count ? 0.7 : 2.5));
  }
  const Int width = plan.vector_lanes(), side = 16 / plan.element_bytes();
  for (int i : plan.run_beside(operand, lanes)) run *= plan.axes[i].box;
  const double moved_together = real(run) / real(ceil_div(run, side));
  const double scattered =
      (real(width) * (operand == C ? 1.6 : 1.5) + 0.81) / moved_together + 0.52 / real(run);
  double whole = 0;  // the share of vectors
  if (contiguous >= width) {
    whole = contiguous == count || contiguous % width == 0 ? 1 : 1 - real(width) / real(contiguous);
  }
  const double vectors = real(ceil_div(count, width));
  return 48 + real(places) * (3.2 * whole + vectors * (whole * 2 + (1 - whole) * scattered)) +
         vectors * (1 - whole) * real(width) * 3;
}

}  // namespace tilemul
