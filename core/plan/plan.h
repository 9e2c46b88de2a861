// How one problem is run, as plain data.
//
// The problem is cut into boxes: `Axis::box` of each axis. For each box, operands that the kernel
// cannot read in place are packed, and the kernel sweeps the box tile by tile.
#pragma once

#include <string>

#include "kernels/kernels.h"
#include "plan/cost/costs.h"
#include "plan/problem.h"

namespace tilemul {

// Scratch limits per thread. Two pack caches, C's buffers and the partial sums make 14 MiB.
constexpr Int kMaxPackedBox = 1 << 20;
constexpr Int kPackCacheBytes = 4 << 20;
constexpr Int kStripBytes = 2 << 20;
constexpr Int kPartialBytes = 4 << 20;

constexpr Int kMostPatchRows = 96;  // more repay packing

using AxisList = ShortList<std::uint8_t>;

// A box as the kernel sees it.
struct BoxShape {
  Int lanes = 1;
  Int sites = 1, rows = 1, columns = 1, depth = 1;  // the batch, M, N and K axes that are not lanes
};

// A box in an operand's memory.
struct Footprint {
  Int elements = 1, run_bytes = 0;  // of one box, and of its contiguous runs
  Int runs = 1;
  Role run_role = Role::n;  // of the slowest axis within a run
  Int boxes = 1;            // distinct ones
  double bytes = 0;         // of the whole operand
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
  int tile_rows = 1, tile_columns = 1;
  bool is_triangle = false;  // only C[m, n] with m >= n is sure to be computed
  Int k_chunks = 1;          // partial sums, for threads to share
  double cycles = 0;         // the cost model's estimate, for one thread

  Plan() {}
  // With the outer kernel, and boxes as the axes have them.
  Plan(const Problem& problem, const Isa& isa)
      : Plan(problem, isa, family_for(isa, problem.types.accumulator())) {}
  Plan(const Problem& problem, const Isa& isa, const Family& kernels);

  // Whether the operand's elements are as the tiles take them, or of a narrower type that has
  // kernels.
  bool is_plain(int operand) const {
    return stored[operand] && stored_bytes(operand) == element_bytes();
  }
  bool is_widened(int operand) const {
    return stored[operand] && !is_plain(operand) && !is_interleaved(operand);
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
    return kernel == Kernel::outer ? Role::n : kernel == Kernel::dot ? Role::k : Role::batch;
  }
  // The operand that a kernel can read as a narrower type.
  int streamed() const { return kernel == Kernel::dot ? A : B; }
  const TileTable& tiles() const;
  // The kernel that takes the place of the tiles on a box with so many lanes, or null.
  TileKernel tiny_kernel(Int lanes, int tile_width) const;

  BoxShape box() const;
  Footprint footprint(int operand) const;
  Int boxes_of(Role role) const;
  Int output_boxes() const;
  AxisList by_stride(int operand) const;  // the axes it moves along, fastest first

  bool follows_tables(int operand) const;  // within a box
  AxisList cut_tables(int operand) const;  // the axes whose tables make its boxes differ
  bool lanes_are_contiguous(int operand) const;
  bool must_pack(int operand) const;
  AxisList packed_lanes(int operand) const;  // the axes that are contiguous once it is packed
  // Axes other than `lanes` that form the operand's fastest contiguous run within a box.
  AxisList run_beside(int operand, const AxisList& lanes) const;
  int step_axis() const;  // the K axis of the kernel's inner loop, or -1

  int patch_depth() const;  // of the kernels that could take B by patches, or 0
  bool takes_patches() const;
  bool has_tiny_sums() const;
  bool has_shallow_sums() const;  // that low tiles take row by row
  bool is_chained() const;        // whether there are too few sums to keep the multipliers busy

  std::string name() const;  // tells candidates apart
  std::string describe_kernel() const;
};

}  // namespace tilemul
