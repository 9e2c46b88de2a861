// Conversion between any two element types, as NumPy casts.
#pragma once

#include "base/dtype.h"

namespace tilemul {

// Converts `count` contiguous elements. Neither side need be aligned.
void convert(DType from, const char* source, DType to, char* target, Int count);

void swap_bytes(DType type, char* data, Int count);

}  // namespace tilemul
