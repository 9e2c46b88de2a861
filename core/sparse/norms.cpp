#include "sparse/norms.h"

#include <stdexcept>

#include "base/short_list.h"
#include "kernels/kernels.h"
#include "plan/boxes.h"
#include "threads/pool.h"

namespace tilemul {

void block_norms(const char* x, DType type, const Int (&shape)[3], const Int (&strides)[3],
                 Int block, bool l2, char* out) {
  const Int outer = shape[0], length = shape[1], inner = shape[2];
  if (outer * length * inner == 0) return;
  const bool is_contiguous =
      inner > 1 ? strides[2] == size_of(type) : length == 1 || strides[1] == size_of(type);
  if (is_integer(type) || is_complex(type) || block < 1 || !is_contiguous) {
    throw std::invalid_argument("block norms need contiguous real floating-point numbers");
  }
  const KernelSet& kernels = isa().sets[int(type)];
  const Int blocks = ceil_div(length, block), whole = length / block;
  const Int norm_bytes = size_of(accumulator_of(type));
  const Int items = inner > 1 ? outer * blocks : outer;
  const int threads =
      threads_worth(static_cast<double>(outer * length * inner) / 4, available_threads());
  const Int tasks = std::min<Int>(items, 4 * threads);
  parallel_for(tasks, threads, 0, [&](Int task, Worker&) {
    for (Int i = part_start(items, tasks, task); i < part_start(items, tasks, task + 1); ++i) {
      if (inner > 1) {
        const Int first = i % blocks * block;
        kernels.norms_across({x + i / blocks * strides[0] + first * strides[1],
                              out + i * inner * norm_bytes, inner, std::min(block, length - first),
                              0, strides[1], l2});
        continue;
      }
      const char* const row = x + i * strides[0];
      char* const norms = out + i * blocks * norm_bytes;
      kernels.norms_along({row, norms, whole, block, block * strides[1], 0, l2});
      kernels.norms_along({row + whole * block * strides[1], norms + whole * norm_bytes,
                           blocks - whole, length % block, 0, 0, l2});
    }
  });
}

}  // namespace tilemul
