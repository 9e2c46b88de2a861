#include "engine/overlap.h"

#include <cstdlib>
#include <numeric>

namespace tilemul {

ByteSpan span_of(const Operand& operand, Int period) {
  ByteSpan span{reinterpret_cast<Int>(operand.data), operand.item_bytes};
  for (int i = 0; i < operand.shape.size(); ++i) {
    if (period && operand.strides[i] % period == 0) continue;
    const Int reach = operand.strides[i] * (operand.shape[i] - 1);
    span.start += std::min<Int>(reach, 0), span.bytes += std::abs(reach);
  }
  return span;
}

bool are_disjoint(const Operand& a, const Operand& b) {
  if (a.shape.contains(0) || b.shape.contains(0)) return true;
  const ByteSpan x = span_of(a), y = span_of(b);
  if (x.start + x.bytes <= y.start || y.start + y.bytes <= x.start) return true;

  // Addresses that differ modulo some period differ. Try what the longest strides have in common.
  Ints strides;
  for (const Operand* operand : {&a, &b}) {
    for (int i = 0; i < operand->shape.size(); ++i) {
      if (operand->shape[i] > 1 && operand->strides[i])
        strides.push_back(std::abs(operand->strides[i]));
    }
  }
  strides.sort_by([](Int stride) { return -stride; });
  Int period = 0;
  for (Int stride : strides) {
    period = std::gcd(period, stride);
    const ByteSpan first = span_of(a, period), second = span_of(b, period);
    const Int gap = ((second.start - first.start) % period + period) % period;
    if (first.bytes <= gap && gap + second.bytes <= period) return true;
  }
  return false;
}

bool overlaps_itself(const Operand& operand) {
  const Ints &shape = operand.shape, &strides = operand.strides;
  if (shape.contains(0)) return false;
  Ints axes;
  for (int i = 0; i < shape.size(); ++i) {
    if (shape[i] > 1) axes.push_back(i);
  }
  axes.sort_by([&](Int i) { return std::abs(strides[i]); });
  Int reach = operand.item_bytes;
  for (Int i : axes) {
    if (std::abs(strides[i]) < reach) return true;
    reach += std::abs(strides[i]) * (shape[i] - 1);
  }
  return false;
}

}  // namespace tilemul
