// Which blocks a matrix stores, by row and by column.
#pragma once

#include <vector>

#include "base/short_list.h"

namespace tilemul {

// One side of a block matrix.
struct Side {
  Int size = 0, block = 1;

  Int blocks() const { return ceil_div(size, block); }
  Int size_of_block(Int index) const { return std::min(block, size - index * block); }
};

class BlockIndex {
 public:
  struct Entry {
    Int column, block;  // `block` is its position among the values
  };
  struct Rows {
    std::vector<Int> starts;  // of each block row in `entries`, and the end
    std::vector<Entry> entries;
  };

  // Blocks must be in range and in strictly row-major order, or std::invalid_argument is thrown.
  BlockIndex(Side rows, Side columns, const Int* block_rows, const Int* block_columns, Int count);

  const Rows& rows(bool transposed) const { return rows_[transposed]; }
  Side side(int axis) const { return sides_[axis]; }
  Int count() const { return static_cast<Int>(rows_[0].entries.size()); }
  Int bytes() const { return 32 * count() + 8 * (sides_[0].blocks() + sides_[1].blocks()); }

 private:
  Side sides_[2];
  Rows rows_[2];
};

}  // namespace tilemul
