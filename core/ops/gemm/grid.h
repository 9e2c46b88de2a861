// Numbers the cache blocks of a plan, and finds each one in the operands.
#pragma once

#include "ops/gemm/macro_kernel.h"

namespace tilemul {

constexpr int kCornerAxes = std::max(kMaxAxesWithTables, kMaxWindowRank);

// Where a cache block lies. Positions add up: one of the result plus one of the sum is one of the
// problem.
struct Position {
  Int offset[4] = {};            // by operand
  Int id[2] = {};                // equal where the cache block of A, or of B, is the same
  Int shape = 0;                 // a bit for each axis that is at its ragged end
  Int below_diagonal = 0;        // its first row less its first column
  Int corner[kCornerAxes] = {};  // see Origin::corner

  void advance(const Axis& axis, Int index) {
    for (int operand : {A, B, C, kBias}) offset[operand] += index * axis.stride[operand];
  }
};

// Counts through the cache blocks along some axes.
class Loops {
 public:
  struct Loop {
    Int count, cache_block;  // along a window, in its positions
    Int offset[4], id[2];    // from one cache block to the next
    Int last_shape;
    int axis;  // if its index is wanted in `corner`, else -1
    const Int* table[3];
    Int below_diagonal;
  };
  void add(const Loop& loop) { loops_.push_back(loop), count_ *= loop.count; }
  Int count() const { return count_; }

  Position at(Int index) const {
    Position position;
    return move(position, index), position;
  }
  // Adds the position of the cache block with this index.
  void move(Position& position, Int index) const {
    for (const Loop& loop : loops_) {
      const Int i = index < loop.count ? index : index % loop.count;
      index = index < loop.count ? 0 : index / loop.count;
      for (int operand : {A, B, C, kBias}) position.offset[operand] += i * loop.offset[operand];
      for (int operand : {A, B}) position.id[operand] += i * loop.id[operand];
      position.below_diagonal += i * loop.below_diagonal;
      if (i + 1 == loop.count) position.shape += loop.last_shape;
      if (loop.axis < 0) continue;
      position.corner[loop.axis] += i * loop.cache_block;
      for (int operand : {A, B, C}) {
        if (loop.table[operand])
          position.offset[operand] += loop.table[operand][i * loop.cache_block];
      }
    }
  }

 private:
  std::vector<Loop> loops_;
  Int count_ = 1;
};

// The cache blocks along every axis without a tag.
struct Grid {
  Loops result, sum;
  Int distinct[2] = {1, 1};      // cache blocks of A and B within one cache block of the batch
  Int cache_blocks[2] = {1, 1};  // and in all
  AxisList ragged;               // by bit of Position::shape

  // `order` lists the result's axes, fastest first.
  Grid(const Plan& plan, const AxisList& order);
  Int shapes() const { return Int{1} << ragged.size(); }
  Extents extents(const Plan& plan, Int shape) const;
};

}  // namespace tilemul
