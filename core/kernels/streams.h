// Simple loops over whole vectors: on packed buffers, for block norms, and to probe the machine.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/storage.h"

namespace tilemul {
namespace {

template <class V>
void add(char* sum, const char* term, Int bytes) {
  for (Int i = 0; i < bytes; i += kVectorBytes)
    store(sum + i, load<V>(sum + i) + load<V>(term + i));
}

template <class Math>
void scale(char* data, double factor, Int bytes) {
  const auto by = static_cast<typename Math::Real>(factor);
  for (Int i = 0; i < bytes; i += kVectorBytes) {
    store(data + i, load<typename Math::V>(data + i) * by);
  }
}

// The largest magnitude, or the sum of squares, of real numbers.
template <class Math, class Stored>
struct Norms {
  using V = typename Math::V;
  using Real = typename Math::Real;
  static constexpr int kLanes = Stored::kLanes;

  // Magnitudes are ordered as their bits are, with NaN above all: it propagates.
  static TILEMUL_INLINE V merge(V a, V b, bool l2) {
    using Bits = decltype(a < b);
    if (l2) return a + b;
    const Bits take_a = (Bits)a > (Bits)b;
    return (V)(((Bits)a & take_a) | ((Bits)b & ~take_a));
  }

  static TILEMUL_INLINE V term(const char* x, Int count, bool l2) {
    const V value = (V)(count >= kLanes ? Stored::read(x) : Stored::read_some(x, count));
    return l2 ? value * value : (V)((U32)value & ~(U32)splat<V>(Real(-0.0)));
  }

  static void across(const NormSweep& s) {
    for (Int first = 0; first < s.count; first += kLanes) {
      const Int count = s.count - first;
      V norm{};
      for (Int i = 0; i < s.length; ++i) {
        const char* x = s.x + first * Stored::kBytes + i * s.length_step;
        norm = merge(norm, term(x, count, s.l2), s.l2);
      }
      char* out = s.out + first * sizeof(Real);
      count >= kLanes ? store(out, norm) : store_partial(out, (F32)norm, count * sizeof(Real));
    }
  }

  static void along(const NormSweep& s) {
    for (Int run = 0; run < s.count; ++run) {
      V norm{};
      for (Int i = 0; i < s.length; i += kLanes) {
        const char* x = s.x + run * s.count_step + i * Stored::kBytes;
        norm = merge(norm, term(x, s.length - i, s.l2), s.l2);
      }
      norm = merge(norm, shuffle<2, 3, 0, 1>(norm, norm), s.l2);
      if (sizeof(Real) == 4) norm = merge(norm, shuffle<1, 0, 3, 2>(norm, norm), s.l2);
      V total = norm;
      TILEMUL_UNROLL for (int g = 1; g < kGranules; ++g) {
        total = merge(total, splat<V>(norm[g * kLanes / kGranules]), s.l2);
      }
      store(s.out + run * sizeof(Real), total[0]);
    }
  }
};

template <class V>
double spin_on(Int rounds) {
  constexpr int kSums = kRegisters - 4;
  static volatile float opaque = 0.5f;
  const V factor = V{} + opaque;
  V sums[kSums];
  TILEMUL_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = V{} + opaque;
  for (Int round = 0; round < rounds; ++round) {
    TILEMUL_UNROLL for (int i = 0; i < kSums; ++i) sums[i] = multiply_add(sums[i], factor, factor);
  }
  TILEMUL_UNROLL for (int i = 1; i < kSums; ++i) sums[0] += sums[i];
  volatile auto used = sums[0][0] + sums[0][1];
  (void)used;
  return 2.0 * static_cast<double>(rounds) * kSums * (kVectorBytes / sizeof(factor[0]));
}

inline double spin(DType type, Int rounds) {
  return type == DType::float64 ? spin_on<F64>(rounds) : spin_on<F32>(rounds);
}

// Four streams at once keep more lines in flight than one does.
inline float stream(const char* data, Int bytes) {
  const Int quarter = bytes / 4 / kVectorBytes * kVectorBytes;
  F32 sums[4] = {};
  for (Int i = 0; i < quarter; i += kVectorBytes) {
    TILEMUL_UNROLL for (int j = 0; j < 4; ++j) sums[j] += load<F32>(data + j * quarter + i);
  }
  const F32 sum = sums[0] + sums[1] + sums[2] + sums[3];
  float total = 0;
  for (int i = 0; i < kWords; ++i) total += sum[i];
  return total;
}

}  // namespace
}  // namespace tilemul
