// How rows or vectors are dealt to tiles.
#pragma once

#include "base/short_list.h"
#include "kernels/kernels.h"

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

// For the dot kernel. The hardware fetches ahead along one stream in each page. So a tile takes
// rows that lie far apart, and the next tile goes on where each of them ends. Returns false, and
// lists nothing, if the rows do as well in order.
template <class Rows>
bool deal_short_rows(const Row* in_order, const Bands& bands, Rows& dealt) {
  constexpr Int kPage = 4096;
  const Int tiles = bands[0].tiles + (bands.size() > 1 ? bands[1].tiles : 0);
  const Int count = bands.back().first + bands.back().tiles * bands.back().size;
  const Int stride = count > 1 ? in_order[1].a - in_order[0].a : 0;
  if (stride >= kPage || stride * tiles < kPage) return false;
  dealt.resize(count);
  for (int place = 0; place < bands.back().size; ++place) {
    for (const Band& band : bands) {
      for (Int tile = 0; tile < band.tiles && place < band.size; ++tile)
        dealt[band.first + tile * band.size + place] = *in_order++;
    }
  }
  return true;
}

}  // namespace tilemul
