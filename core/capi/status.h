// Turns exceptions into status codes.
#pragma once

#include <new>

#include "base/refusal.h"
#include "tilemul.h"

namespace tilemul {

// Keeps the message for tilemul_last_error. It allocates nothing.
tilemul_status fail(tilemul_status status, const char* message);

// For a status that no standard exception stands for.
struct Failure : std::runtime_error {
  Failure(tilemul_status status, const std::string& message)
      : std::runtime_error(message), status(status) {}
  tilemul_status status;
};

template <class Body>
tilemul_status guarded(Body body) {
  try {
    body();
    return TILEMUL_OK;
  } catch (const std::invalid_argument& error) {
    return fail(TILEMUL_INVALID_ARGUMENT, error.what());
  } catch (const Failure& error) {
    return fail(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return fail(TILEMUL_OUT_OF_MEMORY, "out of memory");
  } catch (const std::length_error&) {
    return fail(TILEMUL_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return fail(TILEMUL_INTERNAL_ERROR, error.what());
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (!pointer) refuse(name, " is NULL");
  return *pointer;
}

}  // namespace tilemul
