// How rows or vectors are dealt to tiles.
#pragma once

#include "base/short_list.h"

namespace tilemul {

// Tiles of one size, `tiles` of them from entry `first` of a table on.
struct Band {
  int size;
  Int first, tiles;
  Int partial_lanes;
};
using Bands = ShortList<Band, 3>;

// Sizes differ by one at most, the smaller first.
inline Bands even_bands(Int count, int largest) {
  const Int tiles = ceil_div(count, largest), larger = count % tiles;
  const int size = static_cast<int>(count / tiles);
  Bands bands{{size, 0, tiles - larger, 0}};
  if (larger) bands.push_back({size + 1, (tiles - larger) * size, larger, 0});
  return bands;
}

}  // namespace tilemul
