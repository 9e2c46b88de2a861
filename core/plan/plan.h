// How one problem is run, as plain data.
//
// The problem is cut into cache blocks: `Axis::cache_block` of each axis. For each cache block,
// operands that the micro-kernel cannot read in place are packed, and it then computes the result
// in tiles of `mr` rows by `nr` vectors.
#pragma once

#include <string>

#include "microkernels/family.h"
#include "plan/cost/costs.h"
#include "plan/problem.h"

namespace tilemul {

// Scratch limits per thread. Two pack caches, C's buffers and the partial sums make 14 MiB.
constexpr Int kMaxPackedCacheBlock = 1 << 20;
constexpr Int kPackCacheBytes = 4 << 20;
constexpr Int kStripBytes = 2 << 20, kQuantizedStripBytes = 96 << 10;
constexpr Int kPartialBytes = 4 << 20;

// How many packed cache blocks of this size, each with its 8-byte id, a pack cache may hold.
constexpr Int pack_cache_slots(Int bytes) { return kPackCacheBytes / (bytes + 8); }

constexpr Int kMostStationaryRows = 96;  // for the B-stationary kernels: more repay packing B
// A tile adds at most so many float32 terms in a row, and then sets that subtotal aside. The error
// of a sum grows with the root of this number, and OpenBLAS's is about as large.
constexpr Int kMostTermsInARow = 384;
constexpr Int kMostListedTaps = 64, kLeastLoopedTaps = 8;

using AxisList = ShortList<std::uint8_t>;

// Null if there is no tile of this shape.
inline MicroKernel tile_of(const TileTable& table, Int rows, int width) {
  if (rows <= table.most_rows) return table.of_any_height[width];
  return rows <= kMaxMr ? table.by_shape[rows - 1][width] : nullptr;
}

// The most rows, up to `rows`, that a tile of this width can have; 0 if none fits the registers.
inline int tallest_tile(const TileTable& table, Int rows, int width) {
  int height = static_cast<int>(std::min<Int>(std::max(kMaxMr, table.most_rows), rows));
  while (height > 0 && !tile_of(table, height, width)) --height;
  return height;
}

// A cache block as the kernel sees it.
struct CacheBlockShape {
  Int lanes = 1;
  Int batch = 1, rows = 1, columns = 1, depth = 1;  // the batch, M, N and K axes that are not lanes
};

// A cache block in an operand's memory.
struct Footprint {
  Int elements = 1, run_bytes = 0;  // of one cache block, and of its contiguous runs
  Int runs = 1;
  Role run_role = Role::n;  // of the slowest axis within a run
  Int cache_blocks = 1;     // distinct ones
  double bytes = 0;         // of the whole operand
};

struct WeightFormat;

// What a plan knows of its B, if that is quantized weights. See plan/quantized.h.
struct PlannedWeights {
  const WeightFormat* format = nullptr;
  Int rows = 0, columns = 0;
  bool is_transposed = false;  // K runs across their rows, so B's source has to pack them anew
  bool meets_quantized_inputs = false;  // or else they are dequantized, for the ordinary tiles
};

struct Plan : Problem {
  const Isa* target = nullptr;
  const Costs* costs = nullptr;
  const Family* family = nullptr;
  const StoredKernels* stored[3] = {};  // by operand; null where only `convert` knows the format
  Kernel kernel = Kernel::outer;
  bool swapped_operands = false;  // the plan's A is the caller's B
  int choice = -1;                // its number among the lane choices, if it is one
  int lane_axes = 0;              // the first axes are the lanes, fastest first
  bool packed[3] = {false, false, false};
  int mr = 1, nr = 1;
  // The first post-op is a bias that the micro-kernels add. Their cache blocks are so tall and
  // narrow that a second pass would find the sums evicted.
  bool fuses_bias = false;
  bool is_triangle = false;  // only C[m, n] with m >= n is sure to be computed
  Int split_k = 1;           // partial sums, for threads to share
  double cycles = 0;         // the cost model's estimate, for one thread

  PlannedWeights weights;

  // How a window is packed, if not as any other operand is. See plan/patch.h.
  bool packs_patch = false;
  std::uint8_t overlapped = 0;  // a bit for each axis of the window
  AxisList patch_lanes;

  Plan() {}
  // With the outer kernel, and cache blocks as the axes have them.
  Plan(const Problem& problem, const Isa& isa)
      : Plan(problem, isa, family_for(isa, problem.types.accumulator())) {}
  Plan(const Problem& problem, const Isa& isa, const Family& kernels);

  // Whether A is quantized as it is packed, to meet quantized weights in their own micro-kernels.
  bool quantizes_a() const { return weights.meets_quantized_inputs; }
  // The role along which a strip of cache blocks runs. Quantizing A costs more than packing B, so
  // there it is A that stays in L2.
  Role strip_role() const { return quantizes_a() ? Role::n : Role::m; }

  int window_operand() const { return swapped_operands ? B : A; }
  bool is_window(int operand) const { return window && operand == window_operand(); }

  // Whether the operand's elements are as the tiles take them, or of a narrower type that has
  // kernels.
  bool is_plain(int operand) const {
    return stored[operand] && stored_bytes(operand) == element_bytes();
  }
  bool is_widened(int operand) const {
    return stored[operand] && stored_bytes(operand) < element_bytes() && !is_interleaved(operand);
  }
  Int element_bytes() const { return size_of(types.accumulator()); }
  // By shifts: divisions would be a tenth of the time of planning a small product.
  int lane_bits() const {
    return __builtin_ctzll(target->vector_bytes) - __builtin_ctzll(element_bytes());
  }
  Int vector_lanes() const { return Int{1} << lane_bits(); }
  Int vectors_for(Int lanes) const { return (lanes + vector_lanes() - 1) >> lane_bits(); }
  Int partial_lanes(Int lanes) const { return lanes & (vector_lanes() - 1); }
  Role lane_role() const {
    constexpr Role roles[] = {Role::n, Role::batch, Role::k, Role::m};
    return roles[int(kernel)];
  }
  // The operand that a kernel can read as a narrower type.
  int streamed() const { return kernel == Kernel::dot ? A : B; }
  const TileTable& tiles() const;  // of any kernel but the sliding one
  const SlidingTable* sliding_tiles() const {
    return types.takes_maximum ? family->maxima : family->sliding;
  }
  // The most rows of a tile that is so many vectors wide. Beside wider ones, that of a window takes
  // more rows: the lanes of small images often end in a single vector.
  int tile_rows(int width) const {
    return window && kernel == Kernel::outer && width < nr ? tallest_tile(tiles(), kMaxMr, width)
                                                           : mr;
  }
  // The kernel that takes the place of the tiles on a cache block with so many lanes, or null.
  MicroKernel tiny_kernel(Int lanes, int tile_width) const;

  CacheBlockShape cache_block() const;
  Int elements_per_block(int operand) const;
  Footprint footprint(int operand) const;
  Int cache_blocks_of(Role role) const;
  Int output_cache_blocks() const;
  AxisList by_stride(int operand) const;  // the axes it moves along, fastest first

  bool follows_tables(int operand) const;  // within a cache block
  AxisList cut_tables(int operand) const;  // the axes whose tables make its cache blocks differ
  bool lanes_are_contiguous(int operand) const;
  bool must_pack(int operand) const;
  AxisList packed_lanes(int operand) const;  // the axes that are contiguous once it is packed
  // Axes other than `lanes` that form the operand's fastest contiguous run within a cache block.
  AxisList run_beside(int operand, const AxisList& lanes) const;
  int step_axis() const;  // the K axis of the kernel's inner loop, or -1

  // Whether each step of K is a segment: one loop over a small window beats two nested ones.
  bool lists_each_tap() const {
    return kernel == Kernel::sliding && mr == 1 && cache_block().depth <= kMostListedTaps &&
           (step_axis() < 0 || axes[step_axis()].cache_block < kLeastLoopedTaps);
  }
  int first_row_axis() const;  // the first M axis that is no lane, or -1

  bool sums_by_subtotals() const;  // of at most kMostTermsInARow terms
  // Whether the first tile that reads a panel of B packs it, so that the copy costs no time of its
  // own. Cache blocks with a tile that cannot do so leave it to the packer.
  bool packs_b_in_tiles() const;

  int stationary_depth() const;  // of the B-stationary kernels, or 0 if there are none
  bool is_b_stationary() const;
  bool has_tiny_sums() const;
  bool has_shallow_sums() const;  // so short that low tiles take them one row at a time
  bool is_chained() const;        // whether there are too few sums to keep the multipliers busy

  std::string name() const;  // tells candidates apart; tuning files store it
  std::string describe_kernel() const;
};

}  // namespace tilemul
