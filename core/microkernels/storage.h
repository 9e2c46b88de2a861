// How elements lie in memory: as the accumulator has them, or as a half type.
#pragma once

#include TILEMUL_SET_HEADER

namespace tilemul {
namespace {

template <int Bytes>
struct Plain {
  static constexpr int kBytes = Bytes;  // of a stored element
  static constexpr int kLanes = kVectorBytes / Bytes;

  static TILEMUL_INLINE F32 read(const char* from) { return load<F32>(from); }
  static TILEMUL_INLINE void write(char* to, F32 value) { store(to, value); }
  static TILEMUL_INLINE F32 read_some(const char* from, Int count) {
    return load_partial(from, count * Bytes);
  }

  // A transposing move carries raw 128-bit parts, and decodes or encodes whole vectors.
  static TILEMUL_INLINE Vec128 read_raw(const char* from, int count) {
    return load_vec128(from, count * Bytes);
  }
  static TILEMUL_INLINE void write_raw(char* to, Vec128 raw, int count) {
    store_vec128(to, raw, count * Bytes);
  }
  static TILEMUL_INLINE F32 decode(F32 raw) { return raw; }
  static TILEMUL_INLINE F32 encode(F32 value) { return value; }
};

TILEMUL_INLINE Halves load_some_halves(const char* from, Int count) {
#if TILEMUL_VECTOR_BYTES == 64 && !defined(TILEMUL_EMULATE_AVX512)
  return (Halves)_mm256_maskz_loadu_epi16(first_words(4 * count), from);
#else
  Halves h{};
  std::memcpy(&h, from, count * 2);
  return h;
#endif
}

typedef std::uint16_t FourHalves __attribute__((vector_size(8)));
typedef std::uint32_t FourWords __attribute__((vector_size(16)));

TILEMUL_INLINE Vec128 load_halves_as_words(const char* from, int count) {
  std::uint64_t bits = 0;
  // One copy of six bytes would go through the stack, and stall on store forwarding.
  std::memcpy(&bits, from, count == 3 ? 4 : count * 2);
  if (count == 3) bits |= std::uint64_t{load<std::uint16_t>(from + 4)} << 32;
  return (Vec128) __builtin_convertvector((FourHalves)bits, FourWords);
}

// Before `decode` and after `encode`, each number lies in the low 16 bits of a word.
template <DType Type>
struct Half {
  static constexpr int kBytes = 2;
  static constexpr int kLanes = kWords;

  static TILEMUL_INLINE F32 widen(Halves h) {
    return Type == DType::float16 ? widen_float16(h) : (F32)(extend(h) << 16);
  }
  static TILEMUL_INLINE F32 decode(F32 raw) {
    if (Type == DType::bfloat16) return (F32)((U32)raw << 16);
    return widen_float16(__builtin_convertvector((U32)raw, Halves));
  }
  static TILEMUL_INLINE F32 encode(F32 value) {
    if (Type == DType::float16) return (F32)extend(narrow_float16(value));
    const U32 bits = (U32)value, is_number = (U32)(value == value);
    const U32 rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (F32)((rounded & is_number) | (0x7fc0 & ~is_number));
  }

  static TILEMUL_INLINE F32 read(const char* from) { return widen(load<Halves>(from)); }
  static TILEMUL_INLINE void write(char* to, F32 value) {
    store(to, Type == DType::float16 ? narrow_float16(value)
                                     : __builtin_convertvector((U32)encode(value), Halves));
  }
  static TILEMUL_INLINE F32 read_some(const char* from, Int count) {
    return widen(load_some_halves(from, count));
  }
  static TILEMUL_INLINE Vec128 read_raw(const char* from, int count) {
    return load_halves_as_words(from, count);
  }
  static TILEMUL_INLINE void write_raw(char* to, Vec128 raw, int count) {
    const FourHalves h = __builtin_convertvector((FourWords)raw, FourHalves);
    std::memcpy(to, &h, count * 2);
  }
};

}  // namespace
}  // namespace tilemul
