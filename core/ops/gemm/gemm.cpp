#include "ops/gemm/gemm.h"

#include <cstring>
#include <thread>
#include <utility>

#include "base/convert.h"
#include "ops/gemm/input_error.h"
#include "plan/cost/plan_cost.h"
#include "plan/cost/stalls.h"
#include "plan/cost/thresholds.h"
#include "threads/scratch.h"

namespace tilemul {
namespace {

const Plan& share_among(Plan& plan, int threads) {
  check_post_ops(plan);
  // Quantized weights were planned for the threads already.
  if (threads > 1 && !plan.weights.format) share_cache_blocks(plan, threads);
  return plan;
}

// A convolution's images have long rows, which the processor's own prefetcher follows unless they
// are not cached. Its weights have mostly left the caches since the network's last call.
bool prefetches_in_convolution(const Plan& plan, int operand) {
  if (plan.kernel != Kernel::outer && plan.kernel != Kernel::sliding) return false;
  // Listing many short runs, as strided windows have, would take longer than multiplying them.
  const Footprint footprint = plan.footprint(operand);
  if (footprint.run_bytes < kLine || footprint.runs > Prefetcher::kMaxRuns) return false;
  if (operand != C && !plan.is_window(operand)) return plan.kernel == Kernel::outer;
  const double bytes =
      operand == C ? footprint.bytes : real(plan.window->highest - plan.window->lowest);
  const bool is_one_image = plan.kernel == Kernel::sliding && plan.extent_of(Role::batch) == 1;
  return bytes > (is_one_image ? kUsableL3Bytes : kL2sOfImages * real(plan.target->l2_bytes));
}

Views views_of(const Plan& plan, const Grid& grid) {
  Views views(plan);
  // Whatever reads quantized weights prefetches them itself.
  if (plan.weights.format || grid.result.count() * grid.sum.count() == 1) return views;
  if (!plan.window && !prefetching_pays(plan)) return views;
  views.prefetches = !plan.window;
  for (int operand : {A, B, C}) {
    views.prefetch[operand] =
        plan.window ? prefetches_in_convolution(plan, operand)
                    : !plan.follows_tables(operand) &&
                          plan.footprint(operand).bytes > real(plan.target->l2_bytes) / 2;
    views.prefetches |= views.prefetch[operand];
  }
  return views;
}

}  // namespace

void Product::run(const Arguments& arguments) const {
  struct Alone final : Runner {
    void run(const Gemm& gemm, const Arguments& given, InputError* error) override {
      gemm.run(given, error);
    }
  } alone;
  run_with(alone, usual_gemm(), arguments);
}

Gemm::Running::Running(const Gemm& product, const Arguments& arguments, char* sums)
    : c(arguments.out),
      partial_sums(sums),
      output(product.plan_, arguments,
             product.input_count - product.plan_.types.post_ops.operand_count()) {
  const Plan& plan = product.plan_;
  const int second = 1 - product.first_input();
  if (!plan.no_terms) factors[1 - second] = arguments.inputs[0];
  if (!plan.no_terms && product.factors_ == 2) factors[second] = arguments.inputs[1];
  arrays = arguments.inputs + (plan.weights.format != nullptr);
  if (product.factors_ == 2) return;
  if (!plan.no_terms) convert(DType::uint8, "\1", plan.types.format[second].type, constant, 1);
  output.set_implicit_one(second);
}

Gemm::Gemm(const Plan& plan, int threads, int factors, bool keeps_cache_blocks)
    : factors_(factors),
      threads_(threads_worth(plan.cycles, threads)),
      plan_(plan),
      nest_(share_among(plan_, keeps_cache_blocks ? 1 : threads_)),
      views_(views_of(plan_, nest_.grid())),
      full_kernel_(plan_, views_, nest_.grid().extents(plan_, 0)) {
  input_count = factors + (plan_.weights.format != nullptr) + plan_.types.post_ops.operand_count();
  cycles = plan_.cycles;
  flops = plan_.flops();
  table_bytes = sizeof(Gemm) - sizeof(MacroKernel) + full_kernel_.table_bytes();
  const Grid& grid = nest_.grid();
  edge_kernels_.reserve(grid.shapes() - 1);
  for (Int shape = 1; shape < grid.shapes(); ++shape) {
    table_bytes +=
        edge_kernels_.emplace_back(plan_, views_, grid.extents(plan_, shape)).table_bytes();
  }
  lay_out_scratch();
  const bool has_long_tasks = plan_.window && nest_.has_strips() && grid.sum.count() > 1;
  const Int least = least_task_items(kRowsToRepayPacking);
  // Long tasks pack B less often, as far as each thread still has several.
  const Int longer = std::clamp(nest_.items() / (threads_ * kTasksOfLongStrips), least,
                                least_task_items(kRowsToHidePacking));
  work_ = {nest_.items(), cycles, has_long_tasks ? kTasksOfStrips : 32, longer, longer / least};
}

std::unique_ptr<const Gemm> Gemm::with_cache_blocks_of(const Plan& plan) const {
  return std::unique_ptr<const Gemm>(new Gemm(plan, threads_, factors_, true));
}

// The first input's cache comes first, where it can outlast this product's turn in the scratch.
void Gemm::lay_out_scratch() {
  const Grid& grid = nest_.grid();
  Int unused_bytes = 0;
  for (int operand : {first_input(), 1 - first_input()}) {
    const Int bytes = views_.of[operand].bytes;
    if (bytes == 0) continue;
    const Int slots = pack_cache_slots(bytes);
    // The same rows of a quantized A meet all of B, before the next rows have their turn.
    if (plan_.quantizes_a()) {
      const Int kept = operand == A ? std::min(grid.sum.count(), slots) : 1;
      caches_[operand] = PackCache(bytes, kept, thread_bytes_);
      continue;
    }
    const Int users = plan_.cache_blocks_of(operand == A ? Role::n : Role::m);
    // A convolution is brief, so its strips are cut into several tasks to even out the threads.
    const bool cuts_strips = plan_.window && threads_ > 1 && grid.sum.count() > 1;
    const Int visits = operand == A || cuts_strips ? users : users / nest_.strip_cache_blocks();
    const bool keeps_all = visits > 1 && grid.distinct[operand] <= slots;
    caches_[operand] = PackCache(bytes, keeps_all ? grid.distinct[operand] : 1, thread_bytes_);

    const Int sharers = std::min<Int>(
        threads_, grid.result.count() * grid.sum.count() / grid.cache_blocks[operand]);
    if (sharers < kLeastSharers || grid.cache_blocks[operand] > threads_ * slots) continue;
    shared_[operand] = SharedPacks(bytes, grid.cache_blocks[operand], shared_bytes_);
    unused_bytes += caches_[operand].slots() * bytes;
  }
  const Int c_bytes = views_.of[C].bytes;
  spare_ = thread_bytes_;
  if (plan_.types.post_ops.has_residual() && plan_.split_k == 1) thread_bytes_ += c_bytes;
  buffers_ = thread_bytes_;
  if (plan_.split_k > 1) {
    partial_bytes_ = plan_.split_k * grid.result.count() * c_bytes;
  } else {
    thread_bytes_ += c_bytes * (grid.sum.count() > 1 ? nest_.strip_cache_blocks() : 1);
  }
  scratch_bytes =
      thread_bytes_ + partial_bytes_ + std::max<Int>(shared_bytes_ / threads_ - unused_bytes, 0);
}

bool Gemm::packs_first_input_as(const Gemm& other) const {
  const int operand = first_input();
  const PackCache &own = caches_[operand], &others = other.caches_[operand];
  return operand == other.first_input() && own.slots() > 0 && own.slots() == others.slots() &&
         !shared_[operand] && !other.shared_[operand] && packs_alike(plan_, other.plan_, operand);
}

Int Gemm::least_task_items(Int rows_to_repay_packing) const {
  if (!nest_.has_strips() || plan_.quantizes_a()) return 1;
  const bool finds_b_packed = nest_.grid().sum.count() == 1 || caches_[B].slots() > 1;
  if (plan_.window && finds_b_packed) return 1;
  Int cache_blocks =
      ceil_div(shared_[B] ? kRowsToRepayFetching : rows_to_repay_packing, plan_.cache_block().rows);
  if (!shared_[B] && threads_ >= kLeastSharers)
    cache_blocks = std::max(cache_blocks, nest_.strip_cache_blocks() / 2);
  const Int per_item =
      std::max<Int>(nest_.cache_blocks_per_item() / (plan_.is_triangle ? 2 : 1), 1);
  return ceil_div(std::min(cache_blocks, nest_.strip_cache_blocks()), per_item);
}

inline bool Gemm::runs_as_one_cache_block(const Running& run, Prefetcher& prefetcher) const {
  if (work_.items > 1 || nest_.grid().sum.count() > 1 || scratch_bytes > 0 || plan_.tables ||
      plan_.is_triangle) {
    return false;
  }
  static constexpr Position kStart;
  const OutputBlock whole{full_kernel_, kStart, nullptr};
  full_kernel_.multiply(run.factors[A], run.factors[B], run.c, run.output.open(whole, true),
                        prefetcher);
  return run.output.close(whole), true;
}

void Gemm::run(const Arguments& arguments, InputError* error) const {
  if (plan_.no_output) return;
  Running run(*this, arguments);
  run.error = error;
  if (Prefetcher nothing; runs_as_one_cache_block(run, nothing)) return;
  const Scratch common(common_bytes(arguments.threads));
  lend_common(run, common.data(), arguments.threads);
  work_.share(arguments.threads, thread_bytes_, [&](Int first, Int end, Worker& worker) {
    if (worker.is_new) clear_scratch(worker.scratch);
    Prefetcher prefetcher;
    run_items(run, first, end, worker, prefetcher);
  });
  if (run.partial_sums) add_partial_sums(run, arguments.threads);
}

void Gemm::lend_common(Running& run, char* memory, int threads) const {
  if (partial_bytes_) run.partial_sums = memory;
  if (!shares_packs(threads)) return;
  run.shared = memory + partial_bytes_;
  for (const SharedPacks& packs : shared_) packs.clear(run.shared);
}

void Gemm::clear_scratch(char* scratch, bool keeps_first_input) const {
  if (!keeps_first_input) caches_[first_input()].clear(scratch);
  caches_[1 - first_input()].clear(scratch);
}

void Gemm::run_part(const Arguments& arguments, Int part, Int parts, char* partial_sums,
                    Worker& worker, Prefetcher& prefetcher) const {
  const Running run(*this, arguments, partial_bytes_ ? partial_sums : nullptr);
  if (plan_.no_output || (parts == 1 && runs_as_one_cache_block(run, prefetcher))) return;
  const Scratch scratch(thread_bytes_);
  Worker own{scratch.data(), true, worker.interrupt, worker.is_caller, worker.checks};
  clear_scratch(own.scratch);
  run_items(run, part_start(work_.items, parts, part), part_start(work_.items, parts, part + 1),
            own, prefetcher);
  worker.checks = own.checks;
}

void Gemm::finish_parts(const Arguments& arguments, char* partial_sums) const {
  if (partial_bytes_) add_partial_sums({*this, arguments, partial_sums}, 1);
}

void Gemm::run_items(const Running& run, Int first, Int end, Worker& worker,
                     Prefetcher& prefetcher) const {
  nest_.visit_items(first, end, [&](const LoopNest::Iterator& cursor) {
    run_cache_blocks(run, cursor, worker, prefetcher);
  });
}

void Gemm::add_partial_sums(const Running& run, int threads) const {
  const Int cache_blocks = nest_.grid().result.count(), bytes = views_.of[C].bytes;
  const Work additions{cache_blocks, static_cast<double>(partial_bytes_) / kPartialBytesPerCycle};
  additions.share(threads, 0, [&](Int cache_block, Int end, Worker&) {
    for (; cache_block < end; ++cache_block) {
      const Position position = nest_.grid().result.at(cache_block);
      if (nest_.omits(position)) continue;
      OutputBlock sums(macro_kernel_of(position), position, run.partial_sums + cache_block * bytes);
      sums.spare = sums.buffer + cache_blocks * bytes;  // the second, once that has been added
      run.output.close(sums, plan_.split_k, bytes, cache_blocks * bytes);
    }
  });
}

void Gemm::run_cache_blocks(const Running& run, LoopNest::Iterator next, Worker& worker,
                            Prefetcher& prefetcher) const {
  const Int c_bytes = views_.of[C].bytes;
  while (!next.is_past_end() && !worker.should_stop()) {
    const Position here = next.position;
    const MacroKernel& macro_kernel = macro_kernel_of(here);
    const bool is_last = next.sums_left() == 0;
    const bool meets_diagonal =
        plan_.is_triangle && macro_kernel.meets_diagonal(here.below_diagonal);
    OutputBlock target{macro_kernel, here, nullptr};
    if (run.partial_sums) {
      target.buffer = run.partial_sums +
                      (next.split * nest_.grid().result.count() + next.cache_block) * c_bytes;
    } else if (plan_.packed[C]) {
      target.buffer = worker.scratch + buffers_ + next.place_in_strip() * c_bytes;
      target.spare = worker.scratch + spare_;
    }
    // Sums that no tile writes are still added and converted, and garbage would raise flags.
    if (meets_diagonal && target.buffer && next.opens()) std::memset(target.buffer, 0, c_bytes);
    Epilogue epilogue =
        next.opens() ? run.output.open(target, next.split == 0) : run.output.resume();
    if (is_last) run.output.fuse_bias(target, epilogue);
    char* const a = fetch(run, A, next, worker.scratch);
    const bool packs_b = macro_kernel.packs_b() && !(run.shared && shared_[B]) &&
                         !caches_[B].holds(worker.scratch, here.id[B]);
    char* const b = packs_b ? caches_[B].claim(worker.scratch, here.id[B])
                            : fetch(run, B, next, worker.scratch);

    next.advance();
    if (views_.prefetches && next.has_position() && !nest_.omits(next.position))
      list_prefetches(run, here, next.position, is_last, worker.scratch, prefetcher);
    char* const sums = run.output.sums(target);
    if (packs_b) {
      macro_kernel.multiply_and_pack(a, run.factors[B] + here.offset[B], b, sums, epilogue,
                                     prefetcher);
    } else if (meets_diagonal) {
      macro_kernel.multiply_triangle(here.below_diagonal, a, b, sums, epilogue, prefetcher);
    } else if (plan_.tables) {
      macro_kernel.multiply(plan_, here.corner, a, b, sums, epilogue, prefetcher);
    } else {
      macro_kernel.multiply(a, b, sums, epilogue, prefetcher);
    }
    if (run.error) run.error->observe({here.corner, views_, a, b, is_last ? sums : nullptr});
    if (is_last && !run.partial_sums) run.output.close(target);
  }
}

// An operand's cache block, as the kernel reads it.
char* Gemm::fetch(const Running& run, int operand, const LoopNest::Iterator& cursor,
                  char* scratch) const {
  const Position& here = cursor.position;
  const SharedPacks& shared = shared_[operand];
  if (!run.shared || !shared) {
    return caches_[operand].get(scratch, here.id[operand], macro_kernel_of(here).source(operand),
                                run.origin(operand, here));
  }
  const auto try_pack = [&](const Position& at) {
    return shared.try_pack(run.shared, at.id[operand], *macro_kernel_of(at).source(operand),
                           run.origin(operand, at));
  };
  // While another thread packs this cache block, this one packs those that both will need next.
  for (Int later = 1; !try_pack(here); ++later) {
    if (later <= cursor.sums_left()) {
      Position next = nest_.grid().result.at(cursor.cache_block);
      nest_.grid().sum.move(next, cursor.sum + later);
      try_pack(next);
    } else {
      std::this_thread::yield();
    }
  }
  return shared.slot(run.shared, here.id[operand]);
}

// What the cache block after this one reads, and the part of C that is written next.
void Gemm::list_prefetches(const Running& run, const Position& position, const Position& next,
                           bool is_last, char* scratch, Prefetcher& prefetcher) const {
  for (int operand : {A, B}) {
    const PackCache& cache = caches_[operand];
    const SharedPacks& shared = shared_[operand];
    const Int id = next.id[operand], bytes = views_.of[operand].bytes;
    if (id == position.id[operand]) continue;
    const bool is_shared = run.shared && shared;
    if (!(is_shared ? shared.holds(run.shared, id) : cache.holds(scratch, id))) {
      macro_kernel_of(next).prefetch(operand, run.factors[operand] + next.offset[operand],
                                     prefetcher);
    } else if (is_shared) {
      prefetcher.add(shared.slot(run.shared, id), bytes);
    } else if (cache.slots() * bytes > plan_.target->l2_bytes / 2) {
      prefetcher.add(cache.slot(scratch, id), bytes);
    }
  }
  if (plan_.packed[C] ? is_last && !run.partial_sums : next.offset[C] != position.offset[C]) {
    const Position& written = plan_.packed[C] ? position : next;
    macro_kernel_of(written).prefetch(C, run.c + written.offset[C], prefetcher);
  }
}

Int Gemm::bytes_packed() const {
  const Int tasks = task_count();
  Int bytes = 0;
  for (int operand : {A, B}) {
    const Int cache_block_bytes = views_.of[operand].bytes;
    if (shared_[operand]) bytes += nest_.grid().cache_blocks[operand] * cache_block_bytes;
    for (int thread = 0; thread < threads_ && cache_block_bytes && !shared_[operand]; ++thread) {
      std::vector<Int> held(caches_[operand].slots(), -1);
      const auto count_misses = [&](LoopNest::Iterator cursor) {
        for (; !cursor.is_past_end(); cursor.advance()) {
          const Int id = cursor.position.id[operand];
          if (std::exchange(held[id % held.size()], id) != id) bytes += cache_block_bytes;
        }
      };
      const Int end = part_start(tasks, threads_, thread + 1);
      for (Int task = part_start(tasks, threads_, thread); task < end; ++task) {
        nest_.visit_items(part_start(work_.items, tasks, task),
                          part_start(work_.items, tasks, task + 1), count_misses);
      }
    }
  }
  return bytes;
}

std::string Gemm::describe() const {
  using std::to_string;
  return plan_.describe_kernel() + "\nwork items: " + to_string(work_.items) + " (" +
         to_string(nest_.grid().result.count()) + " cache blocks of the result x " +
         to_string(plan_.split_k) + " partial sums), in " + to_string(task_count()) + " tasks";
}

}  // namespace tilemul
