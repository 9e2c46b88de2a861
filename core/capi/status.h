// Turns exceptions into status codes.
#pragma once

#include <new>
#include <stdexcept>
#include <string>

#include "tilemul.h"

namespace tilemul {

// Keeps the message for tilemul_last_error. It allocates nothing.
tilemul_status fail(tilemul_status status, const char* message);

template <class Body>
tilemul_status guarded(Body body) {
  try {
    body();
    return TILEMUL_OK;
  } catch (const std::invalid_argument& error) {
    return fail(TILEMUL_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return fail(TILEMUL_OUT_OF_MEMORY, "out of memory");
  } catch (const std::length_error&) {
    return fail(TILEMUL_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return fail(TILEMUL_INTERNAL_ERROR, error.what());
  }
}

// Throws std::invalid_argument, with the texts and numbers joined.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::string message;
  const auto append = [&](const auto& part) {
    if constexpr (std::is_arithmetic_v<std::decay_t<decltype(part)>>) {
      message += std::to_string(part);
    } else {
      message += part;
    }
  };
  (append(parts), ...);
  throw std::invalid_argument(message);
}

template <class T>
T& required(T* pointer, const char* name) {
  if (!pointer) refuse(name, " is NULL");
  return *pointer;
}

}  // namespace tilemul
