// Runs a dense plan: out = alpha * a * b + beta * out.
#pragma once

#include "run/grid.h"
#include "run/operation.h"
#include "run/pack_cache.h"
#include "threads/pool.h"

namespace tilemul {

class Product : public Operation {
 public:
  // `threads` only shapes the boxes; any number may run them. With one input, B is the number 1.
  Product(const Plan& plan, int threads, int inputs = 2);

  void run(const Arguments& arguments) const override;
  std::string describe() const override;

  // How many tasks `threads` threads would share.
  Int task_count(int threads) const;

 private:
  struct Call;
  void run_boxes(const Call& call, Int first, Int end, Int chunk, Worker& worker) const;
  void list_ahead(const Call& call, const Spot& spot, const Spot& next, bool is_last, char* scratch,
                  Prefetcher& ahead) const;
  void add_partial_sums(const Call& call, Int box) const;

  Plan plan_;
  Views views_;
  // A strip is a column of boxes that share B. It finishes one box of K before it starts the next.
  bool has_strips_;
  Grid grid_;
  std::vector<Box> boxes_;  // by shape
  PackCache caches_[2];
  bool prefetches_ = false;
  Int column_boxes_ = 1, strip_boxes_ = 1, least_task_boxes_ = 1;
  Int buffers_ = 0, thread_bytes_ = 0, partial_bytes_ = 0;
};

}  // namespace tilemul
