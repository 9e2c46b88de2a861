#include "plan/cost/kernel_cost.h"

#include <cmath>
#include <cstdlib>

#include "plan/patch.h"

namespace tilemul {
namespace {

// B streams from L2, so a taller tile wins a near tie.
// In a network, the next layer's weights stream through L2 at the same time.
constexpr double kShortTilePenalty = 0.5, kShortTilePenaltyOfWindows = 1.5;
constexpr double kIssuedPerCycle = 2;            // multiply-adds, and loads
constexpr double kSettingUpTileRegisters = 400;  // a guess, as no AMX has been timed
constexpr double kLongFilter = 24;               // whose taps share their loads

double tile_cycles(const Plan& plan, double rows, double width, double steps, double segments) {
  const Costs& cost = *plan.costs;
  const double parts = plan.family->parts, products = parts * rows * width;
  double loads = width, finish = 0, loop = 0;
  // An instruction that multiplies matrices takes several steps, and a load of A serves them all.
  const double at_once = plan.kernel == Kernel::outer ? plan.family->steps : 1;
  if (at_once > 1) steps = std::ceil(steps / at_once) * at_once;
  switch (plan.kernel) {
    case Kernel::outer:
      loads += parts * rows / at_once, finish = cost.outer_tile + cost.outer_sum * products;
      loop = products >= 8 && steps >= kStepsPerFetch ? cost.unrolled_step : cost.outer_step;
      break;
    case Kernel::lanewise:
      loads += rows * width, finish = cost.lanewise_tile + cost.lanewise_sum * products;
      loop = cost.lanewise_step;
      break;
    case Kernel::sliding: {  // its loads count more, as they straddle cache lines
      const double shared = rows > 1 ? (steps + rows - 1) / steps : steps > kLongFilter ? 0.5 : 1;
      loads = 1 + 1.5 * width * shared, finish = cost.lanewise_tile + cost.outer_sum * products;
      break;
    }
    case Kernel::dot:
      loads += rows, loop = products > parts ? cost.dot_step : cost.single_dot_step;
      finish = products > parts ? cost.dot_tile + cost.dot_sum * products : cost.single_dot_tile;
      break;
  }
  const double throughput = std::max(products * slots_of(*plan.family), loads) / kIssuedPerCycle +
                            cost.load_in_step * loads + loop;
  // Short sums of neighbouring tiles overlap, which hides the latency of a multiply-add.
  const bool overlaps = steps * segments <= 8 || (rows == 1 && width <= 2 && plan.is_chained());
  const double latency = overlaps ? cost.hidden_latency : cost.chain_latency;
  return segments * (steps * std::max(throughput, latency / at_once) + cost.segment) + finish;
}

double shallow_cycles(const Plan& plan, const CacheBlockShape& block, Int vectors, int nr) {
  const Costs& cost = *plan.costs;
  const double tiles = real(ceil_div(vectors, nr)), parts = plan.family->parts;
  const double of_a = plan.kernel == Kernel::lanewise ? real(vectors) : parts * tiles;
  const bool is_narrow = block.lanes < plan.vector_lanes();
  const double line = tiles * cost.shallow_tile + is_narrow * cost.narrow_row +
                      parts * real(vectors) * cost.shallow_sum +
                      real(block.depth) * (real(vectors) + of_a) * cost.shallow_load;
  return real(block.batch * block.rows) * (cost.shallow_row + real(block.columns) * line);
}

double tiny_cycles(const Plan& plan, const CacheBlockShape& block, Int vectors) {
  const Costs& cost = *plan.costs;
  const double b = real(block.depth * vectors), of_a = real(block.depth * plan.family->parts);
  const double row = std::max(of_a * cost.tiny_load, of_a * real(vectors) / kIssuedPerCycle);
  const double loop =
      block.rows == block.depth && unrolls_square(block.depth, block.lanes) ? 0 : cost.tiny_row;
  const double cut = plan.lane_axes > 0 && plan.axes[0].is_cut() ? cost.tiny_cut_row : 0;
  return real(block.batch) *
         (cost.tiny_matrix + b * cost.tiny_load + real(block.rows) * (loop + row + cut));
}

double stationary_cycles(const Plan& plan, const CacheBlockShape& block, Int vectors, int nr) {
  const Costs& cost = *plan.costs;
  const double tiles = real(ceil_div(vectors, nr)), width = real(vectors) / tiles;
  const double products = real(block.depth) * width;
  const double row = products / kIssuedPerCycle + cost.stationary_row + cost.stationary_sum * width;
  return real(block.batch * block.columns) * tiles *
         (cost.stationary_load * products + real(block.rows) * row);
}

}  // namespace

Int inner_steps(const Plan& plan) {
  const int step = plan.step_axis();
  if (step < 0) return 1;
  // Packed on both sides, the K axes fuse.
  return plan.packed[A] && plan.packed[B] ? plan.cache_block().depth : plan.axes[step].cache_block;
}

double kernel_cycles(const Plan& plan, const CacheBlockShape& block, Int steps, int mr, int nr) {
  const Int vectors = plan.vectors_for(block.lanes);
  if (plan.lists_each_tap()) steps = block.depth;
  if (plan.tiny_kernel(block.lanes, nr)) return tiny_cycles(plan, block, vectors);
  if (vectors > 1 && !plan.window && plan.tiles().stationary[nr] && plan.is_b_stationary())
    return stationary_cycles(plan, block, vectors, nr);
  if (block.depth <= kMaxShallowTerms && mr <= kMaxShallowRows && plan.has_shallow_sums())
    return shallow_cycles(plan, block, vectors, nr);
  const Costs& cost = *plan.costs;
  const bool ragged = plan.partial_lanes(block.lanes) != 0;
  const bool is_dot = plan.kernel == Kernel::dot;
  const Int across = is_dot ? block.columns : vectors;
  const double row_tiles = real(ceil_div(block.rows, mr));
  const double rows = real(block.rows) / row_tiles;
  const double length = is_dot ? real(vectors) + cost.narrow_step * ragged : real(steps);
  const double segments = is_dot ? real(block.depth) : real(block.depth) / real(steps);
  // Tiles come in two widths that differ by one.
  const Int tiles = ceil_div(across, nr), width = across / tiles, wider = across % tiles;
  double cycles = real(tiles - wider) * tile_cycles(plan, rows, real(width), length, segments);
  if (plan.window && plan.kernel == Kernel::outer && width < nr) {  // see Plan::tile_rows
    const double taller =
        real(ceil_div(block.rows, tallest_tile(plan.tiles(), kMaxMr, int(width))));
    cycles = real(tiles - wider) * taller / row_tiles *
             tile_cycles(plan, real(block.rows) / taller, real(width), length, segments);
  }
  if (wider) cycles += real(wider) * tile_cycles(plan, rows, real(width + 1), length, segments);
  if (!is_dot && ragged && width == 1 && !wider)
    cycles += cost.narrow_row * rows + cost.narrow_step * real(block.depth);
  if (is_dot && ragged && !plan.packed[A] && plan.is_widened(A))
    cycles += cost.narrow_halves * rows * real(tiles) * segments;
  const double setting_up = has_tile_registers(*plan.family) ? kSettingUpTileRegisters : 0;
  return setting_up + real(block.batch) * row_tiles *
                          (real(is_dot ? 1 : block.columns) * cycles + cost.row_of_tiles * rows);
}

double choose_tile(Plan& plan, const CacheBlockShape& block, Int steps) {
  if (plan.kernel == Kernel::sliding) {
    const bool shares_rows = plan.sliding_tiles()->by_shape[1][0] && has_rows_a_step_apart(plan);
    plan.mr = shares_rows ? kMaxSlidingMr : 1, plan.nr = shares_rows ? kMaxNr : kMaxSlidingNr;
    return kernel_cycles(plan, block, steps, plan.mr, plan.nr);
  }
  const TileTable& table = plan.tiles();
  const Int across = plan.kernel == Kernel::dot ? block.columns : plan.vectors_for(block.lanes);
  const bool is_b_stationary = plan.is_b_stationary();
  // With nothing to sum, or an A that comes from afar and has a stream for each row and step, the
  // widest tile goes through memory most nearly in order.
  const bool only_streams =
      plan.kernel == Kernel::lanewise &&
      (block.depth == 1 ||
       (!plan.packed[A] && plan.footprint(A).bytes > real(plan.target->l2_bytes)));
  const double penalty = plan.window ? kShortTilePenaltyOfWindows : kShortTilePenalty;
  double best = 0, best_rank = 0;
  for (int width = 1; width <= std::min<Int>(kMaxNr, across); ++width) {
    const int rows = tallest_tile(table, block.rows, width);
    if (rows == 0 || (is_b_stationary && !table.stationary[width])) break;

    const double cycles = kernel_cycles(plan, block, steps, rows, width);
    const double rank = is_b_stationary ? cycles : cycles * (1 + penalty / rows);
    if (width == 1 || rank < best_rank || only_streams)
      best = cycles, best_rank = rank, plan.mr = rows, plan.nr = width;
  }
  return best;
}

double move_cycles(const Plan& plan, int operand) {
  if (!plan.packed[operand]) return 0;
  const Costs& cost = *plan.costs;
  const AxisList lanes = plan.packed_lanes(operand);
  Int count = 1, contiguous = 1, places = 1, run = 1;
  const Int element = plan.stored_bytes(operand);
  for (int i : lanes) {
    if (count == contiguous && plan.axes[i].stride[operand] == contiguous * element) {
      contiguous *= plan.axes[i].cache_block;
    }
    count *= plan.axes[i].cache_block;
  }
  for (int i = 0; i < plan.axes.size(); ++i) {
    if (has(operand, plan.axes[i].role) && !lanes.contains(i)) places *= plan.axes[i].cache_block;
  }
  if (!plan.stored[operand]) {
    const double each = contiguous == count ? cost.converted_element : cost.converted_stray_element;
    return real(places) * (cost.converted_place + real(count) * each);
  }
  const Int width = plan.vector_lanes(), side = 16 / plan.element_bytes();
  for (int i : plan.run_beside(operand, lanes)) run *= plan.axes[i].cache_block;
  // The steps of a k-pack that lie apart are put together a step at a time, and never transposed.
  const double steps = plan.is_interleaved(operand) ? real(plan.k_pack.size) : 1;
  const double moved_together = steps > 1 ? 1 / steps : real(run) / real(ceil_div(run, side));
  const double lane = operand == C ? cost.scattered_lane : cost.gathered_lane;
  const double scattered =
      (real(width) * lane + cost.transposition) / moved_together + cost.short_run / real(run);
  double whole = 0;  // the share of vectors
  if (contiguous >= width) {
    whole = contiguous == count || contiguous % width == 0 ? 1 : 1 - real(width) / real(contiguous);
  }
  const double vectors = real(plan.vectors_for(count));
  double vector = whole * cost.whole_vector * steps + (1 - whole) * scattered;
  if (plan.has_planes) vector += cost.plane_vector;
  if (plan.is_window(operand) && element == 4 && plan.element_bytes() == 4 && !lanes.empty() &&
      plan.axes[lanes[0]].stride[operand] == 2 * element) {  // see Move::alternate
    const Int row = plan.axes[lanes[0]].cache_block;
    const double share =
        row == count || row % width == 0 ? 1 : std::max(1 - real(width) / real(row), 0.0);
    if (row >= width) vector += share * (2 * cost.whole_vector - scattered);
  }
  return cost.move + real(places) * (cost.whole_place * whole + vectors * vector) +
         vectors * (1 - whole) * real(width) * cost.lane_offset;
}

}  // namespace tilemul
