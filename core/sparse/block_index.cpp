#include "sparse/block_index.h"

#include <numeric>
#include <stdexcept>
#include <string>

namespace tilemul {

BlockIndex::BlockIndex(Side rows, Side columns, const Int* block_rows, const Int* block_columns,
                       Int count)
    : sides_{rows, columns} {
  constexpr Int kMaxSize = Int{1} << 36, kMaxBlocks = Int{1} << 28;
  for (const Side& side : sides_) {
    if (side.size < 0 || side.size > kMaxSize || side.block < 1 || side.block > kMaxBlocks ||
        side.blocks() > kMaxBlocks) {
      throw std::invalid_argument("a side of size " + std::to_string(side.size) + " in blocks of " +
                                  std::to_string(side.block) + " is out of range");
    }
  }
  if (count < 0) throw std::invalid_argument("the number of blocks is negative");
  for (Int i = 0; i < count; ++i) {
    const std::pair place(block_rows[i], block_columns[i]);
    if (place.first < 0 || place.first >= rows.blocks() || place.second < 0 ||
        place.second >= columns.blocks()) {
      throw std::invalid_argument("block " + std::to_string(i) + " lies outside the matrix");
    }
    if (i > 0 && place <= std::pair(block_rows[i - 1], block_columns[i - 1])) {
      throw std::invalid_argument("block " + std::to_string(i) + " is not in row-major order");
    }
  }
  for (int transposed : {0, 1}) {
    const Int* major = transposed ? block_columns : block_rows;
    const Int* minor = transposed ? block_rows : block_columns;
    auto& [starts, entries] = rows_[transposed];
    starts.assign(sides_[transposed].blocks() + 1, 0);
    entries.resize(count);
    for (Int i = 0; i < count; ++i) ++starts[major[i]];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (Int i = count - 1; i >= 0; --i) entries[--starts[major[i]]] = {minor[i], i};
  }
}

}  // namespace tilemul
