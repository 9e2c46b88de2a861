// What std::thread does not offer.
#pragma once

#include <chrono>
#include <functional>

#include "platform/cpus.h"

namespace tilemul {

// Starts a detached thread that gets none of the process's signals. It has this number in a team
// that may run on `cpus`. Throws std::system_error if the system has no thread to give.
void start_background_thread(std::function<void()> body, const CpuList& cpus, int number);

// Leaves the core to other threads for about this long, and never for much longer.
void sleep_briefly(std::chrono::microseconds time);

// Whether this is the thread that the process started with; in a forked child, the one that forked.
bool is_main_thread();

// Registers functions to run around every fork. Any may be null. Returns whether it succeeded.
bool on_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

// The CPU that this thread runs on, or -1 if the system does not say.
int current_cpu();

// If this thread is on `cpu`, moves it to another of those that it may use. Its affinity is kept.
void move_off_cpu(int cpu);

}  // namespace tilemul
