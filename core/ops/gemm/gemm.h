// The GEMM driver: the loops around the macro-kernel, for dense operands and quantized weights.
// out = post_ops(alpha * a * b + beta * out)
#pragma once

#include "operand/pack_cache.h"
#include "operand/shared_packs.h"
#include "ops/gemm/loop_nest.h"
#include "ops/gemm/output_block.h"
#include "ops/gemm/product.h"
#include "threads/work.h"

namespace tilemul {

class Gemm final : public Product {
 public:
  // `threads` only shapes the cache blocks; any number may run them. With one factor, B is the
  // number 1. The inputs are the factors, the scales of any quantized weights, and then the
  // operands of the post-ops.
  Gemm(const Plan& plan, int threads, int factors = 2) : Gemm(plan, threads, factors, false) {}
  // For a copy of its plan that is cut differently along M and N.
  std::unique_ptr<const Gemm> with_cache_blocks_of(const Plan& plan) const;

  void run(const Arguments& arguments) const override { run(arguments, nullptr); }
  // `error`, if not null, observes the quantized inputs and the sums.
  void run(const Arguments& arguments, InputError* error) const;
  std::string describe() const override;
  const Plan& plan() const { return plan_; }
  const Gemm& usual_gemm() const override { return *this; }
  void run_with(Runner& runner, const Gemm& gemm, const Arguments& arguments) const override {
    runner.run(gemm, arguments, nullptr);
  }

  // The arrays of one run.
  struct Running {
    Running(const Gemm& product, const Arguments& arguments, char* sums = nullptr);
    Origin origin(int operand, const Position& at) const {
      return {factors[operand] + at.offset[operand], at.corner, arrays};
    }

    alignas(16) char constant[16] = {};
    char* factors[2] = {constant, constant};
    char *c, *partial_sums;
    char* shared = nullptr;         // null if each thread packs for itself
    char* const* arrays = nullptr;  // see Origin::arrays
    InputError* error = nullptr;
    Output output;
  };
  // The stages of a run, in their order, for a caller whose parallel loop serves other products
  // too. The threads have so many bytes in common, and each has `thread_bytes` of scratch.
  Int common_bytes(int threads) const {
    return partial_bytes_ + (shares_packs(threads) ? shared_bytes_ : 0);
  }
  void lend_common(Running& run, char* memory, int threads) const;
  void clear_scratch(char* scratch, bool keeps_first_input = false) const;
  void run_items(const Running& run, Int first, Int end, Worker& worker,
                 Prefetcher& prefetcher) const;
  void add_partial_sums(const Running& run, int threads) const;  // if it has any
  Int thread_bytes() const { return thread_bytes_; }
  // Whether it can use the packed cache blocks of the first input that the other leaves in a
  // thread's scratch.
  bool packs_first_input_as(const Gemm& other) const;
  Int affordable_tasks() const { return ceil_div(work_.items, work_.least_items_per_task); }

  // For a caller with a list of tasks of its own. All parts get the same `partial_sums`, and then
  // one thread finishes them. The first cache block fetches what `prefetcher` lists.
  void run_part(const Arguments& arguments, Int part, Int parts, char* partial_sums, Worker& worker,
                Prefetcher& prefetcher) const;
  void finish_parts(const Arguments& arguments, char* partial_sums) const;
  Int items() const { return work_.items; }
  Int partial_bytes() const { return partial_bytes_; }

  // What a run on the planned threads comes to, if each of them does its own range of tasks.
  Int task_count() const { return work_.task_count(threads_); }
  Int bytes_packed() const;  // of A and B

 private:
  Gemm(const Plan& plan, int threads, int factors, bool keeps_cache_blocks);
  int first_input() const { return plan_.swapped_operands ? B : A; }
  bool shares_packs(int threads) const { return shared_bytes_ > 0 && threads >= threads_; }
  const MacroKernel& macro_kernel_of(const Position& position) const {
    return position.shape ? edge_kernels_[position.shape - 1] : full_kernel_;
  }
  void lay_out_scratch();
  Int least_task_items(Int rows_to_repay_packing) const;
  bool runs_as_one_cache_block(const Running& run, Prefetcher& prefetcher) const;
  void run_cache_blocks(const Running& run, LoopNest::Iterator next, Worker& worker,
                        Prefetcher& prefetcher) const;
  char* fetch(const Running& run, int operand, const LoopNest::Iterator& cursor,
              char* scratch) const;
  void list_prefetches(const Running& run, const Position& position, const Position& next,
                       bool is_last, char* scratch, Prefetcher& prefetcher) const;

  int factors_, threads_;
  Plan plan_;
  LoopNest nest_;
  Views views_;
  MacroKernel full_kernel_;
  std::vector<MacroKernel> edge_kernels_;  // by shape, from 1
  PackCache caches_[2];
  SharedPacks shared_[2];  // in place of a cache, if all the planned threads run
  Work work_;
  Int spare_ = 0, buffers_ = 0, thread_bytes_ = 0, partial_bytes_ = 0, shared_bytes_ = 0;
};

}  // namespace tilemul
