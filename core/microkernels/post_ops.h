// Scale, bias, residual and activation, on sums that are finished but still in the cache.
#pragma once

#include "microkernels/arithmetic.h"
#include "microkernels/storage.h"

namespace tilemul {
namespace {

// The highest power's coefficient comes first.
template <int Count>
TILEMUL_INLINE F32 polynomial(F32 x, const float (&coefficients)[Count]) {
  F32 sum = splat<F32>(coefficients[0]);
  TILEMUL_UNROLL for (int i = 1; i < Count; ++i) {
    sum = multiply_add(sum, x, splat<F32>(coefficients[i]));
  }
  return sum;
}

// exp(x) for x <= 0, as 2^n exp(r) with |r| <= ln(2) / 2. What would be subnormal is 0.
TILEMUL_INLINE F32 exp_of_negative(F32 x) {
  constexpr float kTaylor[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  // Adding this leaves a whole number, plus the exponent's bias, in the lowest bits.
  constexpr float kShift = 0x1.8p23f + 127;
  constexpr float kLog2E = 1.44269504f, kLn2High = 0x1.62ep-1f, kLn2Low = 3.19461849e-5f;
  const auto vanishes = x < -87.0f;
  x = choose(vanishes, F32{}, x);
  const F32 shifted = multiply_add(x, splat<F32>(kLog2E), splat<F32>(kShift)), n = shifted - kShift;
  const F32 r = multiply_add(n, splat<F32>(-kLn2Low), multiply_add(n, splat<F32>(-kLn2High), x));
  return choose(vanishes, F32{}, polynomial(r, kTaylor) * (F32)((U32)shifted << 23));
}

TILEMUL_INLINE F32 magnitude(F32 x) { return (F32)((U32)x & 0x7fffffff); }

TILEMUL_INLINE F32 sigmoid(F32 x) {
  const F32 small = exp_of_negative(-magnitude(x));
  return choose(x < 0, small, splat<F32>(1.0f)) / (small + 1);
}

// The normal distribution function. Its tail is exp(-x^2 / 2) t P(t), with t = 1 / (1 + 0.3 |x|);
// P is a minimax fit, within 1.3e-7 of the true factor wherever the tail is a normal number.
TILEMUL_INLINE F32 normal_below(F32 x) {
  constexpr float kFit[] = {0.0359324391f, -0.158279141f, 0.208212338f, -0.0553993848f,
                            0.129472253f,  0.0996365352f, 0.120798517f, 0.119626379f};
  const F32 t = 1 / (magnitude(x) * 0.3f + 1);
  const F32 tail = exp_of_negative(x * x * -0.5f) * (t * polynomial(t, kFit));
  return choose(x < 0, tail, 1 - tail);
}

// Double precision is rare in networks, and takes the C library's functions.
inline F64 sigmoid(F64 x) {
  for (int i = 0; i < kWords / 2; ++i) x[i] = 1 / (1 + __builtin_exp(-x[i]));
  return x;
}
inline F64 normal_below(F64 x) {
  for (int i = 0; i < kWords / 2; ++i) x[i] = __builtin_erfc(x[i] * -0.70710678118654752) / 2;
  return x;
}

template <class Math, class StoredBias>
struct PostOps {
  using V = typename Math::V;
  using Real = typename Math::Real;
  using Full = Plain<Math::kBytes>;

  template <Activation Kind>
  static TILEMUL_INLINE V activate(V x) {
    if constexpr (Kind == Activation::relu) return choose(x < 0, V{}, x);  // a NaN stays
    if constexpr (Kind == Activation::relu6)
      return choose(x > 6, splat<V>(Real(6)), activate<Activation::relu>(x));
    if constexpr (Kind == Activation::gelu) return x * normal_below(x);
    if constexpr (Kind == Activation::silu) return x * sigmoid(x);
    if constexpr (Kind == Activation::gelu_tanh) {
      constexpr Real kTwiceRootOfTwoOverPi = 1.59576912160573071, kCubic = 0.044715;
      return x * sigmoid(x * kTwiceRootOfTwoOverPi * (x * x * kCubic + 1));
    }
    return x;
  }

  // An absent scale or residual is read from one vector on the stack, again and again.
  template <Activation Kind, bool Moves>
  static void lines_with_more(const PostOpArgs& s) {
    const V one = splat<V>(Real(1)), zero = splat<V>(Real(-0.0));
    const auto or_else = [](const char* array, Int offset, const V& absent) {
      return array ? array + offset : reinterpret_cast<const char*>(&absent);
    };
    const Int rest = s.length % Full::kLanes, whole_bytes = (s.length - rest) * Math::kBytes;
    const Int scale_step = s.scale ? kVectorBytes : 0,
              residual_step = s.residual ? kVectorBytes : 0;
    for (const Line* line = s.lines; line != s.lines + s.line_count; ++line) {
      char* sums = s.sums + line->sums;
      const char *bias = or_else(s.bias, line->bias, zero),
                 *scale = or_else(s.scale, line->bias, one),
                 *residual = or_else(s.residual, line->sums, zero);
      const V fixed_bias = Math::broadcast(bias, 0), fixed_scale = Math::broadcast(scale, 0);
      const auto finished = [&](auto read) __attribute__((always_inline)) {
        const V scaled = multiply_add(read(sums), Moves ? read(scale) : fixed_scale,
                                      Moves ? read(bias) : fixed_bias);
        return activate<Kind>(scaled + read(residual));
      };
      for (char* const end = sums + whole_bytes; sums != end; sums += kVectorBytes) {
        store(sums, finished([](const char* from) { return load<V>(from); }));
        bias += kVectorBytes, scale += scale_step, residual += residual_step;
      }
      if (!rest) continue;
      const V values = finished([&](const char* from) { return (V)Full::read_some(from, rest); });
      store_partial(sums, (F32)values, rest * Math::kBytes);
    }
  }

  template <Activation Kind>
  static void lines_with_bias(const PostOpArgs& s) {
    const Int length = s.length;
    const bool moves = s.bias && s.bias_moves;
    for (const Line* line = s.lines; line != s.lines + s.line_count; ++line) {
      char* sums = s.sums + line->sums;
      const char* const bias = s.bias ? s.bias + line->bias : nullptr;
      const V fixed =
          splat<V>(bias && !moves ? ((V)StoredBias::read_some(bias, 1))[0] : Real(-0.0));
      Int i = 0;
      for (; i + Full::kLanes <= length; i += Full::kLanes, sums += kVectorBytes) {
        const V added = moves ? (V)StoredBias::read(bias + i * StoredBias::kBytes) : fixed;
        store(sums, activate<Kind>(load<V>(sums) + added));
      }
      if (const Int rest = length - i) {
        const V added =
            moves ? (V)StoredBias::read_some(bias + i * StoredBias::kBytes, rest) : fixed;
        const V values = activate<Kind>((V)Full::read_some(sums, rest) + added);
        store_partial(sums, (F32)values, rest * Math::kBytes);
      }
    }
  }

  template <Activation Kind>
  static void lines(const PostOpArgs& s) {
    if (!s.scale && !s.residual) return lines_with_bias<Kind>(s);
    PostOpArgs rest = s;
    if (StoredBias::kBytes != Math::kBytes)  // which has no scale
      lines_with_bias<Activation::none>(s), rest.bias = nullptr;
    using Wide = PostOps<Math, Full>;
    rest.bias&& s.bias_moves ? Wide::template lines_with_more<Kind, true>(rest)
                             : Wide::template lines_with_more<Kind, false>(rest);
  }

  static void run(const PostOpArgs& s) {
    switch (s.activation) {
      case Activation::none:
        return lines<Activation::none>(s);
      case Activation::relu:
        return lines<Activation::relu>(s);
      case Activation::gelu:
        return lines<Activation::gelu>(s);
      case Activation::gelu_tanh:
        return lines<Activation::gelu_tanh>(s);
      case Activation::silu:
        return lines<Activation::silu>(s);
      case Activation::relu6:
        return lines<Activation::relu6>(s);
    }
  }
};

}  // namespace
}  // namespace tilemul
