#include <algorithm>
#include <cfenv>
#include <cstring>
#include <stdexcept>
#include <thread>

#include "base/float_mode.h"
#include "fake_openmp.h"
#include "ops/gemm/gemm.h"
#include "platform/processor_groups.h"
#include "schedules.h"
#include "threads/pool.h"

using namespace tilemul;

namespace {

constexpr tilemul_scalar kOneScalar{1, 0}, kZeroScalar{0, 0};

// Unlike small integers, these round differently in each order of summation.
std::vector<float> inexact_numbers(Int count) {
  std::vector<float> numbers(count);
  for (float& number : numbers) number = float(random_in(-99999, 99999)) / 77777;
  return numbers;
}

// `multiply` plans afresh, as plans are shaped for the number of threads.
template <class Multiply>
void expect_same_bits(Int size, Multiply multiply) {
  std::vector<float> first;
  for (int threads : {1, 2, 3, 8}) {
    CHECK_OK(tilemul_set_num_threads(threads));
    CHECK(tilemul_get_num_threads() == threads);
    std::vector<float> result(size);
    multiply(result.data());
    if (threads == 1) first = result;
    CHECK(result[0] != 0);
    CHECK(std::memcmp(first.data(), result.data(), size * sizeof(float)) == 0);
  }
}

void execute_once(tilemul_plan* plan, const float* a, const float* b, float* c) {
  CHECK_OK(tilemul_execute(plan, kOneScalar, a, b, kZeroScalar, c));
  tilemul_plan_destroy(plan);
}

// No task ends before a second thread has joined.
void expect_callers_mode() {
  for (int rounding : {FE_UPWARD, FE_TONEAREST, FE_DOWNWARD, FE_TONEAREST}) {
    std::fesetround(rounding);
    const FloatMode callers = FloatMode::current();
    std::atomic<int> arrived{0};
    parallel_for(30, 3, 0, [&](Int, Worker& worker) {
      for (arrived += worker.is_new; arrived < 2;) std::this_thread::yield();
      CHECK(FloatMode::current().bits == callers.bits);
    });
    CHECK(std::fegetround() == rounding);
  }
  CHECK(FloatMode::current().bits == FloatMode::kStandard);
}

}  // namespace

TEST(tasks_run_in_the_callers_floating_point_mode) { expect_callers_mode(); }

TEST(openmp_threads_take_that_mode_and_get_their_own_back) {
  borrow_openmp(fake_openmp, 3);
  expect_callers_mode();
  borrow_openmp(nullptr, 0);
}

TEST(openmp_threads_give_the_same_bits) {
  const Int side = 150;
  const std::vector<float> a = inexact_numbers(side * side);
  expect_same_bits(side * side, [&](float* c) {
    borrow_openmp(fake_openmp, tilemul_get_num_threads());
    CHECK_OK(tilemul_gemm(TILEMUL_FLOAT32, TILEMUL_ROW_MAJOR, TILEMUL_NO_TRANSPOSE,
                          TILEMUL_TRANSPOSE, side, side, side, kOneScalar, a.data(), side, a.data(),
                          side, kZeroScalar, c, side));
    borrow_openmp(nullptr, 0);
  });
}

TEST(each_task_runs_once_with_scratch_of_its_own) {
  for (int round = 0; round < 300; ++round) {
    std::vector<int> runs(random_in(0, 200));
    parallel_for(Int(runs.size()), int(random_in(1, 8)), 256, [&](Int task, Worker& worker) {
      std::fill_n(worker.scratch, 256, char(task));
      if (task % 16 == 0) std::this_thread::yield();
      runs[task] += std::count(worker.scratch, worker.scratch + 256, char(task)) == 256;
    });
    CHECK(runs == std::vector<int>(runs.size(), 1));
  }
}

TEST(loops_nest) {
  std::vector<int> runs(40 * 30);
  parallel_for(40, 4, 64, [&](Int i, Worker&) {
    parallel_for(30, 4, 64, [&](Int j, Worker&) { ++runs[i * 30 + j]; });
  });
  CHECK(runs == std::vector<int>(runs.size(), 1));
}

TEST(an_exception_in_a_task_reaches_the_caller) {
  for (Int failing = 0; failing < 50; ++failing) {
    std::string caught;
    try {
      parallel_for(50, 4, 0, [&](Int task, Worker&) {
        if (task == failing) throw std::runtime_error("from a task");
      });
    } catch (const std::runtime_error& error) {
      caught = error.what();
    }
    CHECK(caught == "from a task");
  }
}

TEST(an_interrupt_stops_every_thread) {
  const Interrupt interrupt([] { return true; });
  try {
    parallel_for(4, 4, 0, [](Int, Worker& worker) {
      while (!worker.should_stop()) std::this_thread::yield();
    });
    FAIL("the loop was not abandoned");
  } catch (const Interrupted&) {
  }
}

TEST(dense_bits_do_not_depend_on_the_thread_count) {
  for (const Sizes& s : {Sizes{130, 150, 140}, Sizes{20, 24, 5000}, Sizes{1, 700, 900}}) {
    const Int m = s[0], n = s[1], k = s[2];
    const std::vector<float> a = inexact_numbers(m * k), b = inexact_numbers(k * n);
    expect_same_bits(m * n, [&](float* c) {
      CHECK_OK(tilemul_gemm(TILEMUL_FLOAT32, TILEMUL_ROW_MAJOR, TILEMUL_NO_TRANSPOSE,
                            TILEMUL_TRANSPOSE, m, n, k, kOneScalar, a.data(), k, b.data(), k,
                            kZeroScalar, c, n));
    });
    const Sizes a_rows = shuffled(steps(m, k)), b_rows = shuffled(steps(k, n)),
                c_rows = steps(m, n);
    const Sizes columns = steps(std::max(n, k));
    const auto rows_at = [&](const Sizes& rows) {
      return tilemul_offsets{TILEMUL_FLOAT32, nullptr, rows.data(), columns.data(), 0};
    };
    const tilemul_offsets in_a = rows_at(a_rows), in_b = rows_at(b_rows), in_c = rows_at(c_rows);
    expect_same_bits(m * n, [&](float* c) {
      tilemul_plan* plan;
      CHECK_OK(tilemul_plan_offsets(1, m, n, k, &in_a, &in_b, &in_c, &plan));
      execute_once(plan, a.data(), b.data(), c);
    });
  }
}

TEST(threads_share_what_they_pack) {
  const Array a(TILEMUL_FLOAT32, {150, 90}), b(TILEMUL_FLOAT32, {90, 200}),
      c(TILEMUL_FLOAT32, {150, 200});
  const Numbers product = contract("ik,kj,ij", a, b, c);
  for (Int split_k : {1, 2}) {
    const Schedule schedule{0, {48, 12, 30}, {true, true}, {0, 0}, split_k};
    const Plan plan = scheduled_plan(problem_of("ik,kj,ij", a, b, c), isa(), schedule).value();
    const Gemm alone(plan, 1), shared(plan, 5);
    CHECK(shared.task_count() >= 5);
    CHECK(shared.bytes_packed() <= alone.bytes_packed());
    // With fewer threads than it was planned for, each packs for itself.
    for (int round = 0; round < 12; ++round)
      expect_operation(shared, a, b, c, product, 4 + round % 3);
  }
}

TEST(sparse_bits_do_not_depend_on_the_thread_count) {
  // One long block row, which threads have to share.
  const Sizes rows(300, 0), columns = steps(300);
  const tilemul_layout layout{16, 4800, 16, 16, 300, rows.data(), columns.data()};
  const Int blocks[] = {300, 16, 16}, tall[] = {4800, 32}, wide[] = {32, 4800}, small[] = {16, 32};
  const tilemul_tensor values{TILEMUL_FLOAT32, 3, blocks, nullptr, 0};
  const tilemul_tensor x{TILEMUL_FLOAT32, 2, tall, nullptr, 0},
      y{TILEMUL_FLOAT32, 2, small, nullptr, 0};
  const tilemul_tensor x_transposed{TILEMUL_FLOAT32, 2, wide, nullptr, 0};
  const std::vector<float> a = inexact_numbers(16 * 4800), b = inexact_numbers(4800 * 32);
  tilemul_plan* plan;
  expect_same_bits(16 * 32, [&](float* c) {
    CHECK_OK(tilemul_plan_sparse(&layout, TILEMUL_NO_TRANSPOSE, &values, &x, 0, &y, &plan));
    execute_once(plan, a.data(), b.data(), c);
  });
  expect_same_bits(16 * 4800, [&](float* c) {
    CHECK_OK(tilemul_plan_sampled(&layout, &y, &x_transposed, &values, &plan));
    execute_once(plan, a.data(), b.data(), c);
  });
}

TEST(callers_share_a_plan_while_the_thread_count_changes) {
  const Array a(TILEMUL_FLOAT64, {70, 90}), b(TILEMUL_FLOAT64, {90, 80});
  const auto result = [] { return Array(TILEMUL_FLOAT64, {70, 80}, {80, 1}); };
  const Numbers product = contract("ik,kj,ij", a, b, result());
  tilemul_plan* const plan = plan_contraction("ik,kj,ij", a, b, result());
  std::vector<std::thread> callers;
  for (int caller = 1; caller <= 4; ++caller) {
    callers.emplace_back([&, caller] {
      const Array c = result();
      for (int round = 0; round < 10; ++round) {
        CHECK_OK(tilemul_set_num_threads(caller));
        expect_scaled(c, product, [&](Number alpha, Number beta) {
          CHECK_OK(tilemul_execute(plan, alpha, a.data(), b.data(), beta, c.data()));
        });
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  tilemul_plan_destroy(plan);
}

TEST(a_team_fills_its_own_processor_group_and_then_the_others) {
  const std::uint64_t whole = ~std::uint64_t{0};
  const CpuList cpus = cpus_in_groups({whole, 0b1011, whole >> 24}, 1);
  CHECK(cpus.size() == 64 + 3 + 40);
  const auto is_in = [&](int thread, int group, std::uint64_t mask) {
    const GroupAffinity affinity = group_of_thread(cpus, thread);
    return affinity.group == group && affinity.mask == mask;
  };
  CHECK(is_in(2, 1, 0b1011));
  CHECK(is_in(3, 0, whole));
  CHECK(is_in(66, 0, whole));
  CHECK(is_in(67, 2, whole >> 24));
  CHECK(is_in(107, 1, 0b1011));  // more threads than CPUs go round again
}
