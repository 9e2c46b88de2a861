// An accumulator's type as a C++ type, for the passes that need no micro-kernel.
#pragma once

#include <array>

#include "base/dtype.h"

namespace tilemul {

// Calls body(an array of the real numbers that make an element).
template <class Body>
auto with_element(DType accumulator, Body body) {
  switch (accumulator) {
    case DType::float32:
      return body(std::array<float, 1>{});
    case DType::float64:
      return body(std::array<double, 1>{});
    case DType::complex64:
      return body(std::array<float, 2>{});
    case DType::complex128:
      return body(std::array<double, 2>{});
    case DType::int32:
      return body(std::array<std::uint32_t, 1>{});
    default:
      return body(std::array<std::uint64_t, 1>{});
  }
}

}  // namespace tilemul
