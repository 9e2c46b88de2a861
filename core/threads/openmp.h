// An OpenMP runtime that another library has loaded.
#pragma once

#include <string>

#include "threads/pool.h"

namespace tilemul {

// The way to start a parallel region in the runtime that this loaded library links, and not in
// another package's copy. Null if it links none that we know.
OpenMpParallel find_openmp(const std::string& library);

}  // namespace tilemul
