// Attention's online softmax and its derivative. Each lane is a query, so no sum or maximum crosses
// lanes.
#pragma once

#include <limits>

#include "microkernels/arithmetic.h"
#include "microkernels/softmax_args.h"

namespace tilemul {
namespace {

// 2^r for |r| <= 1/2, the highest power's coefficient first.
template <class Real>
struct PowerOfTwo;
template <>
struct PowerOfTwo<float> {
  using Bits = U32;
  // A minimax fit, within 1e-7.
  float terms[6] = {0.00132647273f, 0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1};
};
template <>
struct PowerOfTwo<double> {
  using Bits = U64;
  double terms[13] = {};
  constexpr PowerOfTwo() {  // Taylor's series, within 2e-16
    terms[12] = 1;
    for (int i = 1; i < 13; ++i) terms[12 - i] = terms[13 - i] * 0.69314718055994531 / i;
  }
};

template <class Math>
struct Softmax {
  using V = typename Math::V;
  using Real = typename Math::Real;
  using Bits = typename PowerOfTwo<Real>::Bits;
  static constexpr int kLanes = kVectorBytes / Math::kBytes;
  static constexpr int kMantissa = std::numeric_limits<Real>::digits - 1;
  static constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;
  static constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

  class Exponential {
   public:
    TILEMUL_INLINE explicit Exponential(double rate)
        : rate_(splat<V>(Real(rate))), least_(splat<V>(Real((2 - kBias) / rate))) {}

    // x = 2^(rate x), for x <= 0. What would be nearly subnormal is 0, and a NaN stays. It takes
    // several vectors at once, as each is one long chain of dependent instructions.
    template <int Count>
    TILEMUL_INLINE void operator()(V (&x)[Count]) const {
      constexpr PowerOfTwo<Real> kFit;
      // Adding this leaves a whole number, plus the exponent's bias, in the lowest bits.
      constexpr Real kShift = Real(std::uint64_t{3} << (kMantissa - 1)) + kBias;
      V shifted[Count], rest[Count], sum[Count];
      TILEMUL_UNROLL for (int i = 0; i < Count; ++i) {
        shifted[i] = multiply_add(x[i], rate_, splat<V>(kShift));
        rest[i] = multiply_add(x[i], rate_, kShift - shifted[i]);
        sum[i] = splat<V>(kFit.terms[0]);
      }
      TILEMUL_UNROLL for (unsigned term = 1; term < sizeof kFit.terms / sizeof(Real); ++term) {
        TILEMUL_UNROLL for (int i = 0; i < Count; ++i) {
          sum[i] = multiply_add(sum[i], rest[i], splat<V>(kFit.terms[term]));
        }
      }
      TILEMUL_UNROLL for (int i = 0; i < Count; ++i) {
        x[i] = x[i] < least_ ? V{} : sum[i] * (V)((Bits)shifted[i] << kMantissa);
      }
    }

   private:
    V rate_, least_;
  };

  // Calls body(offset, an array of vectors to use) for a few keys at a time.
  template <class Body>
  static TILEMUL_INLINE void each_key(Int keys, Int step, Int offset, Body body) {
    V several[4], one[1];
    for (; keys >= 4; keys -= 4, offset += 4 * step) body(offset, several);
    for (; keys > 0; --keys, offset += step) body(offset, one);
  }

  static void add_bias(const SoftmaxArgs& s, const char* bias, bool is_per_key, double factor) {
    const V factors = splat<V>(Real(factor));
    const Int step = s.step;
    char *score = s.scores, *const end = score + s.keys * step;
    const auto add = [&](V term) { store(score, multiply_add(term, factors, load<V>(score))); };
    if (is_per_key) {
      for (; score != end; bias += sizeof(Real)) {
        const V term = splat<V>(load<Real>(bias));
        for (Int v = 0; v < step; v += kVectorBytes, score += kVectorBytes) add(term);
      }
    } else {
      for (; score != end; bias += kVectorBytes, score += kVectorBytes) add(load<V>(bias));
    }
  }

  static void mask(const SoftmaxArgs& s, const MaskedKey* masked, Int count) {
    Bits bit_of_lane;
    for (int lane = 0; lane < kLanes; ++lane) bit_of_lane[lane] = 1u << lane;
    for (; count > 0; --count, ++masked) {
      std::uint32_t seen = masked->seen_by;
      for (Int v = 0; v < s.step; v += kVectorBytes, seen >>= kLanes) {
        char* const score = s.scores + masked->key * s.step + v;
        store(score, choose((bit_of_lane & seen) == 0, splat<V>(-kInfinity), load<V>(score)));
      }
    }
  }

  static void forward(const SoftmaxArgs& s, char* outputs, Int rows, Int row_bytes) {
    const Exponential exponential(s.rate);
    const Int keys = s.keys, step = s.step;
    char *const scores = s.scores, *const running = static_cast<char*>(s.maxima);
    char* const sums = static_cast<char*>(s.sums);
    for (Int v = 0; v < step; v += kVectorBytes) {
      const V before = load<V>(running + v);
      V maxima[4] = {before, before, before, before};
      const auto larger = [](V x, V y) { return x > y ? x : y; };
      each_key(keys, step, v, [&](Int at, auto& x) {
        TILEMUL_UNROLL for (int i = 0; i < int(sizeof x / sizeof(V)); ++i) {
          maxima[i] = larger(load<V>(scores + at + i * step), maxima[i]);
        }
      });
      const V maximum = larger(larger(maxima[0], maxima[1]), larger(maxima[2], maxima[3]));

      V sum{};
      each_key(keys, step, v, [&](Int at, auto& x) {
        TILEMUL_UNROLL for (int i = 0; i < int(sizeof x / sizeof(V)); ++i) {
          x[i] = load<V>(scores + at + i * step) - maximum;
        }
        exponential(x);
        TILEMUL_UNROLL for (int i = 0; i < int(sizeof x / sizeof(V)); ++i) {
          store(scores + at + i * step, x[i]);
          if (i > 0) x[0] += x[i];
        }
        sum += x[0];
      });

      V factors[1] = {before - maximum};
      exponential(factors);
      store(running + v, maximum);
      store(sums + v, multiply_add(load<V>(sums + v), factors[0], sum));
      for (int lane = 0; lane < kLanes && rows > 0; ++lane, --rows, outputs += row_bytes) {
        const Real factor = factors[0][lane];
        for (Int i = 0; i < row_bytes && factor != 1; i += kVectorBytes)
          store(outputs + i, load<V>(outputs + i) * factor);
      }
    }
  }

  static void backward(const SoftmaxArgs& s, char* gradients, const void* deltas) {
    const Exponential exponential(s.rate);
    const Int step = s.step;
    char *const scores = s.scores, *const running = static_cast<char*>(s.maxima);
    char* const sums = static_cast<char*>(s.sums);
    for (Int v = 0; v < step; v += kVectorBytes) {
      const V maximum = load<V>(running + v), inverse = load<V>(sums + v);
      const V delta = load<V>(static_cast<const char*>(deltas) + v);
      each_key(s.keys, step, v, [&](Int at, auto& x) {
        TILEMUL_UNROLL for (int i = 0; i < int(sizeof x / sizeof(V)); ++i) {
          x[i] = load<V>(scores + at + i * step) - maximum;
        }
        exponential(x);
        TILEMUL_UNROLL for (int i = 0; i < int(sizeof x / sizeof(V)); ++i) {
          const V probability = x[i] * inverse;
          store(scores + at + i * step, probability);
          store(gradients + at + i * step,
                probability * (load<V>(gradients + at + i * step) - delta));
        }
      });
    }
  }

  static bool is_finite(const char* data, Int bytes) {
    constexpr Int kExponent = Int{2 * kBias + 1} << kMantissa;
    Bits found{};
    const auto look = [&](F32 x) { found |= (Bits)(((Bits)x & kExponent) == kExponent); };
    for (; bytes >= kVectorBytes; bytes -= kVectorBytes, data += kVectorBytes)
      look(load<F32>(data));
    if (bytes) look(load_partial(data, bytes));
    for (int lane = 1; lane < kLanes; ++lane) found[0] |= found[lane];
    return !found[0];
  }

  static constexpr SoftmaxKernels kKernels = {add_bias, mask, forward, backward, is_finite};
};

}  // namespace
}  // namespace tilemul
