// Numbers the boxes of a plan, and finds each one in the operands.
#pragma once

#include "run/box.h"

namespace tilemul {

// Spots add up: a box of the result plus a box of the sum is a box of the problem.
struct Spot {
  Int offset[3] = {0, 0, 0};
  Int id[2] = {0, 0};  // equal where the box of A, or of B, is the same
  Int shape = 0;       // a bit for each axis that is at its ragged end

  Spot operator+(const Spot& other) const {
    return {{offset[A] + other.offset[A], offset[B] + other.offset[B], offset[C] + other.offset[C]},
            {id[A] + other.id[A], id[B] + other.id[B]},
            shape + other.shape};
  }
};

// Counts through the boxes along some axes.
class Odometer {
 public:
  struct Wheel {
    Int count;
    Spot step;  // its `shape` applies to the last box only
  };
  void add(const Wheel& wheel) { wheels_.push_back(wheel), count_ *= wheel.count; }
  Int count() const { return count_; }

  Spot at(Int index) const {
    Spot spot;
    for (const Wheel& wheel : wheels_) {
      const Int i = index < wheel.count ? index : index % wheel.count;
      index = index < wheel.count ? 0 : index / wheel.count;
      for (int operand : {A, B, C}) spot.offset[operand] += i * wheel.step.offset[operand];
      for (int operand : {A, B}) spot.id[operand] += i * wheel.step.id[operand];
      if (i + 1 == wheel.count) spot.shape += wheel.step.shape;
    }
    return spot;
  }

 private:
  std::vector<Wheel> wheels_;
  Int count_ = 1;
};

// The boxes along every axis without a tag.
struct Grid {
  Odometer result, sum;
  Int distinct[2] = {1, 1};  // boxes of A and B within one box of the batch
  AxisList ragged;           // by bit of Spot::shape

  // `order` lists the result's axes, fastest first.
  Grid(const Plan& plan, const AxisList& order);
  Int shapes() const { return Int{1} << ragged.size(); }
  Extents extents(const Plan& plan, Int shape) const;
};

}  // namespace tilemul
