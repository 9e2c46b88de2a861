// Quick tests of whether writing one element can change another.
#pragma once

#include "engine/front_end.h"

namespace tilemul {

struct ByteSpan {
  Int start, bytes;
};

// The addresses between an operand's ends, but for axes that step by a multiple of `period`.
ByteSpan span_of(const Operand& operand, Int period = 0);

// Sees through rows, columns and interleaved slices of one array. A false proves nothing.
bool are_disjoint(const Operand& a, const Operand& b);

// Whether two indices may name one element, so that threads would race for it.
bool overlaps_itself(const Operand& operand);

}  // namespace tilemul
