// Offset tables over the axes of a box.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace tilemul {

using Extents = ShortList<Int>;  // of one box, by axis

// Multiplies a table by one more, slower axis: entry + i * step, for i below `count`.
template <class Entry, class Advance>
void extend(std::vector<Entry>& table, Int count, Advance advance) {
  const std::size_t size = table.size();
  table.resize(size * count);
  for (std::size_t i = size; i < table.size(); ++i) table[i] = advance(table[i - size]);
}

template <class Entry>
Int bytes_of(const std::vector<Entry>& table) {
  return static_cast<Int>(table.capacity() * sizeof(Entry));
}

}  // namespace tilemul
