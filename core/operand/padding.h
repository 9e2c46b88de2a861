// Writes those elements of a window's packed cache block that lie beyond the array's edges.
#pragma once

#include "operand/source.h"

namespace tilemul {

class Padding {
 public:
  // The plan's cache block is the packed one, and no two of its windows share an element.
  Padding(const Plan& plan, const View& view, const Vectors& vectors);

  void fill(const Origin& origin, char* packed) const;
  Int heap_bytes() const;

 private:
  // An axis of the cache block, and what one step along it moves.
  struct Loop {
    Int count = 1;
    Int operand = 0;           // 0 if it moves the window
    Int lane = 0, packed = 0;  // only the lanes of panels are not evenly spaced in memory
    int window_axis = 0;
    Int positions = 0;  // along that
  };
  // The loops over the padding of one axis of the window: the two that move along it, the shorter
  // first, and then the others. The last is neither a lane of panels nor needs a new border.
  using Loops = ShortList<Loop>;
  struct Cursor;

  Loops loops_of(int window_axis, const Loops& all) const;
  void fill_box(const Loop* loop, const Loop* last, Cursor& at) const;
  void fill_line(const Loop& line, const Cursor& at) const;

  std::shared_ptr<const Window> window_;
  DType type_, packed_type_;
  alignas(16) char constant_[16];
  std::vector<Loops> sides_;  // by axis of the window
  // Where each lane lies in panels. One that the last vector steps back over lies in two places.
  struct Copies {
    Int first, second;
  };
  std::vector<Copies> lanes_;
};

}  // namespace tilemul
