// GEMM as a contraction, whose plan each thread remembers for a while.
#include <array>
#include <cstring>

#include "capi/plan.h"
#include "threads/pool.h"

using namespace tilemul;

namespace {

// All that a plan depends on. Without padding, so that it compares as bytes.
struct Gemm {
  Int dtype, order, op[2], m, n, k, leading[3], stride[3], count, threads;

  bool operator==(const Gemm& other) const { return std::memcmp(this, &other, sizeof other) == 0; }
};

Contraction contraction_of(const Gemm& gemm) {
  if (gemm.order != TILEMUL_ROW_MAJOR && gemm.order != TILEMUL_COLUMN_MAJOR) {
    refuse("order is ", gemm.order, ", which is no tilemul_order");
  }
  check_op(tilemul_op(gemm.op[A]), "op_a"), check_op(tilemul_op(gemm.op[B]), "op_b");
  check_size(gemm.m, "m"), check_size(gemm.n, "n"), check_size(gemm.k, "k");
  check_size(gemm.count, "count");
  const Int extents[3][3] = {
      {gemm.count, gemm.m, gemm.k}, {gemm.count, gemm.k, gemm.n}, {gemm.count, gemm.m, gemm.n}};
  const Ints labels[3] = {{'p', 'm', 'k'}, {'p', 'k', 'n'}, {'p', 'm', 'n'}};
  Contraction contraction;
  tilemul_tensor given[3];
  Int strides[3][3];
  for (int operand : {A, B, C}) {
    const Int op = operand == C ? Int{TILEMUL_NO_TRANSPOSE} : gemm.op[operand];
    const int fast = (gemm.order == TILEMUL_ROW_MAJOR) == (op == TILEMUL_NO_TRANSPOSE) ? 2 : 1;
    if (gemm.leading[operand] < extents[operand][fast]) {
      refuse("ld", kOperandNames[operand], " is ", gemm.leading[operand], ", but must be at least ",
             extents[operand][fast]);
    }
    strides[operand][0] = gemm.stride[operand];
    strides[operand][fast] = 1, strides[operand][3 - fast] = gemm.leading[operand];
    given[operand] = {tilemul_dtype(gemm.dtype), 3, extents[operand], strides[operand],
                      op == TILEMUL_CONJUGATE_TRANSPOSE};
    contraction.tensors[operand] = read_tensor(given[operand], operand);
    contraction.tensors[operand].labels = labels[operand];
  }
  contraction.types = read_types<tilemul_tensor>({&given[A], &given[B], &given[C]});
  return contraction;
}

// Planning takes far longer than a small product. The latest used come first.
class RecentPlans {
 public:
  // Exit handlers run after the main thread's cache is destroyed, and may still multiply.
  static inline thread_local bool is_gone = false;
  ~RecentPlans() { is_gone = true; }

  const tilemul_plan& get(const Gemm& gemm) {
    auto found = std::find_if(entries_.begin(), entries_.end(),
                              [&](const auto& entry) { return entry && entry->gemm == gemm; });
    if (found == entries_.end()) {
      found = entries_.begin() + (entries_.size() - 1);
      *found = std::unique_ptr<Entry>(new Entry{gemm, plan_of(contraction_of(gemm))});
    }
    std::rotate(entries_.begin(), found, found + 1);
    return entries_[0]->plan;
  }

 private:
  struct Entry {
    Gemm gemm;
    tilemul_plan plan;
  };
  std::array<std::unique_ptr<Entry>, 16> entries_;
};

}  // namespace

tilemul_status tilemul_gemm_batched(tilemul_dtype dtype, tilemul_order order, tilemul_op op_a,
                                    tilemul_op op_b, int64_t m, int64_t n, int64_t k,
                                    tilemul_scalar alpha, const void* a, int64_t lda,
                                    int64_t stride_a, const void* b, int64_t ldb, int64_t stride_b,
                                    tilemul_scalar beta, void* c, int64_t ldc, int64_t stride_c,
                                    int64_t count) {
  return guarded([&] {
    const Gemm gemm{dtype,
                    order,
                    {op_a, op_b},
                    m,
                    n,
                    k,
                    {lda, ldb, ldc},
                    {stride_a, stride_b, stride_c},
                    count,
                    available_threads()};
    if (RecentPlans::is_gone) return plan_of(contraction_of(gemm)).execute(alpha, a, b, beta, c);
    static thread_local RecentPlans recent;
    recent.get(gemm).execute(alpha, a, b, beta, c);
  });
}

tilemul_status tilemul_gemm(tilemul_dtype dtype, tilemul_order order, tilemul_op op_a,
                            tilemul_op op_b, int64_t m, int64_t n, int64_t k, tilemul_scalar alpha,
                            const void* a, int64_t lda, const void* b, int64_t ldb,
                            tilemul_scalar beta, void* c, int64_t ldc) {
  return tilemul_gemm_batched(dtype, order, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta,
                              c, ldc, 0, 1);
}
