// Runs a dense plan: out = alpha * a * b + beta * out.
#pragma once

#include "pack/pack_cache.h"
#include "run/output.h"
#include "threads/pool.h"

namespace tilemul {

class Product : public Operation {
 public:
  // `threads` only shapes the boxes; any number may run them. With one factor, B is the number 1.
  // The inputs are the factors and then those of the last pass.
  Product(const Plan& plan, int threads, int factors = 2);

  void run(const Arguments& arguments) const override;
  std::string describe() const override;

 private:
  struct Running;
  const Box& box_of(const Position& position) const {
    return position.shape ? edge_boxes_[position.shape - 1] : full_box_;
  }
  void run_boxes(const Running& run, Int first, Int end, Int chunk, Worker& worker) const;
  void list_ahead(const Running& run, const Position& position, const Position& next, bool is_last,
                  char* scratch, Prefetcher& ahead) const;

  int factors_;
  Plan plan_;
  // A strip is a column of boxes that share B. It finishes one box of K before it starts the next.
  bool has_strips_;
  Grid grid_;
  bool prefetches_;
  Views views_;
  Box full_box_;
  std::vector<Box> edge_boxes_;  // by shape, from 1
  PackCache caches_[2];
  Int column_boxes_ = 1, strip_boxes_ = 1, least_task_boxes_ = 1;
  Int buffers_ = 0, thread_bytes_ = 0, partial_bytes_ = 0;
};

}  // namespace tilemul
