// A check of kernels that have never run on hardware, before any product relies on them.
#pragma once

#include "microkernels/family.h"

namespace tilemul {

// Whether the tiles of a family with tile registers give exact results on a few small products.
bool passes_self_test(const Family& family);

}  // namespace tilemul
