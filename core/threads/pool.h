// The one thread pool, behind parallel_for.
#pragma once

#include "base/dtype.h"
#include "threads/interrupt.h"

namespace tilemul {

// What a thread brings to each of its tasks.
struct Worker {
  char* scratch;
  bool is_new;  // on its first task, when the scratch holds garbage
  Interrupt* interrupt;
  bool is_caller;
  unsigned checks;

  // Tasks ask this every few microseconds to milliseconds, and return at once on a yes.
  bool should_stop() {
    if (!interrupt) return false;
    if (is_caller && ++checks % 16 == 0) interrupt->poll();
    return interrupt->is_raised();
  }
};

using Task = void (*)(void* context, Int index, Worker& worker);
void run_tasks(Int count, int threads, Int scratch_bytes, Task task, void* context);

// Calls body(index, worker) once for each index, on at most `threads` threads, the caller's among
// them; on the caller's alone if the pool is busy. Each thread starts on its own range of indices,
// the same from call to call, and then helps the others, all in the caller's floating-point mode.
// The caller's flags of overflow, underflow and invalid operations end up with those of all.
// If the caller's scratch cannot be had, std::bad_alloc is thrown before any task runs.
template <class Body>
void parallel_for(Int count, int threads, Int scratch_bytes, Body body) {
  const Task task = [](void* context, Int index, Worker& worker) {
    (*static_cast<Body*>(context))(index, worker);
  };
  run_tasks(count, threads, scratch_bytes, task, &body);
}

// The same for a few tasks of unequal length: the threads take them in order, from one queue.
template <class Body>
void parallel_in_order(Int count, int threads, Int scratch_bytes, Body body) {
  std::atomic<Int> next{0};
  parallel_for(count < threads ? count : threads, threads, scratch_bytes, [&](Int, Worker& worker) {
    for (Int index; !worker.should_stop() && (index = next++) < count;) body(index, worker);
  });
}

// Whether this was asked, or a job ended, so recently that helpers would still be awake. After a
// pause the first answer is no, and the next one yes.
bool jobs_come_in_a_row();

void set_num_threads(int threads);
int num_threads();

// What a product started on this thread may use.
int available_threads();

// Makes this thread's products use `threads` threads (0: the global number), and, if `team` is not
// null, those of an OpenMP runtime that the process has already loaded. Its workers spin between
// parallel regions, so threads of our own would have to fight them for the cores.
using OpenMpParallel = void (*)(void (*)(void*), void*, unsigned threads, unsigned flags);
int borrow_openmp(OpenMpParallel team, int threads);  // returns the number it replaces

}  // namespace tilemul
