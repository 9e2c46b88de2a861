// The checks of a GEMM's arguments, for the GPU's library too.
#pragma once

#include "tilemul.h"

namespace tilemul {

void check_gemm(tilemul_dtype dtype, tilemul_order order, tilemul_op op_a, tilemul_op op_b,
                const tilemul_gemm_item& item);

}  // namespace tilemul
