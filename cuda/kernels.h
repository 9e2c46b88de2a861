// The compiled kernels. compile_kernels.py writes their table.
#pragma once

#include <vector>

#include "tilemul.h"

namespace tilemul::cuda {

enum class Parameter { a, b, c, alpha, beta, m, n, k, lda, ldb, ldc, zero };

// As `Pace` in _tiles.py.
struct Pace {
  double step_ns, latency_ns, store_ns, wait_ns;
  int together;
};

// For a row-major c.
struct Kernel {
  int major;  // of the compute capability
  tilemul_dtype dtype;
  bool transposes_a, transposes_b;
  bool moves_vectors;  // of 16 bytes
  int candidate;
  int rows, cols, depth;
  int threads, shared_bytes;
  Pace pace;
  const char* image;
  std::vector<Parameter> parameters;
};

const std::vector<Kernel>& kernels();

}  // namespace tilemul::cuda
