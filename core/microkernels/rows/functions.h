// The elementwise instructions, on vectors of float32.
#pragma once

#include "microkernels/post_ops.h"
#include "microkernels/rows/args.h"

namespace tilemul {
namespace {

// A large argument is first brought 32 nearer to zero, which is exact. The last product then
// overflows or underflows as the true result does.
TILEMUL_INLINE F32 exp_of_any(F32 x) {
  constexpr float kExp32 = 7.89629602e13f, kExpMinus32 = 1.26641655e-14f;
  const auto is_high = x > 64.0f, is_low = x < -64.0f;
  x = x > 100.0f ? splat<F32>(100.0f) : x;
  const F32 near = exp_of_negative(is_high ? x - 32 : is_low ? x + 32 : x);
  return near * (is_high ? splat<F32>(kExp32) : is_low ? splat<F32>(kExpMinus32) : splat<F32>(1.f));
}

TILEMUL_INLINE F32 with_sign_of(F32 x, F32 size) { return (F32)((U32)size | ((U32)x & 1u << 31)); }

// Near zero the closed forms of tanh and erf would cancel, so both take Taylor's series there.
TILEMUL_INLINE F32 hyperbolic_tangent(F32 x) {
  constexpr float kTaylor[] = {-929569. / 638512875, 21844. / 6081075, -1382. / 155925, 62. / 2835,
                               -17. / 315,           2. / 15,          -1. / 3,         1};
  const F32 size = magnitude(x), small = exp_of_negative(size * -2);
  const F32 series = size * polynomial(x * x, kTaylor);
  return with_sign_of(x, size < 0.5f ? series : (1 - small) / (1 + small));
}

TILEMUL_INLINE F32 error_function(F32 x) {
  constexpr double kSlope = 1.12837916709551257;
  constexpr float kTaylor[] = {-kSlope / 6894720, kSlope / 685440, -kSlope / 75600, kSlope / 9360,
                               -kSlope / 1320,    kSlope / 216,    -kSlope / 42,    kSlope / 10,
                               -kSlope / 3,       kSlope};
  const F32 size = magnitude(x), series = size * polynomial(x * x, kTaylor);
  return with_sign_of(x, size < 1.0f ? series : 1 - 2 * normal_below(size * -1.41421356f));
}

template <class Function>
TILEMUL_INLINE F32 lane_by_lane(F32 x, Function function) {
  float lanes[kWords];
  std::memcpy(lanes, &x, sizeof x);
  for (float& lane : lanes) lane = function(lane);
  return load<F32>(reinterpret_cast<const char*>(lanes));
}

TILEMUL_INLINE F32 square_root(F32 x) {
  return lane_by_lane(x, [](float lane) { return __builtin_sqrtf(lane); });
}

template <Activation Kind>
TILEMUL_INLINE F32 activated(F32 x) {
  return PostOps<RealMath<float, F32>, Plain<4>>::activate<Kind>(x);
}

template <Opcode Op>
TILEMUL_INLINE F32 evaluate(F32 x) {
  using Bfloat16 = Half<DType::bfloat16>;
  if constexpr (Op == Opcode::negate) return -x;
  if constexpr (Op == Opcode::abs) return magnitude(x);
  if constexpr (Op == Opcode::exp) return exp_of_any(x);
  if constexpr (Op == Opcode::log)
    return lane_by_lane(x, [](float y) { return __builtin_logf(y); });
  if constexpr (Op == Opcode::sqrt) return square_root(x);
  if constexpr (Op == Opcode::rsqrt) return 1 / square_root(x);
  if constexpr (Op == Opcode::tanh) return hyperbolic_tangent(x);
  if constexpr (Op == Opcode::sigmoid) return sigmoid(x);
  if constexpr (Op == Opcode::erf) return error_function(x);
  if constexpr (Op == Opcode::sin)
    return lane_by_lane(x, [](float y) { return __builtin_sinf(y); });
  if constexpr (Op == Opcode::cos)
    return lane_by_lane(x, [](float y) { return __builtin_cosf(y); });
  if constexpr (Op == Opcode::relu) return activated<Activation::relu>(x);
  if constexpr (Op == Opcode::gelu) return activated<Activation::gelu>(x);
  if constexpr (Op == Opcode::gelu_tanh) return activated<Activation::gelu_tanh>(x);
  if constexpr (Op == Opcode::silu) return activated<Activation::silu>(x);
  if constexpr (Op == Opcode::round_float16) return widen_float16(narrow_float16(x));
  if constexpr (Op == Opcode::round_bfloat16) return Bfloat16::decode(Bfloat16::encode(x));
}

template <Opcode Op>
TILEMUL_INLINE F32 evaluate(F32 a, F32 b) {
  const F32 yes = splat<F32>(1.0f), no{};
  if constexpr (Op == Opcode::add) return a + b;
  if constexpr (Op == Opcode::subtract) return a - b;
  if constexpr (Op == Opcode::multiply) return a * b;
  if constexpr (Op == Opcode::divide) return a / b;
  if constexpr (Op == Opcode::maximum) return b != b ? b : a < b ? b : a;
  if constexpr (Op == Opcode::minimum) return b != b ? b : b < a ? b : a;
  if constexpr (Op == Opcode::less) return a < b ? yes : no;
  if constexpr (Op == Opcode::less_equal) return a <= b ? yes : no;
  if constexpr (Op == Opcode::equal) return a == b ? yes : no;
  if constexpr (Op == Opcode::not_equal) return a != b ? yes : no;
}

template <Opcode Op>
TILEMUL_INLINE F32 evaluate(F32 condition, F32 a, F32 b) {
  static_assert(Op == Opcode::where);
  return condition != 0 ? a : b;
}

}  // namespace
}  // namespace tilemul
