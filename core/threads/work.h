// How every product shares its work among threads.
#pragma once

#include "plan/cost/threading.h"
#include "plan/shares.h"
#include "threads/pool.h"

namespace tilemul {

struct Work {
  Int items;      // of about equal cost
  double cycles;  // of all items, on one thread
  // Several tasks for each thread make up for a thread that is slow to start, or shares its core. A
  // product whose tasks each pack or fetch something anew asks for fewer, or longer ones.
  Int most_tasks_per_thread = 32, least_items_per_task = 1;
  // Each thread's last task is cut into so many, so that after long tasks all finish together.
  Int parts_of_last_task = 1;

  Int task_count(int threads) const {
    if (threads == 1) return std::min<Int>(items, 1);
    const double affordable =
        std::min(cycles / (threads * kCyclesWorthATask), double(most_tasks_per_thread));
    const Int each = std::min(items / (threads * least_items_per_task), Int(affordable));
    return std::min(items, threads * std::max<Int>(each, 1));
  }

  // As many threads as the work repays, given whether they would have to be woken.
  int threads_to_use(int most_threads) const {
    const int threads = threads_worth(cycles, most_threads);
    return threads > 1 && cycles < kCyclesWorthWaking && !jobs_come_in_a_row() ? 1 : threads;
  }

  // Calls body(first, end, worker) on ranges that cover the items.
  template <class Body>
  void share(int most_threads, Int scratch_bytes, Body body) const {
    const int threads = threads_to_use(most_threads);
    const Int tasks = task_count(threads);
    if (tasks == 0) return;
    const bool tapers = parts_of_last_task > 1 && threads > 1 && tasks % threads == 0;
    const Int more = tapers ? parts_of_last_task - 1 : 0, each = tapers ? tasks / threads : 0;
    parallel_for(tasks + more * threads, threads, scratch_bytes, [&](Int task, Worker& worker) {
      Int part = -1;
      if (tapers) {
        const Int place = task % (each + more);
        part = place - (each - 1), task = task / (each + more) * each + std::min(place, each - 1);
      }
      const Int first = part_start(items, tasks, task), end = part_start(items, tasks, task + 1);
      if (part < 0) return body(first, end, worker);
      body(first + part_start(end - first, more + 1, part),
           first + part_start(end - first, more + 1, part + 1), worker);
    });
  }
};

}  // namespace tilemul
