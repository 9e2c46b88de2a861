#include "ops/gemm/input_error.h"

#include <cstring>

#include "base/half.h"

namespace tilemul {
namespace {

template <class Stored>
Stored element(const char* data, Int index) {
  Stored value;
  std::memcpy(&value, data + index * sizeof value, sizeof value);
  return value;
}

template <class Read>
double add_squares(Int length, Read read) {
  double parts[4] = {};
  const auto add = [&](Int i, double& part) {
    const double value = read(i);
    part += value * value;
  };
  Int i = 0;
  for (; i + 4 <= length; i += 4) {
    for (int j = 0; j < 4; ++j) add(i + j, parts[j]);
  }
  for (; i < length; ++i) add(i, parts[0]);
  return (parts[0] + parts[2]) + (parts[1] + parts[3]);
}

}  // namespace

double InputError::sum_of_squares(const char* sums, const float* bias, Int length) {
  return add_squares(length, [&](Int i) { return element<float>(sums, i) + bias[i]; });
}

double InputError::sum_of_squared_scales(const char* scales, Int count) {
  return add_squares(count,
                     [&](Int i) { return from_bfloat16(element<std::uint16_t>(scales, i)); });
}

bool InputError::is_all_zeros(Int row) const {
  const Axis& m = plan_.axes[kAxisM];
  const char* const x =
      arguments_.inputs[0] + (m.table[A] ? plan_.table_of(m, A)[row] : row * m.stride[A]);
  const bool has_halves = is_half(plan_.types.format[A].type);
  for (Int i = 0; i < terms_of(plan_); ++i) {
    if (has_halves ? element<std::uint16_t>(x, i) & 0x7fff : element<std::uint32_t>(x, i) << 1)
      return false;
  }
  return true;
}

}  // namespace tilemul
