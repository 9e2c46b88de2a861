// Checks a GEMM, chooses its kernel, and queues it.
#include <algorithm>
#include <limits>

#include "capi/arguments.h"
#include "cuda/driver.h"
#include "tilemul_cuda.h"

using namespace tilemul;
using namespace tilemul::cuda;
using GpuKernel = cuda::Kernel;  // the core has a `Kernel` too

namespace {

constexpr Int kVectorBytes = 16;

struct Matrix {
  const void* data;
  Int leading;
  bool is_transposed;
};

struct RowMajorGemm {
  Int m, n, k;
  Matrix a, b, c;

  bool has_vectors(Int element) const {
    const auto is_aligned = [&](const Matrix& x, Int rows, Int cols) {
      const Int elements = x.leading | (x.is_transposed ? rows : cols);
      return uintptr_t(x.data) % kVectorBytes == 0 && elements % (kVectorBytes / element) == 0;
    };
    return is_aligned(a, m, k) && is_aligned(b, k, n) && is_aligned(c, m, n);
  }
};

int count_candidates(tilemul_dtype dtype) {
  int count = 0;
  for (const GpuKernel& kernel : kernels()) {
    if (kernel.dtype == dtype) count = std::max(count, kernel.candidate + 1);
  }
  if (count == 0) {
    refuse("a GPU takes float16, bfloat16 and float32, not ", name_of(read_dtype(dtype, "c")));
  }
  return count;
}

Int programs(const GpuKernel& kernel, const RowMajorGemm& gemm) {
  return ceil_div(gemm.m, kernel.rows) * ceil_div(gemm.n, kernel.cols);
}

// As `_estimate_ns` in _tiles.py.
double estimate_ns(const GpuKernel& kernel, const RowMajorGemm& gemm, const Device& device) {
  const auto& [step_ns, latency_ns, store_ns, wait_ns, together] = kernel.pace;
  const Int queue = ceil_div(programs(kernel, gemm), device.multiprocessors);
  const Int steps = ceil_div(gemm.k, kernel.depth);
  return std::max(queue * std::max(steps * step_ns, store_ns),
                  ceil_div(queue, together) * (steps * latency_ns + store_ns + wait_ns));
}

const GpuKernel& choose(const RowMajorGemm& gemm, tilemul_dtype dtype, const Device& device,
                        int candidate) {
  const bool has_vectors = gemm.has_vectors(size_of(read_dtype(dtype, "c")));
  const GpuKernel* best = nullptr;
  for (const GpuKernel& x : kernels()) {
    const bool suits = x.major == device.major && x.dtype == dtype &&
                       x.transposes_a == gemm.a.is_transposed &&
                       x.transposes_b == gemm.b.is_transposed && x.moves_vectors == has_vectors &&
                       (candidate < 0 || x.candidate == candidate);
    if (suits && (!best || estimate_ns(x, gemm, device) < estimate_ns(*best, gemm, device))) {
      best = &x;
    }
  }
  return *best;
}

void queue(const GpuKernel& kernel, RowMajorGemm gemm, float alpha, float beta,
           const Device& device, void* stream) {
  const Int count = programs(kernel, gemm);
  if (count > std::numeric_limits<int32_t>::max()) {
    refuse("c has ", count, " tiles, too many for one launch");
  }
  Int zero = 0;  // serves for a number of any width, and for NULL
  void* const by_parameter[] = {&gemm.a.data,    &gemm.b.data,    &gemm.c.data,    &alpha,
                                &beta,           &gemm.m,         &gemm.n,         &gemm.k,
                                &gemm.a.leading, &gemm.b.leading, &gemm.c.leading, &zero};
  std::vector<void*> arguments;
  for (Parameter each : kernel.parameters) arguments.push_back(by_parameter[int(each)]);
  launch(kernel, device, unsigned(count), stream, arguments.data());
}

}  // namespace

tilemul_status tilemul_cuda_gemm(tilemul_dtype dtype, tilemul_order order, tilemul_op op_a,
                                 tilemul_op op_b, int64_t m, int64_t n, int64_t k,
                                 tilemul_scalar alpha, const void* a, int64_t lda, const void* b,
                                 int64_t ldb, tilemul_scalar beta, void* c, int64_t ldc,
                                 void* stream, int32_t candidate) {
  return guarded([&] {
    const int count = count_candidates(dtype);
    if (candidate < -1 || candidate >= count) {
      refuse("candidate is ", candidate, ", but must be from -1 to ", count - 1);
    }
    check_gemm(dtype, order, op_a, op_b, {m, n, k, a, lda, b, ldb, c, ldc});
    const DType type = read_dtype(dtype, "c");
    const Scalar factors[] = {read_scalar(alpha, type, "alpha"), read_scalar(beta, type, "beta")};
    const void* const data[] = {a, b, c};
    for (int operand : {A, B, C}) {
      if (uintptr_t(data[operand]) % size_of(type) == 0) continue;
      refuse(kOperandNames[operand], " is not aligned to its elements, as a GPU needs");
    }
    const Device device = current_device();
    if (m == 0 || n == 0) return;

    const Matrix left{a, lda, op_a != TILEMUL_NO_TRANSPOSE};
    const Matrix right{b, ldb, op_b != TILEMUL_NO_TRANSPOSE}, result{c, ldc, false};
    const RowMajorGemm gemm = order == TILEMUL_ROW_MAJOR
                                  ? RowMajorGemm{m, n, k, left, right, result}
                                  : RowMajorGemm{n, m, k, right, left, result};
    const GpuKernel& kernel = choose(gemm, dtype, device, candidate);
    queue(kernel, gemm, float(factors[0].real), float(factors[1].real), device, stream);
  });
}

tilemul_status tilemul_cuda_gemm_count_candidates(tilemul_dtype dtype, int32_t* count) {
  return guarded([&] { required(count, "count") = count_candidates(dtype); });
}
