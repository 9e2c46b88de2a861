// Finds threads for each parallel_for: those of our own pool, or of an OpenMP runtime.
#include "threads/pool.h"

#include <thread>
#include <utility>

#include "base/refusal.h"
#include "platform/threads.h"
#include "threads/team.h"

namespace tilemul {
namespace {

using Clock = std::chrono::steady_clock;

// The pool is a team whose helpers we start, and never dismiss. It is never destroyed: its threads
// may outlive static destructors, and a forked child abandons it.
std::atomic<Team*> the_pool{nullptr};
std::atomic<Clock::time_point> last_job{Clock::time_point()};
std::atomic<int> the_thread_count{0};
std::atomic<bool> was_forked{false};

[[maybe_unused]] const bool handles_forks = on_fork(nullptr, nullptr, [] {
  the_pool.store(nullptr);
  was_forked.store(true);
});

struct ThisThread {
  OpenMpParallel openmp;  // as given to borrow_openmp
  int thread_limit;       // likewise
  bool has_team;          // within run_with_team
  bool leads_region;      // within an OpenMP parallel region that we have started
  Team* region_team;      // if that region's threads wait for jobs, and do not end with their first

  // An OpenMP runtime's threads do not survive a fork, and it would wait for them.
  bool uses_openmp() const { return openmp && !was_forked.load(); }
};
thread_local ThisThread this_thread{};

// Null if there is no memory for it.
Team* pool() {
  Team* existing = the_pool.load(std::memory_order_acquire);
  if (existing) return existing;
  Team* fresh = new (std::nothrow) Team;
  if (the_pool.compare_exchange_strong(existing, fresh)) return fresh;
  delete fresh;
  return existing;
}

void start_helpers(Team& team, int threads) noexcept {
  try {
    const CpuList cpus = process_cpus();  // a new thread would inherit the caller's affinity
    team.grow(threads, [&](int thread) {
      start_background_thread([&team, thread] { team.serve(thread); }, cpus, thread);
    });
  } catch (const std::exception&) {  // carry on with fewer
  }
}

bool try_run_on_pool(Job& job, int threads, char* scratch) {
  Team* const team = pool();
  if (!team || !team->try_acquire()) return false;
  if (team->size() < threads) start_helpers(*team, threads);
  team->run(job, threads, scratch);
  last_job.store(Clock::now(), std::memory_order_relaxed);
  return true;
}

// One fork and join. Calls lead() on this thread, and help(1), help(2) and so on below `threads`
// on as many others as the runtime gives. Neither may throw.
template <class Lead, class Help>
void run_openmp_region(int threads, Lead lead, Help help) {
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> helpers{0};
  auto member = [=, &helpers] {
    if (std::this_thread::get_id() == caller) return lead();
    if (const int thread = ++helpers; thread < threads) help(thread);
  };
  this_thread.leads_region = true;
  // Always ask for all of its threads: the runtime ends those that a smaller region leaves out.
  this_thread.openmp([](void* data) { (*static_cast<decltype(member)*>(data))(); }, &member,
                     static_cast<unsigned>(this_thread.thread_limit), 0);
  this_thread.leads_region = false;
}

// Returns false if the caller has to run the job alone.
bool try_run_with_helpers(Job& job, int threads, char* scratch) {
  if (this_thread.leads_region) {
    Team* const team = this_thread.region_team;
    if (!team || was_forked.load() || !team->try_acquire()) return false;
    team->run(job, threads, scratch);
  } else if (this_thread.uses_openmp()) {
    run_openmp_region(
        threads, [&job, scratch] { job.lead(scratch); }, [&job](int thread) { job.help(thread); });
  } else {
    return try_run_on_pool(job, threads, scratch);
  }
  return true;
}

// `body` must not throw.
template <class Body>
void run_with_openmp_team(Team& team, int threads, Body body) {
  const auto lead = [&] { body(), team.set_dismissed(true); };
  team.set_dismissed(false);
  this_thread.region_team = &team;
  run_openmp_region(threads, lead, [&team](int thread) { team.serve(thread); });
  this_thread.region_team = nullptr;
}

}  // namespace

void run_tasks(Int count, int threads, Int scratch_bytes, Task task, void* context) {
  const Scratch scratch(scratch_bytes);
  threads = static_cast<int>(std::clamp<Int>(count, 1, threads));
  Job job(count, threads, scratch_bytes, task, context);
  if (threads == 1 || !try_run_with_helpers(job, threads, scratch.data())) job.lead(scratch.data());
  job.rethrow();
}

void run_with_team(int threads, const std::function<void()>& body) {
  if (threads == 1 || this_thread.has_team || this_thread.leads_region) return body();
  const bool uses_openmp = this_thread.uses_openmp();
  thread_local std::unique_ptr<Team> openmp_team;  // each calling thread has its own OpenMP threads
  if (uses_openmp) {
    if (!openmp_team) openmp_team = std::make_unique<Team>();
    openmp_team->grow(threads, [](int) {});
  }
  Team* const team = uses_openmp ? openmp_team.get() : pool();
  if (!team) return body();

  std::exception_ptr error;
  const auto run_body = [&] {
    try {
      body();
    } catch (...) {
      error = std::current_exception();
    }
  };
  // The pool is acquired job by job, so other callers can use it in between. If one of them ends
  // its own team first, our helpers only sleep sooner.
  this_thread.has_team = true, team->keep_awake(threads);
  uses_openmp ? run_with_openmp_team(*team, threads, run_body) : run_body();
  this_thread.has_team = false, team->keep_awake(0);
  if (error) std::rethrow_exception(error);
}

bool jobs_come_in_a_row() {
  if (this_thread.has_team || this_thread.openmp) return true;  // OpenMP's threads spin for long
  const Clock::time_point now = Clock::now();
  return now - last_job.exchange(now, std::memory_order_relaxed) < kSpinTime;
}

void set_num_threads(int threads) {
  if (threads < 1 || threads > kMaxThreads)
    refuse("the number of threads must be from 1 to ", kMaxThreads, ", not ", threads);
  the_thread_count.store(threads, std::memory_order_relaxed);
}

int num_threads() {
  if (const int threads = the_thread_count.load(std::memory_order_relaxed)) return threads;
  int unset = 0;
  the_thread_count.compare_exchange_strong(unset, default_threads());
  return the_thread_count.load();
}

int available_threads() {
  return this_thread.thread_limit ? this_thread.thread_limit : num_threads();
}

int borrow_openmp(OpenMpParallel openmp, int threads) {
  this_thread.openmp = threads > 0 ? openmp : nullptr;
  return std::exchange(this_thread.thread_limit, std::clamp(threads, 0, kMaxThreads));
}

}  // namespace tilemul
