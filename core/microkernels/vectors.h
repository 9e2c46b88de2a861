// Vector types and all that the compiler's vector extensions can say for any instruction set.
// The file that includes this defines TILEMUL_VECTOR_BYTES, and adds what needs intrinsics.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "base/dtype.h"

#define TILEMUL_INLINE inline __attribute__((always_inline))
#define TILEMUL_UNROLL _Pragma("GCC unroll 32")

namespace tilemul {
namespace {

constexpr int kVectorBytes = TILEMUL_VECTOR_BYTES;
constexpr int kWords = kVectorBytes / 4;

// Shuffles are cheap only within each 128-bit part of a vector.
constexpr int kVec128s = kVectorBytes / 16;

typedef float F32 __attribute__((vector_size(kVectorBytes)));
typedef double F64 __attribute__((vector_size(kVectorBytes)));
typedef std::uint32_t U32 __attribute__((vector_size(kVectorBytes)));
typedef std::uint64_t U64 __attribute__((vector_size(kVectorBytes)));
typedef std::uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
typedef float Vec128 __attribute__((vector_size(16)));

template <class V>
TILEMUL_INLINE V load(const char* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
TILEMUL_INLINE void store(char* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Prefetches `Bytes` bytes that lie `Distance` bytes ahead. The hardware's own prefetcher stops at
// each page.
template <int Bytes, int Distance>
TILEMUL_INLINE void prefetch_ahead(const char* from) {
  TILEMUL_UNROLL for (int i = 0; i < Bytes; i += 64) __builtin_prefetch(from + Distance + i);
}

// The same value, but made here and in a register: GCC can neither put it off nor load it again.
template <class V>
TILEMUL_INLINE V pinned(V value) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(value));
#elif defined(__x86_64__) && !defined(TILEMUL_EMULATE_AVX512)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// Subtracting zero keeps the sign of a zero, and compiles to nothing.
template <class V, class T>
TILEMUL_INLINE V splat(T value) {
  return value - V{};
}

template <class Mask, class V>
TILEMUL_INLINE V choose(Mask takes_a, V a, V b) {
  return (V)(((Mask)a & takes_a) | ((Mask)b & ~takes_a));
}

template <class Pattern, int... Word>
TILEMUL_INLINE F32 shuffle_words(F32 a, F32 b, std::integer_sequence<int, Word...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a, b, Pattern::source(Word)...);
#else
  return __builtin_shuffle(a, b, U32{Pattern::source(Word)...});
#endif
}

// Each 128-bit part becomes these four of its words: 0 to 3 from a, 4 to 7 from b.
template <int W0, int W1, int W2, int W3>
struct InVec128 {
  static constexpr int source(int word) {
    const int pick = word % 4 == 0 ? W0 : word % 4 == 1 ? W1 : word % 4 == 2 ? W2 : W3;
    return word / 4 * 4 + pick % 4 + pick / 4 * kWords;
  }
};

template <int W0, int W1, int W2, int W3, class V>
TILEMUL_INLINE V shuffle(V a, V b) {
  return (V)shuffle_words<InVec128<W0, W1, W2, W3>>((F32)a, (F32)b,
                                                    std::make_integer_sequence<int, kWords>());
}

// Transposes, within each 128-bit part, the square that Side vectors make.
template <int Side, class V>
TILEMUL_INLINE void transpose_vec128s(V (&v)[Side]) {
  if constexpr (Side == 2) {
    const V low = shuffle<0, 1, 4, 5>(v[0], v[1]);
    v[1] = shuffle<2, 3, 6, 7>(v[0], v[1]);
    v[0] = low;
  } else if constexpr (Side == 4) {
    const V t0 = shuffle<0, 4, 1, 5>(v[0], v[1]), t1 = shuffle<2, 6, 3, 7>(v[0], v[1]);
    const V t2 = shuffle<0, 4, 1, 5>(v[2], v[3]), t3 = shuffle<2, 6, 3, 7>(v[2], v[3]);
    v[0] = shuffle<0, 1, 4, 5>(t0, t2);
    v[1] = shuffle<2, 3, 6, 7>(t0, t2);
    v[2] = shuffle<0, 1, 4, 5>(t1, t3);
    v[3] = shuffle<2, 3, 6, 7>(t1, t3);
  }
}

// The even or the odd 128-bit parts of a, and then those of b.
template <int First>
struct EveryOtherVec128 {
  static constexpr int source(int word) { return (word / 4 * 2 + First) * 4 + word % 4; }
};

// Transposes the square that as many vectors make as each has lanes.
template <int Lanes>
TILEMUL_INLINE void transpose_vectors(F32 (&v)[Lanes]) {
  constexpr int kSide = Lanes / kVec128s;
  constexpr auto kEachWord = std::make_integer_sequence<int, kWords>();
  F32 groups[kVec128s][kSide];
  TILEMUL_UNROLL for (int i = 0; i < Lanes; ++i) groups[i / kSide][i % kSide] = v[i];
  TILEMUL_UNROLL for (auto& group : groups) transpose_vec128s(group);
  TILEMUL_UNROLL for (int i = 0; i < Lanes; ++i) v[i] = groups[i / kSide][i % kSide];
  TILEMUL_UNROLL for (int parts = 1; parts < kVec128s; parts *= 2) {
    TILEMUL_UNROLL for (int i = 0; i < Lanes; ++i) groups[i / kSide][i % kSide] = v[i];
    TILEMUL_UNROLL for (int i = 0; i < Lanes / 2; ++i) {
      const F32 a = groups[i / kSide * 2][i % kSide], b = groups[i / kSide * 2 + 1][i % kSide];
      v[i] = shuffle_words<EveryOtherVec128<0>>(a, b, kEachWord);
      v[Lanes / 2 + i] = shuffle_words<EveryOtherVec128<1>>(a, b, kEachWord);
    }
  }
}

// The first `bytes` of a 128-bit part (a multiple of 4), then zeros.
TILEMUL_INLINE Vec128 load_vec128(const char* from, Int bytes) {
  typedef double Pairs __attribute__((vector_size(16)));
  if (bytes >= 16) return load<Vec128>(from);
  if (bytes == 4) return Vec128{load<float>(from), 0, 0, 0};
  Vec128 value = (Vec128)Pairs{load<double>(from), 0};
  if (bytes == 12) value[2] = load<float>(from + 8);
  return value;
}

TILEMUL_INLINE void store_vec128(char* to, Vec128 value, Int bytes) {
  typedef double Pairs __attribute__((vector_size(16)));
  if (bytes >= 16) return store(to, value);
  if (bytes == 4) return store(to, value[0]);
  store(to, ((Pairs)value)[0]);
  if (bytes == 12) store(to + 8, value[2]);
}

#if TILEMUL_VECTOR_BYTES == 16
TILEMUL_INLINE F32 alone(Vec128 part) { return part; }
TILEMUL_INLINE F32 join(const Vec128 (&parts)[1]) { return parts[0]; }
TILEMUL_INLINE void split(F32 value, Vec128 (&parts)[1]) { parts[0] = value; }
TILEMUL_INLINE F32 load_partial(const char* from, Int bytes) { return load_vec128(from, bytes); }
TILEMUL_INLINE void store_partial(char* to, F32 value, Int bytes) {
  store_vec128(to, value, bytes);
}
#endif

}  // namespace
}  // namespace tilemul
