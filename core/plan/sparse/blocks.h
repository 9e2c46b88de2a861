// What the planners know of a block-sparse (BSR) matrix: its sizes, but not where its blocks are.
#pragma once

#include <cstring>

#include "base/refusal.h"
#include "plan/cost/sparse_costs.h"
#include "plan/plan.h"

namespace tilemul {

// The rows or the columns of a matrix, cut into blocks. The last block is ragged if the matrix's
// edge cuts it short.
struct Side {
  static constexpr Int kMaxSize = Int{1} << 36, kMaxBlocks = Int{1} << 28;

  Int size = 0, block = 1;

  Int blocks() const { return ceil_div(size, block); }
  Int size_of_block(Int index) const { return std::min(block, size - index * block); }
  bool is_in_range() const {
    return size >= 0 && size <= kMaxSize && block >= 1 && block <= kMaxBlocks &&
           blocks() <= kMaxBlocks;
  }
  void check() const {
    if (!is_in_range())
      refuse("a side of size ", size, " in blocks of ", block, " is out of range");
  }
};

struct SparseShape {
  Side sides[2];
  Int count = 0, longest_row = 0;  // nonzero blocks: in all, and the most in one block row
  // Whether the index is another library's, read in place. Its rows may then be in any order, and
  // repeat columns, and `longest_row` is only a bound.
  bool is_borrowed = false;
};

// A side whose blocks are cut again, into sub-blocks that each fit one cache block. Blocks of a
// usual size have only one.
struct SubBlocks : Side {
  Int per_block, full;  // how many, and the extent of all but the last
  // The distinct extents among these: a full one, the last of a block, the last of the matrix.
  ShortList<Int> extents;

  explicit SubBlocks(Side side) : Side(side) {
    using sparse_costs::kLongestSubBlock;
    const Int used = std::clamp<Int>(size, 1, block), parts = ceil_div(used, kLongestSubBlock);
    full = parts == 1 ? used : round_up(ceil_div(used, parts), 8);
    per_block = ceil_div(used, full);
    for (Int extent : {full, used % full, size % block % full}) {
      if (extent > 0 && !extents.contains(extent)) extents.push_back(extent);
    }
  }

  Int total() const { return blocks() * per_block; }
  // Which of `extents` a sub-block of block `index` has, or -1 if it lies beyond the matrix.
  int kind(Int index, Int sub_block) const {
    const Int extent = size_of_block(index) - sub_block * full;
    return extent >= full ? 0 : extent <= 0 ? -1 : extent == extents[1] ? 1 : 2;
  }
  Int start(Int index, Int sub_block) const { return index * block + sub_block * full; }
};

// A sparse product is planned as the dense product of one sub-block. These tag its axes.
constexpr std::uint8_t kRowTag = 1, kColumnTag = 2, kDepthTag = 3;

inline int tagged_axis(const Plan& plan, std::uint8_t tag) {
  const auto is_it = [&](const Axis& axis) { return axis.tag == tag; };
  return int(std::find_if(plan.axes.begin(), plan.axes.end(), is_it) - plan.axes.begin());
}

// The layout of the public `gate` argument: a real factor for each block, where zero skips it.
struct Gates {
  bool exist = false, are_float32 = false;  // or else float64
  Int stride = 0;

  double at(const char* data, Int position) const {
    return !exist ? 1 : are_float32 ? read<float>(data, position) : read<double>(data, position);
  }

 private:
  template <class Real>
  double read(const char* data, Int position) const {
    Real gate;
    std::memcpy(&gate, data + position * stride, sizeof gate);
    return gate;
  }
};

}  // namespace tilemul
