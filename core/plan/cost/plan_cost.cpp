#include "plan/cost/plan_cost.h"

#include <cstdlib>

#include "plan/cost/stalls.h"

namespace tilemul {
namespace {

// The working sets at which half of a product's accesses miss, as shares of L2.
constexpr double kUsableL2 = 0.92, kL2ForPrefetches = 0.22;
constexpr double kStreams = 21, kPackerStreams = 1024;  // that the hardware follows
constexpr Int kStreamsToFillMemory = 8;
// Programs do other things between products, so some of what would fit a cache is not in it.
constexpr double kColdShare = 0.15;

// How many far-apart places the kernel reads or writes an operand at, by turns.
Int streams(const Plan& plan, int operand, const CacheBlockShape& block,
            const Footprint& footprint) {
  const int step = plan.step_axis();
  const Int pages = footprint.runs * ceil_div(footprint.run_bytes, 1024);
  // The batch is the outermost loop, so all runs that it continues are under way at once.
  const Int lane_bytes = plan.kernel == Kernel::lanewise ? block.lanes * plan.element_bytes() : 0;
  if (footprint.run_role == Role::batch && footprint.run_bytes > lane_bytes) return footprint.runs;
  const bool reads_long_runs =
      plan.kernel == Kernel::dot && block.lanes * plan.element_bytes() >= 512;
  if (operand != C && step >= 0 && !reads_long_runs &&
      std::abs(plan.axes[step].stride[operand]) > 256)
    // Cutting the sum finer gains nothing: fewer streams leave bandwidth unused.
    return std::min(std::max(block.depth, std::min(plan.extent_of(Role::k), kStreamsToFillMemory)),
                    pages);
  return std::min<Int>(operand == B ? 1 : std::min<Int>(plan.mr, block.rows), pages);
}

// Bringing one byte to the core, in runs of `run` bytes, out of a working set of `bytes`.
double fetch_cycles(const Plan& plan, double bytes, double run, double scatter) {
  const Costs& cost = *plan.costs;
  // Each run starts cold, and drags in the rest of its first and last lines.
  const double from_l3 = cost.from_l3 * (1 + cost.l3_run_start / run + cost.l3_scatter * scatter);
  const double from_memory = cost.from_memory * (1 + cost.memory_run_start / run +
                                                 cost.memory_short_run * kPage / (run + kPage) +
                                                 cost.memory_scatter * scatter);
  return from_l3 * misses(bytes, kUsableL2 * real(plan.target->l2_bytes)) +
         from_memory *
             std::max(bytes > 4 * kL1Bytes ? kColdShare : 0, misses(bytes, kUsableL3Bytes));
}

// The share of the next cache block that the kernel prefetches while it works on this one.
double prefetch_coverage(const Plan& plan, const CacheBlockShape& block,
                         const Footprint (&footprints)[3]) {
  const Int rows = std::min<Int>(block.rows, plan.mr);
  const Int vectors = plan.vectors_for(block.lanes);
  // Only a B that will not stay in the caches, with rows enough to hide each tile's burst of
  // fetches.
  if (plan.is_b_stationary()) {
    return footprints[B].bytes > 8 * real(plan.target->l2_bytes) && block.rows >= 4 &&
           plan.target->vector_bytes < kLine;
  }
  if (plan.kernel != Kernel::outer || plan.tiny_kernel(block.lanes, plan.nr) ||
      inner_steps(plan) < kStepsPerFetch || block.lanes < plan.vector_lanes() ||
      !(has_tile_registers(*plan.family) || plan.tiles().prefetches[rows - 1][plan.nr])) {
    return 0;
  }
  const Int steps = block.batch * ceil_div(block.rows, rows) * block.columns *
                    ceil_div(vectors, plan.nr) * block.depth;
  double lines = 1;
  for (int operand : {A, B, C}) {
    const Footprint& footprint = footprints[operand];
    const bool stays = operand == B && plan.cache_blocks_of(Role::m) > 1;
    if (!stays && footprint.bytes > real(plan.target->l2_bytes) / 2)
      lines += real(footprint.runs * (footprint.run_bytes / 64 + 1));
  }
  // Long bursts of prefetches only slow a kernel down, unless B outgrows the threads' caches.
  const bool fetches_long = footprints[B].bytes > 1.5 * real(plan.target->l2_bytes);
  const int each =
      most_lines_per_fetch(fetches_long ? plan.target->vector_bytes : 0, plan.packed[B]);
  const double share = each * real(steps) / kStepsPerFetch / lines;
  return share < 0.4 ? 0 : std::min(share, 1.0);
}

double hidden_unless_prefetched(const Plan& plan, int operand, const CacheBlockShape& block) {
  const Costs& cost = *plan.costs;
  if (plan.packed[operand]) return cost.hidden_if_packed;
  if (plan.kernel == Kernel::dot)
    return block.rows * block.columns > 1 ? cost.hidden_in_dots : cost.hidden_in_single_dots;
  if (plan.kernel == Kernel::lanewise) return cost.hidden_in_lanes;
  return plan.tiny_kernel(block.lanes, plan.nr) ? cost.hidden_in_tiny : cost.hidden_in_place;
}

// Lanes that are cut may end in less than a vector, which is packed lane by lane. This is its share
// of each cache block's packing.
double sliver_cycles(const Plan& plan, int operand) {
  if (plan.lane_axes != 1 || !plan.axes[0].is_cut()) return 0;
  const Int rest = plan.axes[0].extent % plan.axes[0].cache_block;
  if (rest == 0 || rest >= plan.vector_lanes()) return 0;
  Plan edge = plan;
  edge.axes[0].cache_block = rest;
  return move_cycles(edge, operand) / real(plan.axes[0].cache_blocks());
}

bool needs_strips(const Plan& plan, double b_bytes, double c_bytes) {
  b_bytes /= real(plan.cache_blocks_of(Role::batch));
  const bool is_shallow = plan.cache_blocks_of(Role::k) == 1 && c_bytes > 8 * b_bytes;
  const Int limit = is_shallow ? kPackCacheBytes / 2 : plan.target->l2_bytes * 5 / 8;
  return plan.cache_blocks_of(Role::m) > 1 && b_bytes > real(limit);
}

}  // namespace

bool prefetching_pays(const Plan& plan) {
  return prefetch_coverage(plan, plan.cache_block(),
                           {plan.footprint(A), plan.footprint(B), plan.footprint(C)}) > 0;
}

bool needs_strips(const Plan& plan) {
  return needs_strips(plan, plan.footprint(B).bytes, plan.footprint(C).bytes);
}

double total_cycles(const Plan& plan) {
  const Costs& cost = *plan.costs;
  const CacheBlockShape block = plan.cache_block();
  const Footprint footprints[3] = {plan.footprint(A), plan.footprint(B), plan.footprint(C)};
  const double l2 = real(plan.target->l2_bytes), element = real(plan.element_bytes());
  const double depth_blocks = real(plan.cache_blocks_of(Role::k)),
               row_blocks = real(plan.cache_blocks_of(Role::m));
  const double batch_blocks = real(plan.cache_blocks_of(Role::batch));
  const double blocks = real(plan.output_cache_blocks()) * depth_blocks;
  const double block_terms =
      real(block.lanes * block.batch) * real(block.rows * block.columns) * real(block.depth);
  const double full_blocks = plan.terms() / block_terms;  // those at an edge count for less
  const double fill = full_blocks / blocks;
  const double all_bytes = footprints[A].bytes + footprints[B].bytes + footprints[C].bytes;

  double kernel = kernel_cycles(plan, block, inner_steps(plan), plan.mr, plan.nr);
  if (all_bytes > kL1Bytes / 2) kernel += stall_cycles(plan, block, footprints);
  kernel *= full_blocks * (1 + cost.edge_tiles * (1 - fill));
  if (plan.lane_axes == 1) {  // edge cache blocks too take whole vectors
    const auto padding = [&](Int lanes) {
      return real(round_up(lanes, plan.vector_lanes())) / real(lanes);
    };
    kernel *= std::max(1.0, padding(plan.axes[0].extent) / padding(plan.axes[0].cache_block));
  }
  const double c_block = real(footprints[C].elements) * element;
  const bool has_strips = needs_strips(plan, footprints[B].bytes, footprints[C].bytes);
  const double strip = has_strips ? std::clamp(kStripBytes / c_block, 1.0, row_blocks) : 1;
  const double covered = prefetch_coverage(plan, block, footprints);
  const bool is_b_stationary = plan.is_b_stationary();

  double other = blocks * cost.cache_block, memory = 0, hidden = 0;
  if (has_strips) {
    other += blocks * cost.cache_block_from_memory *
             misses(footprints[A].bytes + footprints[C].bytes, kUsableL3Bytes);
  }
  for (int operand : {A, B, C}) {
    const Footprint& footprint = footprints[operand];
    const double distinct = real(footprint.cache_blocks),
                 packed_bytes = real(footprint.elements) * element;
    // The uses of a cache block in one visit: B's serves a strip of rows, and C's all of K.
    const bool is_only_block = depth_blocks == 1 && distinct == batch_blocks;
    const double uses = operand == A    ? 1
                        : operand == C  ? depth_blocks
                        : is_only_block ? row_blocks
                                        : strip;
    const double visits = std::max(distinct, blocks / uses);
    const double revisited = distinct / batch_blocks * packed_bytes;
    const bool cached = operand != C && plan.packed[operand] && revisited <= kPackCacheBytes;
    const double reads = cached ? std::min(visits, distinct * (1 + cost.packed_again)) : visits;
    const double packs =
        reads * fill * (operand == B && plan.packs_b_in_tiles() ? cost.packed_in_tiles : 1);
    other += packs * move_cycles(plan, operand);
    if (plan.packed[operand] && has(operand, plan.lane_role()))
      other += reads * sliver_cycles(plan, operand);
    if (all_bytes <= kL1Bytes / 2) continue;
    if (plan.packed[operand])
      other += packs * packed_bytes * packing_stalls(plan, operand, footprint);

    // A few runs that the next cache block continues are as good as long ones.
    const bool continues = footprint.runs <= 16 &&
                           (footprint.run_role == Role::k || operand == C || depth_blocks == 1);
    const double run = real(footprint.run_bytes) * (continues ? 1 + cost.continued_run : 1);
    const double crowded = crowded_bytes(plan, operand, footprint, l2);
    const double prefetched = covered * (1 - misses(crowded, kL2ForPrefetches * l2));
    // The hardware follows only so many streams.
    const double at_once =
        plan.packed[operand] ? cost.packed_scatter * misses(real(footprint.runs), kPackerStreams)
                             : (1 - prefetched * cost.prefetched_scatter) *
                                   misses(real(streams(plan, operand, block, footprint)), kStreams);
    const double stored_bytes = footprint.bytes / distinct;
    double fetch = footprint.bytes * fetch_cycles(plan, all_bytes, run, at_once) *
                   (operand == C ? 1 + cost.written_extra : 1);
    if (operand == B && row_blocks > 1) fetch *= 1 + cost.b_for_each_thread / row_blocks;
    fetch += (visits - distinct) *
             (cached ? packed_bytes * cost.kept_past_l2 * misses(revisited, l2)
                     : stored_bytes * cost.refetched * fetch_cycles(plan, revisited, run, at_once));
    if (operand == B && is_b_stationary && covered == 0) {
      const double idle = std::max(1 - real(block.depth) / kStreamsToFillMemory, 0.0);
      memory += std::max(footprint.bytes - kUsableL3Bytes, 0.0) * cost.idle_streams * idle;
      memory += footprint.bytes * misses_past_half(footprint.bytes, kUsableL3Bytes) *
                cost.busy_streams * real(std::max<Int>(block.rows - 4, 0));
    }
    memory += fetch;
    if (operand == C && !plan.packed[C]) {
      other += cost.c_streams_conflict * footprint.bytes * misses(all_bytes, l2) * at_once *
               misses(crowded - stored_bytes, 2 * l2);
      other += cost.c_run_revisited * real(footprint.runs) * (blocks - distinct) *
               misses(strip * c_block, l2);
    } else if (operand != C && !cached) {
      other +=
          cost.run_revisited * real(footprint.runs) * (visits - distinct) * misses(revisited, l2);
    }
    const double share = prefetched * cost.hidden_if_prefetched +
                         (1 - prefetched) * hidden_unless_prefetched(plan, operand, block);
    hidden += fetch * (is_b_stationary ? cost.hidden_in_stationary : share);
  }
  // C is read and written again for each cache block of K.
  const double again = is_b_stationary ? 0 : full_blocks * (1 - 1 / depth_blocks) * c_block;
  other += again * (cost.c_again + cost.c_again_past_l2 * misses(strip * c_block, l2));

  if (plan.split_k > 1)
    other += real(plan.split_k) * (cost.partial_sum_byte * footprints[C].bytes + cost.partial_sum);
  return kernel + other + memory - hidden * kernel / (kernel + hidden + 1);
}

}  // namespace tilemul
