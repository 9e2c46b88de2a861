// A program runs on one team of threads, on our pool and on OpenMP's threads alike.
#include <ctime>
#include <stdexcept>
#ifdef _WIN32
#define NOMINMAX
#include <windows.h>
#endif

#include "base/float_mode.h"
#include "fake_openmp.h"
#include "graph/program.h"
#include "threads/work.h"

using namespace tilemul;
using namespace std::chrono_literals;

namespace {

constexpr OpenMpParallel kPool = nullptr;
constexpr double kTiny = 500, kLarge = 300000;  // cycles of a step
using StepBody = std::function<void(int step, int threads)>;

struct Scripted : Operation {
  void run(const Arguments& arguments) const override { body(number, arguments.threads); }
  std::string describe() const override { return "scripted"; }
  StepBody body;
  int number;
};

// Each step writes the program's `out`, and so waits for the one before it.
void run_chain(const std::vector<double>& cycles, int threads, const StepBody& body) {
  std::vector<Step> steps;
  for (double each : cycles) {
    const auto operation = std::make_shared<Scripted>();
    operation->body = body, operation->number = int(steps.size()), operation->cycles = each;
    steps.push_back({operation, {}, 0});
  }
  Program(0, {}, steps).run({nullptr, nullptr, kOne, kZero, nullptr, threads});
}

std::vector<double> large_steps(int count) { return std::vector<double>(count, kLarge); }

// Calls `task` once on each of so many threads. It hangs unless they all come.
template <class Task>
void on_each_thread(int threads, Task task) {
  std::atomic<int> arrived{0};
  parallel_for(threads, threads, 0, [&](Int, Worker& worker) {
    for (++arrived; arrived < threads;) std::this_thread::yield();
    task(worker);
  });
}

// Each step reads all that the one before it wrote, in plain memory.
void expect_steps_in_order(int steps, int threads) {
  Sizes counts[2] = {Sizes(24), Sizes(24)};
  run_chain(large_steps(steps), threads, [&](int step, int given) {
    const Sizes& before = counts[step % 2];
    parallel_for(24, 1 + step % given, 0, [&](Int i, Worker&) {
      counts[1 - step % 2][i] = *std::min_element(before.begin(), before.end()) + 1;
    });
  });
  CHECK(counts[steps % 2] == Sizes(24, steps));
}

}  // namespace

TEST(a_program_forks_once_and_all_threads_join_each_loop) {
  const OnOpenMp borrowed(fake_openmp, 4);
  const StepBody two_loops = [](int, int threads) {
    CHECK(threads == 4);
    for (int loop = 0; loop < 2; ++loop) on_each_thread(threads, [](Worker&) {});
  };
  run_chain(large_steps(10), 4, two_loops);
  CHECK(openmp_forks == 1);
  two_loops(0, 4);
  CHECK(openmp_forks == 3);
}

TEST(a_program_within_a_program_uses_the_same_team) {
  const OnOpenMp borrowed(fake_openmp, 2);
  run_chain(large_steps(3), 2, [](int, int threads) {
    run_chain(large_steps(3), threads, [](int, int) { on_each_thread(2, [](Worker&) {}); });
  });
  CHECK(openmp_forks == 1);
}

TEST(tiny_steps_wake_nobody) {
  const OnOpenMp borrowed(fake_openmp, 4);
  run_chain(std::vector<double>(2000, kTiny), 4, [](int, int threads) {
    Work{8, kTiny}.share(threads, 0, [](Int, Int, Worker& worker) { CHECK(worker.is_caller); });
  });
  CHECK(openmp_forks == 0);
}

TEST(a_short_program_after_a_pause_leaves_the_pool_asleep) {
  std::this_thread::sleep_for(1ms);
  run_chain({30000, 30000, 30000}, 4, [](int, int threads) { CHECK(threads == 1); });
}

TEST(helpers_come_back_after_a_long_serial_step) {
  for (OpenMpParallel openmp : {kPool, fake_openmp}) {
    const OnOpenMp borrowed(openmp, 5);
    run_chain(large_steps(4), 5, [](int step, int threads) {
      if (step % 2) return std::this_thread::sleep_for(30ms);  // the last: dismissed while asleep
      on_each_thread(threads, [](Worker&) {});
    });
  }
}

static double processor_seconds() {
#ifdef _WIN32  // where std::clock gives the time that has passed
  FILETIME start, end, system, user;
  GetProcessTimes(GetCurrentProcess(), &start, &end, &system, &user);
  return (double(system.dwLowDateTime) + user.dwLowDateTime) * 1e-7;
#else
  return double(std::clock()) / CLOCKS_PER_SEC;
#endif
}

TEST(idle_helpers_stop_using_the_processor) {
  for (OpenMpParallel openmp : {kPool, fake_openmp}) {
    const OnOpenMp borrowed(openmp, 3);
    run_chain(large_steps(2), 3, [](int step, int threads) {
      if (step == 0) return on_each_thread(threads, [](Worker&) {});
      std::this_thread::sleep_for(50ms);
      const double before = processor_seconds();
      std::this_thread::sleep_for(200ms);
      CHECK(processor_seconds() - before < 0.02);
    });
  }
}

TEST(a_team_may_get_fewer_threads_than_it_asks_for_or_more_than_there_are_cores) {
  for (unsigned given : {1, 2, 32}) {
    const OnOpenMp borrowed(fake_openmp, 32, given);
    expect_steps_in_order(60, 32);
    CHECK(openmp_forks == 1);
  }
  expect_steps_in_order(60, 32);
}

TEST(concurrent_callers_each_finish_their_programs) {
  std::vector<std::thread> callers;
  for (OpenMpParallel openmp : {kPool, kPool, kPool, fake_openmp, fake_openmp}) {
    callers.emplace_back([openmp] {
      const OnOpenMp borrowed(openmp, 3);
      for (int round = 0; round < 10; ++round) expect_steps_in_order(30, 3);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

TEST(an_exception_ends_the_program_and_its_team) {
  for (OpenMpParallel openmp : {kPool, fake_openmp}) {
    for (bool on_the_caller : {false, true}) {
      const OnOpenMp borrowed(openmp, 3);
      const StepBody fail_second = [&](int step, int threads) {
        CHECK(step < 2);
        on_each_thread(threads, [&](Worker& worker) {
          if (step == 1 && worker.is_caller == on_the_caller) throw std::range_error("");
        });
      };
      CHECK_THROWS_AS(run_chain(large_steps(4), 3, fail_second), std::range_error);
      expect_steps_in_order(5, 3);
      CHECK(openmp_forks == (openmp ? 2 : 0));
    }
  }
}

TEST(an_interrupt_ends_the_program_between_steps) {
  for (OpenMpParallel openmp : {kPool, fake_openmp}) {
    const OnOpenMp borrowed(openmp, 3);
    const Interrupt interrupt([] { return true; });
    const StepBody slow = [](int, int) { std::this_thread::sleep_for(20ms); };
    CHECK_THROWS_AS(run_chain(large_steps(100), 3, slow), Interrupted);
  }
}

TEST(each_loop_of_a_team_runs_in_the_callers_floating_point_mode) {
  for (OpenMpParallel openmp : {kPool, fake_openmp}) {
    const OnOpenMp borrowed(openmp, 3);
    run_chain(large_steps(4), 3, [](int step, int threads) {
      std::fesetround(step % 2 ? FE_TONEAREST : FE_UPWARD);
      const FloatMode callers = FloatMode::current();
      std::feclearexcept(FE_OVERFLOW);
      on_each_thread(threads, [&](Worker& worker) {
        CHECK(FloatMode::current().bits == callers.bits);
        if (step == 2 && !worker.is_caller) std::feraiseexcept(FE_OVERFLOW);
      });
      CHECK(bool(std::fetestexcept(FE_OVERFLOW)) == (step == 2));
    });
  }
}
