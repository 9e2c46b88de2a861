// float16 and bfloat16 in software. Static, so that each instruction set keeps its own copy.
#pragma once

#include <cstdint>
#include <cstring>

namespace tilemul {

template <class To, class From>
static inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

static inline float from_float16(std::uint16_t half) {
  const std::uint32_t magnitude = half & 0x7fffu;
  std::uint32_t bits;
  if (magnitude >= 0x7c00u) {
    bits = magnitude << 13 | 0x7f800000u;
  } else if (magnitude >= 0x400u) {
    bits = (magnitude << 13) + (112u << 23);
  } else {
    bits = bits_as<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  }
  return bits_as<float>(bits | (half & 0x8000u) << 16);
}

static inline std::uint16_t to_float16(float value) {
  const std::uint32_t bits = bits_as<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffu;
  std::uint32_t half;
  if (magnitude >= 0x47800000u) {
    half = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
  } else if (magnitude < 0x38800000u) {
    // To multiples of 2^-24, the spacing of subnormals; in integers, which know no rounding mode.
    const std::uint32_t shift = magnitude < 0x33000000u ? 25 : 126 - (magnitude >> 23);
    const std::uint32_t digits = (magnitude & 0x7fffffu) | 0x800000u;
    half = (digits + (1u << (shift - 1)) - 1 + (digits >> shift & 1)) >> shift;
  } else {
    half = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
  }
  return static_cast<std::uint16_t>(half | (bits >> 16 & 0x8000u));
}

static inline float from_bfloat16(std::uint16_t half) {
  return bits_as<float>(std::uint32_t{half} << 16);
}

static inline std::uint16_t to_bfloat16(float value) {
  const std::uint32_t bits = bits_as<std::uint32_t>(value);
  if (value != value) return static_cast<std::uint16_t>(bits >> 16 | 0x40u);
  return static_cast<std::uint16_t>((bits + 0x7fffu + (bits >> 16 & 1)) >> 16);
}

}  // namespace tilemul
