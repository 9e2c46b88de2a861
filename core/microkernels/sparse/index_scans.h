// Passes over a borrowed index of int32 or int64 numbers, at the speed of the caches.
#pragma once

#include TILEMUL_SET_HEADER
#include "microkernels/sparse/args.h"

namespace tilemul {
namespace {

// An int64 is read as its two halves, since not every instruction set compares whole ones quickly.
Span span_of_numbers(const NarrowView& numbers, Int count) {
  const Int bytes = count * numbers.width;
  U32 least = ~U32{}, greatest{};
  Int at = 0;
  for (; at + kVectorBytes <= bytes; at += kVectorBytes) {
    const U32 words = load<U32>(numbers.data + at);
    least = words < least ? words : least, greatest = words > greatest ? words : greatest;
  }
  std::uint32_t low = ~0u, high = 0;
  const auto add = [&](Int offset, std::uint32_t small, std::uint32_t large) {
    if (offset % numbers.width) small = ~0u, large = large ? ~0u : 0;  // an upper half
    low = small < low ? small : low, high = large > high ? large : high;
  };
  for (int i = 0; i < kWords; ++i) add(4 * i, least[i], greatest[i]);
  for (; at < bytes; at += 4)
    add(at, load<std::uint32_t>(numbers.data + at), load<std::uint32_t>(numbers.data + at));
  return {low, Int{high} + (count > 0)};
}

template <class Number, class Vector>
bool never_falls(const char* numbers, Int count) {
  constexpr Int kSize = sizeof(Number), kLanes = kVectorBytes / kSize;
  Vector signs{};  // of the numbers and of their differences
  Int i = 0;
  for (; i + kLanes < count; i += kLanes) {
    const Vector next = load<Vector>(numbers + (i + 1) * kSize);
    signs |= next | (next - load<Vector>(numbers + i * kSize));
  }
  Number sign = load<Number>(numbers);
  for (int lane = 0; lane < kLanes; ++lane) sign |= signs[lane];
  for (; i + 1 < count; ++i) {
    const Number next = load<Number>(numbers + (i + 1) * kSize);
    sign |= next | (next - load<Number>(numbers + i * kSize));
  }
  return !(sign >> (8 * kSize - 1));
}

bool rises_from_zero(const NarrowView& numbers, Int count) {
  return numbers.width == 4 ? never_falls<std::uint32_t, U32>(numbers.data, count)
                            : never_falls<std::uint64_t, U64>(numbers.data, count);
}

}  // namespace
}  // namespace tilemul
