#include "platform/threads.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

namespace tilemul {
namespace {

// A new thread inherits the signal mask of the one that starts it.
struct SignalsBlocked {
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    for (int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&all, fault);
    pthread_sigmask(SIG_BLOCK, &all, &before);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  sigset_t before;
};

}  // namespace

void start_background_thread(std::function<void()> body, [[maybe_unused]] const CpuList& cpus,
                             int) {
  const SignalsBlocked blocked;
  std::thread thread(std::move(body));
#ifdef __linux__
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (int cpu : cpus) CPU_SET(cpu, &mask);
  if (!cpus.empty()) pthread_setaffinity_np(thread.native_handle(), sizeof mask, &mask);
#endif
  thread.detach();
}

void sleep_briefly(std::chrono::microseconds time) { std::this_thread::sleep_for(time); }

bool on_fork(void (*before)(), void (*in_parent)(), void (*in_child)()) {
  return pthread_atfork(before, in_parent, in_child) == 0;
}

#ifdef __linux__
bool is_main_thread() { return syscall(SYS_gettid) == getpid(); }

int current_cpu() { return sched_getcpu(); }

void move_off_cpu(int cpu) {
  cpu_set_t allowed;
  if (cpu < 0 || current_cpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return;
  cpu_set_t others = allowed;
  CPU_CLR(cpu, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
bool is_main_thread() { return pthread_main_np() != 0; }
int current_cpu() { return -1; }
void move_off_cpu(int) {}
#endif

}  // namespace tilemul
