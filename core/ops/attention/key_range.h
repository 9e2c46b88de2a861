// Consecutive keys.
#pragma once

#include "base/short_list.h"

namespace tilemul {

struct KeyRange {
  Int first, end;  // it is empty unless first < end

  KeyRange within(KeyRange bounds) const {
    return {std::max(first, bounds.first), std::min(end, bounds.end)};
  }
  KeyRange moved(Int by) const { return {first + by, end + by}; }
  // One of so many nearly equal parts.
  KeyRange part(Int index, Int parts) const {
    const Int size = std::max<Int>(end - first, 0);
    return {first + part_start(size, parts, index), first + part_start(size, parts, index + 1)};
  }
};

}  // namespace tilemul
