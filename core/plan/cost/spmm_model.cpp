#include "plan/cost/spmm_model.h"

#include "plan/cost/kernel_cost.h"

namespace tilemul {
namespace {

using namespace sparse_costs;

// How many registers, whole and shorter ones, hold so many adjacent bytes without a mask.
double registers_for(Int bytes, const Isa& target) {
  return real(bytes / target.vector_bytes + __builtin_popcountll(bytes % target.vector_bytes));
}

double streaming_cycles(const SpmmModel& model) {
  const Int index_bytes = NarrowInts::width_for(model.columns.blocks());
  const double bytes =
      model.blocks *
      real(model.rows.block * model.columns.block * size_of(model.accumulator) + index_bytes);
  return std::max(bytes * kPerCachedByte, (bytes - kCachedBytes) * kPerStreamedByte);
}

// The cycles of two things that run at the same time, though never entirely.
double overlapped(double a, double b) { return std::max(a, b) + kExposedShare * std::min(a, b); }

double cycles_per_block(const SpmmModel& model, const SmallTile& tile) {
  const Int element = size_of(model.accumulator), width = model.columns.block;
  if (tile.is_spmv) {
    const Int bytes = (width == 1 ? tile.rows : width) * element;
    const bool is_wide = width > 1 && tile.rows > 1 && (width != tile.rows || width > 8);
    const double registers = is_wide
                                 ? real(ceil_div(bytes, model.target.vector_bytes)) + kWideRowLoads
                                 : registers_for(bytes, model.target);
    const double lines = width == 1 ? 1 : real(tile.rows), of_x = width == 1 ? 1 : registers;
    return kPerSpmvBlock + (lines * registers + of_x) * kPerLoad +
           model.transposed * of_x * kPerStore;
  }
  const bool is_csr = model.rows.block * width == 1;
  const Int bytes = tile.vectors * element;
  const double registers = is_csr ? real(ceil_div(bytes, model.target.vector_bytes))
                                  : registers_for(bytes, model.target);
  const double factors = real(tile.rows * (is_complex(model.accumulator) ? 2 : 1));
  const double step =
      std::max({factors * registers * kPerMultiplyAdd,
                (factors + registers) * kPerLoad + model.transposed * registers * kPerStore,
                is_csr || model.transposed ? 0 : kPerChainedStep});
  return (is_csr ? kPerSpmvBlock : kPerSmallTileBlock) +
         real(width) * step * (is_complex(model.accumulator) ? kComplexSlowdown : kSmallSlowdown);
}

}  // namespace

const SpmmKernel* SpmmModel::spmv_kernels() const {
  const SmallBlockKernels& table = target.small_blocks[int(accumulator)];
  if (!has_contiguous_blocks) return nullptr;
  if (std::max(rows.block, columns.block) <= kMaxSpmvSide) {
    const SpmmKernel* const spmv = table.spmv[rows.block - 1][columns.block - 1];
    if (spmv[0]) return spmv;
  }
  const Int lanes = target.vector_bytes / size_of(accumulator),
            wide = ceil_div(columns.block, lanes);
  const bool fits =
      rows.block <= kMaxWideRows && columns.block >= lanes && wide <= kMaxWideRegisters;
  return fits && table.wide_spmv[wide - 1][0] ? table.wide_spmv[wide - 1] : nullptr;
}

bool SpmmModel::has_small_kernels(VectorLayout layout) const {
  return rows.block * columns.block <= kLargestSmallArea ||
         (layout == VectorLayout::contiguous && spmv_kernels());
}

std::vector<SmallTile> SpmmModel::tiles(VectorLayout layout, Int block_rows,
                                        Int vector_count) const {
  const SmallBlockKernels& table = target.small_blocks[int(accumulator)];
  const SpmmKernel* const spmv = spmv_kernels();
  const bool takes_spmv = layout == VectorLayout::contiguous && block_rows == rows.block && spmv;
  const bool is_csr = rows.block * columns.block == 1 && table.csr_spmm[0][0];
  Int highest = kMaxSpmmRows;
  while (!table.spmm[highest - 1][0][0]) --highest;
  Int widest = kMaxWideRegisters;
  while (widest && !table.wide_csr_spmm[widest - 1][0]) --widest;
  const Int lanes = target.vector_bytes / size_of(accumulator);
  const Int stacked = takes_spmv ? 1 : ceil_div(block_rows, highest);

  std::vector<SmallTile> list;
  for (Int i = 0; i < stacked; ++i) {
    const Int first_row = block_rows * i / stacked;
    const Int height = block_rows * (i + 1) / stacked - first_row;
    for (Int vector = 0; vector < vector_count; vector += list.back().vectors) {
      if (takes_spmv) {
        list.push_back({spmv, 0, height, vector, 1, true});
        continue;
      }
      // The fewest wide tiles that cover the rest, as long as each is over one register.
      const Int left = vector_count - vector;
      if (is_csr && widest && layout == VectorLayout::interleaved && left > lanes) {
        const Int all = ceil_div(left, lanes), registers = ceil_div(all, ceil_div(all, widest));
        list.push_back({table.wide_csr_spmm[registers - 1], 0, 1, vector,
                        std::min(left, registers * lanes), false});
        continue;
      }
      const auto& by_width = is_csr ? table.csr_spmm : table.spmm[height - 1];
      int power = layout == VectorLayout::interleaved ? kSpmmWidths - 1 : 0;
      while (!by_width[power][0] || vector + (1 << power) > vector_count) --power;
      list.push_back({by_width[power], first_row, height, vector, Int{1} << power, false});
    }
  }
  return list;
}

double SpmmModel::small_cycles(VectorLayout layout) const {
  const Int sampled = std::clamp<Int>(vectors, 1, 64);
  double cycles = 0;
  for (const SmallTile& tile : tiles(layout, rows.block, sampled)) {
    cycles += blocks * cycles_per_block(*this, tile) +
              real(rows.blocks()) * (kPerSmallRow + kPerStoredSum * real(tile.rows));
  }
  return overlapped(cycles * real(vectors) / real(sampled), streaming_cycles(*this));
}

double SpmmModel::dense_cycles() const {
  const Side made = transposed ? columns : rows, summed = transposed ? rows : columns;
  const Int lanes = target.vector_bytes / size_of(accumulator);
  const double parts = is_complex(accumulator) ? 2 : 1;
  const auto with_tiles = [&](Int height, Int width, Int depth) {
    const Int across = ceil_div(width, lanes);
    const double tile_count = real(ceil_div(height, kDenseMr) * ceil_div(across, kDenseNr));
    const double sums = parts * real(height * across);
    return tile_count * kPerDenseTileBlock +
           real(depth) *
               std::max(sums * kPerMultiplyAdd * kDenseSlowdown, tile_count * kPerChainedStep);
  };
  // The lanes run across the vectors, or along a stored row.
  const double along_rows =
      transposed ? with_tiles(vectors, made.block, summed.block)
                 : with_tiles(made.block, vectors * lanes, ceil_div(summed.block, lanes));
  const double each = std::min(with_tiles(made.block, vectors, summed.block), along_rows);
  const double cache_blocks = real(ceil_div(vectors, kDenseCacheBlockWidth * lanes));
  const double per_row =
      cache_blocks * kPerDenseRow + kPerStoredSum * real(made.block * ceil_div(vectors, lanes));
  return overlapped(blocks * (cache_blocks * kPerDenseBlock + each) + real(made.blocks()) * per_row,
                    kDenseMemorySlowdown * streaming_cycles(*this));
}

double SpmmModel::fastest_cycles() const {
  const VectorLayout layout = vectors == 1 ? VectorLayout::contiguous : VectorLayout::interleaved;
  return has_small_kernels(layout) ? std::min(dense_cycles(), small_cycles(layout))
                                   : dense_cycles();
}

}  // namespace tilemul
