// Numbers the boxes of a plan, and finds each one in the operands.
#pragma once

#include "run/box.h"

namespace tilemul {

// Where a box lies. Positions add up: one of the result plus one of the sum is one of the problem.
struct Position {
  Int offset[4] = {};                   // by operand
  Int id[2] = {};                       // equal where the box of A, or of B, is the same
  Int shape = 0;                        // a bit for each axis that is at its ragged end
  Int below_diagonal = 0;               // its first row less its first column
  Int corner[kMaxAxesWithTables] = {};  // the index along each axis that has a table

  Position operator+(const Position& other) const {
    Position sum = *this;
    for (int operand : {A, B, C, kBias}) sum.offset[operand] += other.offset[operand];
    for (int operand : {A, B}) sum.id[operand] += other.id[operand];
    for (int i = 0; i < kMaxAxesWithTables; ++i) sum.corner[i] += other.corner[i];
    sum.shape += other.shape, sum.below_diagonal += other.below_diagonal;
    return sum;
  }
  void advance(const Axis& axis, Int index) {
    for (int operand : {A, B, C, kBias}) offset[operand] += index * axis.stride[operand];
  }
};

// Counts through the boxes along some axes.
class Odometer {
 public:
  struct Wheel {
    Int count, box;
    Int offset[4], id[2];  // from one box to the next
    Int last_shape;
    int axis;  // if it has a table, else -1
    const Int* table[3];
    Int below_diagonal;
  };
  void add(const Wheel& wheel) { wheels_.push_back(wheel), count_ *= wheel.count; }
  Int count() const { return count_; }

  Position at(Int index) const {
    Position position;
    for (const Wheel& wheel : wheels_) {
      const Int i = index < wheel.count ? index : index % wheel.count;
      index = index < wheel.count ? 0 : index / wheel.count;
      for (int operand : {A, B, C, kBias}) position.offset[operand] += i * wheel.offset[operand];
      for (int operand : {A, B}) position.id[operand] += i * wheel.id[operand];
      position.below_diagonal += i * wheel.below_diagonal;
      if (i + 1 == wheel.count) position.shape += wheel.last_shape;
      if (wheel.axis < 0) continue;
      position.corner[wheel.axis] = i * wheel.box;
      for (int operand : {A, B, C}) {
        if (wheel.table[operand]) position.offset[operand] += wheel.table[operand][i * wheel.box];
      }
    }
    return position;
  }

 private:
  std::vector<Wheel> wheels_;
  Int count_ = 1;
};

// The boxes along every axis without a tag.
struct Grid {
  Odometer result, sum;
  Int distinct[2] = {1, 1};  // boxes of A and B within one box of the batch
  Int boxes[2] = {1, 1};     // and in all
  AxisList ragged;           // by bit of Position::shape

  // `order` lists the result's axes, fastest first.
  Grid(const Plan& plan, const AxisList& order);
  Int shapes() const { return Int{1} << ragged.size(); }
  Extents extents(const Plan& plan, Int shape) const;
};

}  // namespace tilemul
