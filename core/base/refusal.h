// The exception for a bad argument.
#pragma once

#include <stdexcept>
#include <string>

#include "base/short_list.h"

namespace tilemul {

// Throws std::invalid_argument, with the texts, numbers and shapes joined.
template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void refuse(const Parts&... parts) {
  std::string message;
  const auto append = [&](const auto& part) {
    using Part = std::decay_t<decltype(part)>;
    if constexpr (std::is_arithmetic_v<Part>) {
      message += std::to_string(part);
    } else if constexpr (std::is_same_v<Part, Ints>) {
      message += "(";
      for (int i = 0; i < part.size(); ++i) message += (i ? ", " : "") + std::to_string(part[i]);
      message += ")";
    } else {
      message += part;
    }
  };
  (append(parts), ...);
  throw std::invalid_argument(message);
}

}  // namespace tilemul
