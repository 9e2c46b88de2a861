#include "base/convert.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>
#include <type_traits>
#include <utility>

#include "base/half.h"

namespace tilemul {
namespace {

template <class Real>
struct Complex {
  Real real, imag;
};
struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};
struct Bool {
  std::uint8_t byte;
};

// In the order of DType.
using Types = std::tuple<float, double, Complex<float>, Complex<double>, std::int32_t, std::int64_t,
                         Float16, BFloat16, std::int8_t, std::int16_t, std::uint8_t, std::uint16_t,
                         std::uint32_t, std::uint64_t, Bool>;

template <class T>
constexpr bool kComplex = std::is_same_v<T, Complex<float>> || std::is_same_v<T, Complex<double>>;

template <class T>
auto real_part(T x) {
  if constexpr (kComplex<T>) {
    return x.real;
  } else if constexpr (std::is_same_v<T, Float16>) {
    return from_float16(x.bits);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return from_bfloat16(x.bits);
  } else if constexpr (std::is_same_v<T, Bool>) {
    return int{x.byte != 0};
  } else {
    return x;
  }
}

template <class T>
auto imag_part([[maybe_unused]] T x) {
  if constexpr (kComplex<T>) {
    return x.imag;
  } else {
    return 0.0f;
  }
}

// Rounds to odd, so that a second rounding, to a half type, is as good as a single one.
float round_to_odd(double x) {
  const float nearest = static_cast<float>(x);
  if (nearest == x || x != x) return nearest;
  return bits_as<float>((bits_as<std::uint32_t>(nearest) - (std::abs(nearest) > std::abs(x))) | 1u);
}

float round_to_odd(float x) { return x; }
template <class Integer>
float round_to_odd(Integer x) {
  return round_to_odd(static_cast<double>(x));
}

// Out of range, the cast is undefined in C++ and unspecified in NumPy.
std::uint64_t truncate(double x) {
  if (x >= 0x1p63 && x < 0x1p64) return static_cast<std::uint64_t>(x);
  return std::abs(x) < 0x1p63 ? static_cast<std::uint64_t>(static_cast<Int>(x)) : 1ull << 63;
}

template <class To, class From>
To cast(From x) {
  const auto real = real_part(x);
  if constexpr (kComplex<To>) {
    using Real = decltype(To::real);
    return {static_cast<Real>(real), static_cast<Real>(imag_part(x))};
  } else if constexpr (std::is_same_v<To, Float16>) {
    return {to_float16(round_to_odd(real))};
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return {to_bfloat16(round_to_odd(real))};
  } else if constexpr (std::is_same_v<To, Bool>) {
    return {real != 0 || imag_part(x) != 0};
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<decltype(real)>) {
    return static_cast<To>(truncate(real));
  } else {
    return static_cast<To>(real);
  }
}

template <class From, class To>
void convert_run(const char* __restrict source, char* __restrict target, Int count) {
  for (Int i = 0; i < count; ++i) {
    From x;
    std::memcpy(&x, source + i * sizeof(From), sizeof x);
    const To y = cast<To>(x);
    std::memcpy(target + i * sizeof(To), &y, sizeof y);
  }
}

template <std::size_t... Pair>
constexpr auto all_pairs(std::index_sequence<Pair...>) {
  return std::array{&convert_run<std::tuple_element_t<Pair / kDTypes, Types>,
                                 std::tuple_element_t<Pair % kDTypes, Types>>...};
}

}  // namespace

void convert(DType from, const char* source, DType to, char* target, Int count) {
  static constexpr auto converters = all_pairs(std::make_index_sequence<kDTypes * kDTypes>());
  converters[static_cast<int>(from) * kDTypes + static_cast<int>(to)](source, target, count);
}

void swap_bytes(DType type, char* data, Int count) {
  const int word = size_of(type) / (is_complex(type) ? 2 : 1);
  for (char* end = data + count * size_of(type); data < end; data += word) {
    std::reverse(data, data + word);
  }
}

}  // namespace tilemul
