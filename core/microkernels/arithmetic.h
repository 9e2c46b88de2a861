// Multiply-add for each accumulator type. A sum is kept in `kParts` registers until `finish`, so
// that complex and 64-bit integer products need no shuffle in the inner loop.
#pragma once

#include <string_view>

#include TILEMUL_SET_HEADER

namespace tilemul {
namespace {

// The portable kernels only stand in where no instruction set of ours runs. So that they add little
// to every build, they have only small tiles, and no versions for special shapes or strides.
constexpr bool kIsPortable = std::string_view(kName) == "generic";

// Unpinned, GCC leaves an unrolled loop's additions to its end, and spills the products.
TILEMUL_INLINE U32 multiply_add(U32 a, U32 b, U32 c) { return pinned(a * b + c); }

struct BasicMath {
  static constexpr bool kHasKPacks = false;  // whether an element holds several steps of K
  static constexpr int kSpareRegisters = 0;  // that a step needs for itself
  static constexpr int kSteps = 1;           // see Family::steps
};

template <class T, class Vector>
struct RealMath : BasicMath {
  using V = Vector;
  using Real = T;
  static constexpr int kBytes = sizeof(T), kParts = 1;

  static TILEMUL_INLINE V broadcast(const char* a, int) { return splat<V>(load<T>(a)); }
  static TILEMUL_INLINE V spread(V a, int) { return a; }
  static TILEMUL_INLINE V step(V a, V b, V sum, int) { return multiply_add(a, b, sum); }
  static TILEMUL_INLINE V finish(const V (&sum)[1], const Epilogue&) { return sum[0]; }
  static TILEMUL_INLINE V times(V x, const Scalar& factor) {
    if constexpr (T(0.5) == 0) {
      return x * static_cast<T>(factor.whole);
    } else {
      return x * static_cast<T>(factor.real);
    }
  }
};

// Part 0 sums re(a) * b and part 1 im(a) * b. Conjugation is then a matter of signs at the end.
template <class T, class Vector>
struct ComplexMath : BasicMath {
  using V = Vector;
  using Real = T;
  static constexpr int kBytes = 2 * sizeof(T), kParts = 2;
  static constexpr bool kSingle = sizeof(T) == 4;

  static TILEMUL_INLINE V exchange(V x) {
    return kSingle ? shuffle<1, 0, 3, 2>(x, x) : shuffle<2, 3, 0, 1>(x, x);
  }
  static TILEMUL_INLINE V conjugate(V x) {
    return kSingle ? shuffle<0, 5, 2, 7>(x, -x) : shuffle<0, 1, 6, 7>(x, -x);
  }
  static TILEMUL_INLINE V times_i(V x) { return exchange(conjugate(x)); }

  static TILEMUL_INLINE V broadcast(const char* a, int part) {
    return splat<V>(load<T>(a + part * sizeof(T)));
  }
  static TILEMUL_INLINE V spread(V a, int part) {
    if (part == 0) return kSingle ? shuffle<0, 0, 2, 2>(a, a) : shuffle<0, 1, 0, 1>(a, a);
    return kSingle ? shuffle<1, 1, 3, 3>(a, a) : shuffle<2, 3, 2, 3>(a, a);
  }
  static TILEMUL_INLINE V step(V a, V b, V sum, int) { return multiply_add(a, b, sum); }
  static TILEMUL_INLINE V finish(const V (&sum)[2], const Epilogue& epilogue) {
    if (epilogue.implicit_one >= 0) {  // its zero imaginary part must not meet an infinity
      const V parts =
          kSingle ? shuffle<0, 4, 2, 6>(sum[0], sum[1]) : shuffle<0, 1, 4, 5>(sum[0], sum[1]);
      const V value = epilogue.implicit_one == 0 ? sum[0] : parts;
      return epilogue.conj_a || epilogue.conj_b ? conjugate(value) : value;
    }
    const V turned = times_i(sum[1]);
    const V value = epilogue.conj_a == epilogue.conj_b ? sum[0] + turned : sum[0] - turned;
    return epilogue.conj_b ? conjugate(value) : value;
  }
  static TILEMUL_INLINE V times(V x, const Scalar& factor) {
    const V scaled = x * static_cast<T>(factor.real);
    // A real factor must not turn an infinity into NaN.
    return factor.imag == 0 ? scaled : scaled + times_i(x) * static_cast<T>(factor.imag);
  }
};

// Part 0 sums the products of the low halves, part 1 the two cross products, modulo 2^32.
struct Int64Math : BasicMath {
  using V = U64;
  using Real = std::uint64_t;
  static constexpr int kBytes = 8, kParts = 2;

  static TILEMUL_INLINE V spread(V a, int part) { return part ? shuffle<1, 0, 3, 2>(a, a) : a; }
  static TILEMUL_INLINE V broadcast(const char* a, int part) {
    return spread(splat<V>(load<Real>(a)), part);
  }
  static TILEMUL_INLINE V step(V a, V b, V sum, int part) {
    if (part) return (V)multiply_add((U32)a, (U32)b, (U32)sum);
    return pinned(sum + multiply_low_halves(a, b));
  }
  static TILEMUL_INLINE V finish(const V (&sum)[2], const Epilogue&) {
    return sum[0] + ((sum[1] + (sum[1] >> 32)) << 32);
  }
  static TILEMUL_INLINE V times(V x, const Scalar& factor) {
    return x * static_cast<Real>(factor.whole);
  }
};

}  // namespace
}  // namespace tilemul
