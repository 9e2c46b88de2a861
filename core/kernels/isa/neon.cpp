// Armv8 Advanced SIMD.
#define TILEMUL_VECTOR_BYTES 16
#include <arm_neon.h>

#include "kernels/vectors.h"

namespace tilemul {
namespace {

constexpr int kRegisters = 32;

TILEMUL_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
TILEMUL_INLINE F64 multiply_add(F64 a, F64 b, F64 c) { return vfmaq_f64(c, a, b); }
TILEMUL_INLINE U64 multiply_low_halves(U64 a, U64 b) {
  return (U64)vmull_u32(vmovn_u64((uint64x2_t)a), vmovn_u64((uint64x2_t)b));
}

TILEMUL_INLINE F32 widen_float16(Halves h) { return vcvt_f32_f16((float16x4_t)h); }
TILEMUL_INLINE Halves narrow_float16(F32 v) { return (Halves)vcvt_f16_f32(v); }
TILEMUL_INLINE U32 extend(Halves h) { return (U32)vmovl_u16((uint16x4_t)h); }

}  // namespace
}  // namespace tilemul

#include "kernels/stamp.h"

namespace tilemul {
extern const Isa neon_isa = stamp("neon", 0, 1 << 20);
}
