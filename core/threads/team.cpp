#include "threads/team.h"

#include <thread>

#include "platform/threads.h"

namespace tilemul {
namespace {

using Clock = std::chrono::steady_clock;

// After so long without a job, even a helper that is kept awake sleeps. Waking it again then costs
// little beside the time that has passed.
constexpr auto kYieldTime = std::chrono::milliseconds(5);

constexpr std::uint64_t kInvitedBits = 0xffff0000, kAtWorkBits = 0xffff;
std::uint64_t serial_in(std::uint64_t state) { return state >> 32; }
int invited_in(std::uint64_t state) { return int((state & kInvitedBits) >> 16); }

template <class Ready>
bool spin_until(Ready ready) {
  const auto deadline = Clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  } while (Clock::now() < deadline);
  return false;
}

}  // namespace

void Team::run(Job& job, int threads, char* scratch) {
  job_ = &job;
  callers_cpu_.store(current_cpu(), std::memory_order_relaxed);
  const std::uint64_t serial = serial_in(state_.load(std::memory_order_relaxed)) + 1;
  const int invited = std::min(threads, size_);
  state_.store(serial << 32 | std::uint64_t(invited) << 16);
  wake(1, std::min(3, invited));  // thread t wakes 2t + 1 and 2t + 2, so the caller pays for two
  job.lead(scratch);

  // Withdraw the invitation: the caller waits for those at work, never for a sleeper to wake.
  state_.fetch_and(~kInvitedBits);
  const auto all_left = [&] { return (state_.load(std::memory_order_acquire) & kAtWorkBits) == 0; };
  for (int round = 0; !spin_until(all_left); ++round) {
    job.poll_interrupt();
    round < 20 ? std::this_thread::yield() : sleep_briefly(kSpinTime);
  }
  is_acquired_.store(false, std::memory_order_release);
}

void Team::grow(int threads, const std::function<void(int)>& added) {
  for (; size_ < threads; ++size_) {
    sleepers_[size_] = std::make_unique<Sleeper>();
    added(size_);
  }
}

// Waits without holding on to the core, which another thread may need, and without sleeping.
template <class Ready>
bool Team::yield_until(int thread, Ready ready) const {
  std::uint64_t latest = ~std::uint64_t{0};
  for (Clock::time_point deadline; thread < kept_awake_.load(std::memory_order_relaxed);) {
    const std::uint64_t serial = serial_in(state_.load(std::memory_order_relaxed));
    if (serial != latest) latest = serial, deadline = Clock::now() + kYieldTime;
    if (Clock::now() > deadline) break;
    std::this_thread::yield();
    if (ready()) return true;
  }
  return false;
}

void Team::serve(int thread) {
  Sleeper& sleeper = *sleepers_[thread];
  std::uint64_t served = 0, state = 0;
  const auto is_called = [&] {
    state = state_.load();
    return (serial_in(state) != served && invited_in(state) > thread) || is_dismissed_.load();
  };
  for (;;) {
    if (!spin_until(is_called) && !yield_until(thread, is_called)) {
      std::unique_lock lock(sleeper.mutex);
      sleeper.is_asleep.store(true);
      // With no time limit, this would need a libstdc++ that RHEL 9 and its kin lack.
      if (!is_called()) sleeper.wakeup.wait_for(lock, std::chrono::hours(24));
      sleeper.is_asleep.store(false);
      lock.unlock();
      // Where another library's idle threads spin on every core, the system wakes this one on the
      // caller's. It does better to share a core with an idle thread.
      move_off_cpu(callers_cpu_.load(std::memory_order_relaxed));
      continue;  // spin again even if the job is over: the next is probably close behind
    }
    if (is_dismissed_.load()) return;
    if (!state_.compare_exchange_strong(state, state + 1)) continue;
    served = serial_in(state);
    wake(2 * thread + 1, std::min(2 * thread + 3, invited_in(state)));
    job_->help(thread);
    state_.fetch_sub(1, std::memory_order_release);
  }
}

void Team::set_dismissed(bool is_dismissed) {
  is_dismissed_.store(is_dismissed);
  if (is_dismissed) wake(1, size_);
}

void Team::wake(int first, int end) {
  for (int thread = first; thread < end; ++thread) {
    Sleeper& sleeper = *sleepers_[thread];
    if (!sleeper.is_asleep.load()) continue;
    // The sleeper holds its mutex until it waits, so after this it cannot miss the notification.
    sleeper.mutex.lock(), sleeper.mutex.unlock();
    sleeper.wakeup.notify_one();
  }
}

}  // namespace tilemul
