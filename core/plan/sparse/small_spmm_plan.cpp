#include "plan/sparse/small_spmm_plan.h"

#include <cmath>
#include <cstdlib>

#include "base/float_mode.h"
#include "plan/shares.h"

namespace tilemul {
namespace {

using namespace sparse_costs;

// Scratch limits: the packed panels of x and the result, one run of packed values, the partial sums
// of long rows, and all.
constexpr Int kMaxPanelBytes = 8 << 20, kMaxRunBytes = 4 << 20, kMaxRowSumBytes = 1 << 20;
constexpr Int kMaxScratchBytes = 14 << 20;

// Fuses the other axes of x and the result into one axis of vectors. Returns whether they allow it.
bool find_vectors(const SpmmProblem& problem, SmallSpmmPlan& plan) {
  Ints axes;
  for (int i = 0; i < problem.x_shape.size(); ++i) {
    if (i != problem.axis && problem.x_shape[i] != 1) axes.push_back(i);
  }
  std::sort(axes.begin(), axes.end(), [&](Int a, Int b) {
    return std::abs(problem.out_strides[a]) < std::abs(problem.out_strides[b]);
  });
  plan.vectors = 1;
  for (Int axis : axes) {
    const Int in_x = problem.x_strides[axis], in_out = problem.out_strides[axis];
    if (plan.vectors == 1) plan.x.vector_stride = in_x, plan.out.vector_stride = in_out;
    if (in_x != plan.vectors * plan.x.vector_stride ||
        in_out != plan.vectors * plan.out.vector_stride ||
        __builtin_mul_overflow(plan.vectors, problem.x_shape[axis], &plan.vectors)) {
      return false;
    }
  }
  return plan.vectors > 0;
}

bool is_contiguous(const SparseShape& shape, const Int (&strides)[3], Int element) {
  const Int rows = shape.sides[0].block, columns = shape.sides[1].block;
  return (columns == 1 || strides[2] == element) &&
         (rows == 1 || strides[1] == columns * element) &&
         (shape.count == 1 || strides[0] == rows * columns * element);
}

// Decides what is packed and how wide a panel is. Returns the cycles of packing, or nothing if not
// even one vector fits the scratch.
std::optional<double> lay_out_panels(SmallSpmmPlan& plan) {
  const DType sum = plan.types.accumulator();
  const Int element = size_of(sum);
  Int packed_rows = 0;
  for (int operand : {B, C}) {
    DenseMatrix& matrix = operand == B ? plan.x : plan.out;
    const Int stride =
        plan.layout == VectorLayout::interleaved ? matrix.vector_stride : matrix.row_stride;
    matrix.is_packed = !is_plain(*plan.target, sum, plan.types.format[operand]) ||
                       (plan.layout != VectorLayout::strided && stride != element);
    packed_rows += matrix.is_packed * matrix.rows;
  }
  plan.panel_vectors = std::min<Int>(plan.vectors, kMostPanelVectors);
  if (packed_rows == 0) return 0;
  const Int most = std::min(kPanelRowBytes, kMaxPanelBytes / packed_rows) / element;
  if (most == 0) return std::nullopt;
  if (plan.panel_vectors > most) plan.panel_vectors = Int{1} << (63 - __builtin_clzll(most));
  return kPerPackedElement * double(packed_rows) * double(plan.vectors);
}

// Cutting a long row fixes the order of its sum, so none of this depends on the thread count.
RowCutSizes choose_cut_sizes(const SmallSpmmPlan& plan, const SparseShape& shape) {
  const Int rows = shape.sides[0].block, element = size_of(plan.types.accumulator());
  RowCutSizes sizes;
  sizes.block_bytes = rows * shape.sides[1].block * element;
  const bool streams = plan.tiles[0][0].size() == 1 && !plan.packs_values;
  sizes.cache_block_bytes = streams ? kStreamedCacheBlockBytes : kSmallCacheBlockBytes;
  sizes.run = std::max({sizes.cache_block_bytes / sizes.block_bytes,
                        std::min(kLeastRunOfLongRow, kMaxRunBytes / sizes.block_bytes), Int{1}});
  const Int affordable =
      std::min(kMaxRowSumBytes / (rows * plan.panel_vectors * element),
               Int(std::min<double>(plan.cycles / kLeastRowPartCycles, kMostRowParts)));
  sizes.part = std::max(sizes.run, ceil_div(shape.count, std::max<Int>(affordable, 1)));
  return sizes;
}

std::optional<ScatteredColumns> plan_for_scattered_columns(const SmallSpmmPlan& plan,
                                                           const SparseShape& shape) {
  const Int rows = shape.sides[0].size,
            bytes = plan.panel_bytes(plan.transposed ? plan.out : plan.x);
  const Int row_bytes = plan.panel_vectors * size_of(plan.types.accumulator());
  ScatteredColumns scattered{};
  scattered.has_short_rows =
      rows > kMostPredictedRows && shape.count < kShortRow[plan.transposed] * rows;
  if (plan.panel_vectors > 1 && bytes > kLeastBytesToPrefetch)
    scattered.entries_ahead =
        std::clamp(kBytesAhead / row_bytes, kLeastEntriesAhead, kMostEntriesAhead);
  const bool has_single_elements = shape.sides[0].block * shape.sides[1].block == 1;
  const bool matters = scattered.entries_ahead || scattered.has_short_rows;
  return has_single_elements && matters ? std::optional(scattered) : std::nullopt;
}

}  // namespace

std::optional<SmallSpmmPlan> plan_small_spmm(const SparseShape& shape, const SpmmProblem& problem,
                                             const Isa& target) {
  const InFloatMode standard;
  const Types& types = problem.types;
  const Side rows = shape.sides[0], columns = shape.sides[1];
  const int axis = problem.axis;
  const Int summed = shape.sides[!problem.transposed].size, element = size_of(types.accumulator());
  SpmmModel model{target, types.accumulator(), rows, columns, double(shape.count), 1};
  const auto is_odd = [](const Format& format) { return format.byte_swapped || format.rounded_to; };
  // The dense micro-kernels would have to list a borrowed index's rows, or even transpose it.
  const bool has_no_choice =
      shape.is_borrowed && (problem.transposed || rows.block * columns.block == 1);
  if (!model.has_small_kernels(VectorLayout::contiguous) || shape.count == 0 ||
      problem.gates.exist || types.conj[B] || std::any_of(types.format, types.format + 3, is_odd) ||
      types.format[C].type != types.result || axis < 0 || axis >= problem.x_shape.size() ||
      problem.x_shape[axis] != summed) {
    return std::nullopt;
  }

  SmallSpmmPlan plan{};
  plan.target = &target, plan.types = types;
  plan.transposed = problem.transposed, plan.bias_stride = problem.bias_stride;
  plan.x = {summed, problem.x_strides[axis], 0, false};
  plan.out = {shape.sides[problem.transposed].size, problem.out_strides[axis], 0, false};
  if (!find_vectors(problem, plan)) return std::nullopt;
  model.vectors = plan.vectors, model.transposed = plan.transposed;

  const DType value_type = types.format[A].type;
  const Int area = rows.block * columns.block;
  model.has_contiguous_blocks = is_contiguous(shape, problem.value_strides, size_of(value_type));
  std::copy_n(problem.value_strides, 3, plan.value_strides);
  plan.packs_values = !is_plain(target, model.accumulator, types.format[A]);
  double conversion = 0;
  if (plan.packs_values) {
    if (!model.has_contiguous_blocks) return std::nullopt;
    const Int strides[] = {area * element, columns.block * element, element};
    std::copy_n(strides, 3, plan.value_strides);
    conversion = model.blocks * double(area) *
                 (value_type == DType::float16 ? kPerFloat16Conversion : kPerConversion);
  }
  const std::optional<DType> bias = types.post_ops.bias_type();
  if (bias && problem.bias_stride != size_of(*bias)) return std::nullopt;

  std::optional<SmallSpmmPlan> best;
  double least = has_no_choice ? HUGE_VAL : model.dense_cycles();
  // The dense micro-kernels read half types in place, and pack others block by block.
  if (plan.packs_values && !is_half(value_type))
    least += conversion + kPerPackedBlock * model.blocks;
  for (VectorLayout layout :
       {VectorLayout::contiguous, VectorLayout::interleaved, VectorLayout::strided}) {
    plan.layout = layout;
    const std::optional<double> packing = lay_out_panels(plan);
    if (!packing || !model.has_small_kernels(layout) ||
        (!types.post_ops.empty() && layout == VectorLayout::strided))
      continue;
    model.vectors = plan.panel_vectors;
    const double panels = double(plan.vectors) / double(plan.panel_vectors);
    plan.cycles = *packing + panels * (model.small_cycles(layout) + conversion);
    if (plan.cycles < least) least = plan.cycles, best = plan;
  }
  for (int i = 0; best && i < 4; ++i) {
    const bool is_last = i / 2, is_ragged = i % 2;
    best->tiles[is_last][is_ragged] =
        model.tiles(best->layout, is_ragged ? rows.size % rows.block : rows.block,
                    is_last ? best->last_panel_vectors() : best->panel_vectors);
  }
  if (!best) return best;
  best->cuts = choose_cut_sizes(*best, shape);
  best->if_scattered = plan_for_scattered_columns(*best, shape);
  return best;
}

ScatterShares share_scatter(const SmallSpmmPlan& plan, const SparseShape& shape, double spanned,
                            Int scratch_bytes, int threads) {
  const InFloatMode standard;
  const Int height = shape.sides[0].blocks(), width = shape.sides[1].blocks();
  double cycles = plan.panel_cycles(plan.panel_vectors);
  const double parts =
      std::clamp<double>(cycles / kScatterPartCycles[shape.is_borrowed], 1, kMostScatterParts);
  // The share of the rows that a cut between two ranges goes through.
  const double cut = std::min(spanned + 1 / parts, 1.0);
  if (const double bytes = double(plan.panel_bytes(plan.out)); cut * bytes > kCachedBytes)
    cycles += kPerUncachedLine * double(shape.count) * std::ceil(bytes / double(width) / 64);
  const auto repays = [&](Int splits) {
    const Int bytes = (splits - 1) * plan.panel_bytes(plan.out);
    const double allowed = (splits == 2 ? kOverheadOfTwoSplits : kOverheadOfMoreSplits) * cycles;
    return kPerPartialByte * double(bytes) <= allowed &&
           threads_worth(cycles, kMostScatterSplits) >= splits &&
           scratch_bytes + bytes <= kMaxScratchBytes;
  };
  // How many cuts take as long as the product.
  const double cuts =
      cycles / cut /
      (shape.is_borrowed ? kPerFilteredEntry * double(shape.count) : kPerCutRow * double(height));
  // Ranges need a scan of a borrowed index, which takes longer than partial sums within L2 do.
  const bool is_banded = cut <= kBandedShare &&
                         (!shape.is_borrowed || plan.panel_bytes(plan.out) > plan.target->l2_bytes);
  const bool ranges_suffice = (is_banded || cuts >= kManyCuts) && width >= kMostScatterSplits;
  ScatterShares shares;
  while (!ranges_suffice && repays(2 * shares.split_k)) shares.split_k *= 2;
  shares.has_ranges = cuts >= 2, shares.parts = round_up(Int(parts), shares.split_k);
  const double cheap_cuts = std::min(cuts, 1 / cut) * kBandedShare;
  shares.tasks_per_thread = Int(std::clamp<double>(cheap_cuts / threads, 1, kSetUpTasks));
  if (shape.is_borrowed) {  // it serves one product, so its scan need suit only these threads
    shares.has_ranges &= threads > shares.split_k;
    shares.parts =
        std::min(shares.parts, round_up(kScannedPartsPerThread * threads, shares.split_k));
    shares.tasks_per_thread = 1;
  }
  return shares;
}

}  // namespace tilemul
