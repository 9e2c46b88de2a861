// Bad arguments and failed allocations come back as status codes.
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <new>
#include <thread>

#include "reference.h"

namespace {

thread_local Int allocations_left = -1;  // negative: all succeed

constexpr tilemul_scalar kUnit{1, 0};
constexpr tilemul_op kAsIs = TILEMUL_NO_TRANSPOSE;

void expect_refusal(tilemul_status status, const char* message) {
  INFO("wanted: ", std::string(message), "\nfound: ", std::string(tilemul_last_error()));
  CHECK(status == TILEMUL_INVALID_ARGUMENT);
  CHECK(std::strstr(tilemul_last_error(), message));
}

// Each of these holds valid arguments, which a test spoils.
struct Gemm {
  tilemul_dtype dtype = TILEMUL_FLOAT32;
  tilemul_order order = TILEMUL_ROW_MAJOR;
  tilemul_op op = kAsIs;
  Int m = 2, lda = 4, stride_c = 6;
  tilemul_scalar alpha = kUnit;
  float inputs[12] = {1, 2, 3}, c[12] = {7};
  const float* a = inputs;

  tilemul_status call() {
    const tilemul_status status = tilemul_gemm_batched(
        dtype, order, op, kAsIs, m, 3, 4, alpha, a, lda, 0, inputs, 3, 0, kUnit, c, 3, stride_c, 2);
    if (status == TILEMUL_INVALID_ARGUMENT) CHECK(c[0] == 7);
    return status;
  }
};

// Makes a plan, and runs it if that succeeds.
template <class Make>
tilemul_status plan_and_run(Make make) {
  static const float inputs[64] = {};
  float c[64] = {};
  auto* plan = reinterpret_cast<tilemul_plan*>(c);
  tilemul_status status = make(&plan);
  CHECK((status == TILEMUL_OK) == (plan != nullptr));
  if (plan) status = tilemul_execute(plan, kUnit, inputs, inputs, kUnit, c);
  tilemul_plan_destroy(plan);
  return status;
}

struct Contraction {
  Int extents[3][2] = {{2, 4}, {4, 3}, {2, 3}}, strides[2] = {3, 1};
  std::int32_t labels[3][2] = {{0, 2}, {2, 1}, {0, 1}};
  tilemul_tensor a{TILEMUL_FLOAT32, 2, extents[0], nullptr, 0};
  tilemul_tensor b{TILEMUL_FLOAT32, 2, extents[1], nullptr, 0};
  tilemul_tensor c{TILEMUL_FLOAT32, 2, extents[2], strides, 0};
  const tilemul_tensor* given_b = &b;
  const std::int32_t* b_labels = labels[1];

  tilemul_status call() {
    return plan_and_run([&](tilemul_plan** plan) {
      return tilemul_plan_contraction(&a, labels[0], given_b, b_labels, &c, labels[2], plan);
    });
  }
};

struct Offsets {
  Int count = 1, rows[3] = {0, 9, 3}, columns[3] = {0, 2, 1};
  tilemul_offsets all{TILEMUL_FLOAT32, nullptr, rows, columns, 0};

  tilemul_status call() {
    return plan_and_run([&](tilemul_plan** plan) {
      return tilemul_plan_offsets(count, 3, 3, 3, &all, &all, &all, plan);
    });
  }
};

struct Sparse {
  Int rows[2] = {0, 1}, columns[2] = {1, 0}, blocks[3] = {2, 2, 2}, square[2] = {4, 4};
  tilemul_layout layout{4, 4, 2, 2, 2, rows, columns};
  tilemul_tensor values{TILEMUL_FLOAT32, 3, blocks, nullptr, 0};
  tilemul_tensor dense{TILEMUL_FLOAT32, 2, square, nullptr, 0};
  std::int32_t axis = 0;

  tilemul_status call() {
    return plan_and_run([&](tilemul_plan** plan) {
      return tilemul_plan_sparse(&layout, kAsIs, &values, &dense, axis, &dense, plan);
    });
  }
};

struct Sampled : Sparse {
  tilemul_status call() {
    return plan_and_run([&](tilemul_plan** plan) {
      return tilemul_plan_sampled(&layout, &dense, &dense, &values, plan);
    });
  }
};

#define REFUSES(Arguments, spoil, message) \
  do {                                     \
    Arguments x;                           \
    spoil;                                 \
    expect_refusal(x.call(), message);     \
  } while (false)

template <class Arguments>
void fail_each_allocation() {
  for (Int allowed = 0;; ++allowed) {
    allocations_left = allowed;
    const tilemul_status status = Arguments().call();
    allocations_left = -1;
    if (status == TILEMUL_OK) {
      CHECK(allowed > 0);
      return;
    }
    CHECK(status == TILEMUL_OUT_OF_MEMORY);
    CHECK(std::strcmp(tilemul_last_error(), "out of memory") == 0);
  }
}

}  // namespace

// Out of line, or GCC sees malloc meet delete.
__attribute__((noinline)) void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
  if (allocations_left == 0) return nullptr;
  allocations_left -= allocations_left > 0;
  return std::malloc(bytes);
}
void* operator new(std::size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
__attribute__((noinline)) void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { operator delete(memory); }

#ifndef _WIN32  // where a DLL keeps its own operator new
TEST(any_allocation_may_fail) {
  fail_each_allocation<Gemm>();
  fail_each_allocation<Contraction>();
  fail_each_allocation<Offsets>();
  fail_each_allocation<Sparse>();
  fail_each_allocation<Sampled>();
}
#endif

TEST(bad_gemm) {
  REFUSES(Gemm, x.dtype = 0, "no tilemul_dtype");
  REFUSES(Gemm, x.order = kAsIs, "no tilemul_order");
  REFUSES(Gemm, x.op = 'N', "op_a is 78");
  REFUSES(Gemm, x.m = -1, "m is negative");
  REFUSES(Gemm, x.m = INT64_MAX, "a is too large");
  REFUSES(Gemm, x.lda = 3, "lda is 3, but must be at least 4");
  REFUSES(Gemm, x.lda = INT64_MAX, "a is too large");
  REFUSES(Gemm, x.stride_c = INT64_MIN, "c is too large");
  REFUSES(Gemm, x.stride_c = 0, "coincide");
  REFUSES(Gemm, x.a = nullptr, "a is NULL");
  REFUSES(Gemm, x.a = x.c, "c overlaps a");
  REFUSES(Gemm, x.alpha.imag = 1, "alpha has an imaginary part");
  for (double alpha : {0.5, 0x1p63, double(NAN)}) {
    REFUSES(Gemm, (x.dtype = TILEMUL_INT32, x.alpha.real = alpha), "alpha must be a whole number");
  }
}

TEST(bad_contractions) {
  REFUSES(Contraction, x.given_b = nullptr, "b is NULL");
  REFUSES(Contraction, x.b_labels = nullptr, "labels of b are NULL");
  REFUSES(Contraction, x.a.extents = nullptr, "extents of a are NULL");
  REFUSES(Contraction, x.a.rank = 65, "rank of a is 65");
  REFUSES(Contraction, x.a.rank = -1, "rank of a is -1");
  REFUSES(Contraction, x.extents[0][1] = -4, "axis 1 of a has a negative extent");
  REFUSES(Contraction, x.extents[1][0] = 5, "axis 0 of b has size 5");
  REFUSES(Contraction, x.labels[2][1] = 9, "neither a nor b");
  REFUSES(Contraction, x.labels[2][1] = 0, "repeats a label");
  REFUSES(Contraction, x.strides[0] = -1, "coincide");
  REFUSES(Contraction, x.c.conjugate = 1, "conjugate is 1 for c");
  REFUSES(Contraction, x.a.conjugate = 2, "must be 0 or 1");
  REFUSES(Contraction, x.b.dtype = TILEMUL_COMPLEX64, "b is complex64");
  REFUSES(Contraction, x.c.dtype = TILEMUL_INT32, "a is float32");
}

TEST(bad_offsets) {
  REFUSES(Offsets, x.count = -1, "count is negative");
  REFUSES(Offsets, x.count = INT64_MAX, "too large");
  REFUSES(Offsets, x.count = 2, "batch offsets of c are NULL");
  REFUSES(Offsets, x.all.row = nullptr, "row offsets of a are NULL");
  REFUSES(Offsets, x.rows[2] = 9, "c has the row offset 9 twice");
  REFUSES(Offsets, x.columns[1] = INT64_MIN, "column offset 1 of a is too large");
}

TEST(bad_sparse_products) {
  REFUSES(Sparse, x.rows[1] = 2, "block 1 lies outside");
  REFUSES(Sparse, x.rows[1] = 0, "row-major order");
  REFUSES(Sparse, x.layout.row_of_block = nullptr, "row_of_block is NULL");
  REFUSES(Sparse, x.layout.block_rows = x.blocks[1] = 0, "out of range");
  REFUSES(Sparse, x.blocks[0] = 3, "a has the extents (3, 2, 2), but needs (2, 2, 2)");
  REFUSES(Sparse, x.axis = 2, "axis is 2");
  REFUSES(Sparse, x.square[0] = 5, "b has the extents (5, 4), but needs (4, 4)");
  REFUSES(Sampled, x.dense.rank = 1, "a must be a matrix");
  REFUSES(Sampled, x.square[1] = 3, "b has the extents (4, 3), but needs (3, 4)");
  REFUSES(Sampled, x.values.rank = 2, "c has the extents (2, 2)");
}

TEST(bad_uses_of_plans) {
  const Array a(TILEMUL_FLOAT32, Sizes{5}), c(TILEMUL_FLOAT32, Sizes{});
  tilemul_plan *const plan = plan_contraction("i,i,", a, a, c), *other = plan;
  std::int32_t count;
  CHECK_OK(tilemul_plan_count_candidates(plan, &count));
  for (std::int32_t index : {-1, count}) {
    expect_refusal(tilemul_plan_candidate(plan, index, &other), "there is no candidate");
    CHECK(!other);
  }
  expect_refusal(tilemul_plan_candidate(plan, 0, nullptr), "is NULL");
  expect_refusal(tilemul_plan_describe(plan, nullptr), "text is NULL");
  expect_refusal(tilemul_plan_count_candidates(nullptr, &count), "plan is NULL");
  expect_refusal(tilemul_execute(nullptr, kUnit, a.data(), a.data(), kUnit, c.data()),
                 "plan is NULL");
  tilemul_plan_destroy(plan);
}

TEST(each_thread_has_its_own_message) {
  expect_refusal(tilemul_set_num_threads(0), "not 0");
  std::thread([] {
    CHECK(*tilemul_last_error() == '\0');
    expect_refusal(tilemul_set_num_threads(1025), "not 1025");
  }).join();
  CHECK(std::strstr(tilemul_last_error(), "not 0"));
  CHECK(tilemul_get_num_threads() == 2);
}
