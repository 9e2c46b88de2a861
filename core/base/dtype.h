// Element types, and the numbers that scale a product.
#pragma once

#include <cstdint>
#include <optional>

namespace tilemul {

using Int = std::int64_t;

enum class DType : std::uint8_t {
  float32,
  float64,
  complex64,
  complex128,
  int32,
  int64,
  float16,
  bfloat16,
  int8,
  int16,
  uint8,
  uint16,
  uint32,
  uint64,
  boolean,
};
constexpr int kDTypes = 15;

constexpr int size_of(DType type) {
  constexpr int sizes[kDTypes] = {4, 8, 8, 16, 4, 8, 2, 2, 1, 2, 1, 2, 4, 8, 1};
  return sizes[static_cast<int>(type)];
}

constexpr const char* name_of(DType type) {
  constexpr const char* names[kDTypes] = {"float32", "float64", "complex64", "complex128", "int32",
                                          "int64",   "float16", "bfloat16",  "int8",       "int16",
                                          "uint8",   "uint16",  "uint32",    "uint64",     "bool"};
  return names[static_cast<int>(type)];
}

constexpr bool is_half(DType type) { return type == DType::float16 || type == DType::bfloat16; }
constexpr bool is_complex(DType type) {
  return type == DType::complex64 || type == DType::complex128;
}
constexpr bool is_integer(DType type) {
  return type == DType::int32 || type == DType::int64 || type >= DType::int8;
}
constexpr bool is_signed(DType type) { return type < DType::uint8; }

// Sums and products wrap alike for either sign, and commute with truncation, so two integer
// accumulators serve all eight integer types.
constexpr DType accumulator_of(DType result) {
  if (is_half(result)) return DType::float32;
  if (is_integer(result)) return size_of(result) == 8 ? DType::int64 : DType::int32;
  return result;
}

// How an array stores its elements.
struct Format {
  DType type = DType::float32;
  bool byte_swapped = false;
  std::optional<DType> rounded_to = std::nullopt;  // a half type, as they are read
  bool has_seven_bits = false;                     // bytes that are known to lie from 0 to 127
};

// An operand of a product of this type. Conversion to the accumulator alone would keep digits that
// a half type lacks.
constexpr Format as_operand_of(DType product, Format format) {
  if (!is_half(product) || format.type == product || size_of(format.type) == 1) return format;
  return {format.type, format.byte_swapped, product};
}

enum class Activation : std::uint8_t { none, relu, gelu, gelu_tanh, silu, relu6 };

// alpha or beta. Integer accumulators read `whole`, which a double could not hold exactly.
struct Scalar {
  double real = 0;
  double imag = 0;
  Int whole = 0;
};
constexpr Scalar kZero{0, 0, 0};
constexpr Scalar kOne{1, 0, 1};

constexpr bool is_zero(const Scalar& x) { return x.real == 0 && x.imag == 0; }
constexpr bool is_one(const Scalar& x) { return x.real == 1 && x.imag == 0; }

}  // namespace tilemul
