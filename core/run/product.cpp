#include "run/product.h"

#include <cstdlib>

#include "base/convert.h"
#include "plan/cost/plan_cost.h"
#include "run/work.h"
#include "threads/scratch.h"

namespace tilemul {
namespace {

// Returns whether it has strips.
bool share_among(Plan& plan, int threads) {
  check_last_pass(plan);
  if (threads_worth(plan.cycles, threads) > 1) share_boxes(plan, threads);
  return plan.boxes_of(Role::m) > 1 && needs_strips(plan);
}

Views views_of(const Plan& plan, bool prefetches) {
  Views views(plan);
  for (int operand : {A, B, C}) {
    views.prefetch[operand] =
        prefetches && !plan.follows_tables(operand) &&
        plan.footprint(operand).bytes > static_cast<double>(plan.target->l2_bytes) / 2;
  }
  return views;
}

// Boxes follow the largest operand through memory.
AxisList result_order(const Plan& plan, bool has_strips) {
  AxisList order;
  for (int i = 0; i < plan.axes.size(); ++i) {
    if (plan.axes[i].role != Role::k && plan.axes[i].box < plan.axes[i].extent) order.push_back(i);
  }
  if (order.size() < 2) return order;
  int largest = C;
  for (int operand : {A, B}) {
    if (plan.footprint(operand).bytes > plan.footprint(largest).bytes) largest = operand;
  }
  order.sort_by([&](int i) {
    const Axis& axis = plan.axes[i];
    const bool is_reused = plan.boxes_of(Role::m) > 1 || plan.boxes_of(Role::n) > 1;
    const int rank = axis.role == Role::batch && is_reused ? 2 : has_strips && axis.role != Role::m;
    return std::pair(rank, std::abs(axis.stride[largest]));
  });
  return order;
}

}  // namespace

struct Product::Running {
  char *a, *b, *c, *partial_sums;
  Output output;
};

Product::Product(const Plan& plan, int threads, int factors)
    : factors_(factors),
      plan_(plan),
      has_strips_(share_among(plan_, threads)),
      grid_(plan_, result_order(plan_, has_strips_)),
      prefetches_(grid_.result.count() * grid_.sum.count() > 1 && prefetching_pays(plan_)),
      views_(views_of(plan_, prefetches_)),
      full_box_(plan_, views_, grid_.extents(plan_, 0)) {
  input_count = factors + plan_.types.last_pass_operands();
  cycles = plan_.cycles;
  flops = plan_.flops();
  table_bytes = sizeof(Product) - sizeof(Box) + full_box_.table_bytes();
  edge_boxes_.reserve(grid_.shapes() - 1);
  for (Int shape = 1; shape < grid_.shapes(); ++shape) {
    table_bytes +=
        edge_boxes_.emplace_back(plan_, views_, grid_.extents(plan_, shape)).table_bytes();
  }

  const Int c_bytes = views_.of[C].bytes;
  if (has_strips_) {
    column_boxes_ = plan_.boxes_of(Role::m);
    const Int box_bytes = std::max(c_bytes, plan_.footprint(C).elements * plan_.element_bytes());
    strip_boxes_ = std::clamp<Int>(kStripBytes / box_bytes, 1, column_boxes_);
    strip_boxes_ = ceil_div(column_boxes_, ceil_div(column_boxes_, strip_boxes_));
    // A task fetches B anew, which 512 rows repay.
    least_task_boxes_ = std::min(strip_boxes_, ceil_div(512, plan_.box().rows));
  }
  for (int operand : {A, B}) {
    const Int bytes = views_.of[operand].bytes;
    if (bytes == 0) continue;
    const Int visits =
        operand == A ? plan_.boxes_of(Role::n) : plan_.boxes_of(Role::m) / strip_boxes_;
    const bool keeps_all =
        visits > 1 && grid_.distinct[operand] <= PackCache::slots_within_budget(bytes);
    caches_[operand] = PackCache(bytes, keeps_all ? grid_.distinct[operand] : 1, thread_bytes_);
  }
  buffers_ = thread_bytes_;
  if (plan_.k_chunks > 1) {
    partial_bytes_ = plan_.k_chunks * grid_.result.count() * c_bytes;
  } else {
    thread_bytes_ += c_bytes * (grid_.sum.count() > 1 ? strip_boxes_ : 1);
  }
  scratch_bytes = thread_bytes_ + partial_bytes_;
}

void Product::run(const Arguments& arguments) const {
  if (plan_.no_output) return;
  alignas(16) char constant[16] = {};
  char* factors[2] = {constant, constant};
  if (!plan_.no_terms) {
    for (int i = 0; i < factors_; ++i) factors[i] = arguments.inputs[i];
    const DType type = plan_.types.format[plan_.swapped_operands ? A : B].type;
    if (factors_ == 1) convert(DType::uint8, "\1", type, constant, 1);
  }
  Running run{factors[plan_.swapped_operands],
              factors[!plan_.swapped_operands],
              arguments.out,
              nullptr,
              {plan_, arguments, factors_}};
  if (factors_ == 1) run.output.set_unit(plan_.swapped_operands ? A : B);

  const Int boxes = grid_.result.count(), items = boxes * plan_.k_chunks;
  if (items == 1 && grid_.sum.count() == 1 && scratch_bytes == 0 && !plan_.tables) {
    static constexpr Position kStart;
    const OutputBox whole{full_box_, kStart, nullptr};
    Prefetcher nothing;
    full_box_.multiply(run.a, run.b, run.c, run.output.open(whole, true), nothing);
    return run.output.close(whole);
  }
  const Scratch partial_sums(partial_bytes_);
  run.partial_sums = partial_sums.data();
  const Work products{items, cycles, 32, least_task_boxes_};
  products.share(arguments.threads, thread_bytes_, [&](Int item, Int end, Worker& worker) {
    for (const PackCache& cache : caches_) {
      if (worker.is_new) cache.clear(worker.scratch);
    }
    while (item < end) {
      const Int chunk = item / boxes, box = item % boxes;
      const Int count = std::min(end - item, boxes - box);
      run_boxes(run, box, box + count, chunk, worker);
      item += count;
    }
  });
  if (plan_.k_chunks == 1) return;
  const Int bytes = views_.of[C].bytes;
  const Work additions{boxes, static_cast<double>(partial_bytes_) / 8};
  additions.share(arguments.threads, 0, [&](Int box, Int end, Worker&) {
    for (; box < end; ++box) {
      const Position position = grid_.result.at(box);
      run.output.close({box_of(position), position, run.partial_sums + box * bytes}, plan_.k_chunks,
                       bytes, boxes * bytes);
    }
  });
}

void Product::run_boxes(const Running& run, Int first, Int end, Int chunk, Worker& worker) const {
  const Int first_sum = part_start(grid_.sum.count(), plan_.k_chunks, chunk);
  const Int end_sum = part_start(grid_.sum.count(), plan_.k_chunks, chunk + 1);
  const Int c_bytes = views_.of[C].bytes;
  const auto end_of_strip = [&](Int box) {
    if (end_sum - first_sum == 1 || strip_boxes_ == 1) return box + 1;
    const Int in_column = box % column_boxes_;
    const Int to_end = std::min(strip_boxes_ - in_column % strip_boxes_, column_boxes_ - in_column);
    return std::min(end, box + to_end);
  };

  Int strip = first, strip_end = end_of_strip(first), index = first, sum = first_sum;
  Position position = grid_.result.at(index) + grid_.sum.at(sum);
  Prefetcher ahead;
  while (index < end && !worker.should_stop()) {
    const Position here = position;
    const Box& box = box_of(here);
    const bool is_first = sum == first_sum, is_last = sum + 1 == end_sum;
    OutputBox target{box, here, nullptr};
    if (run.partial_sums) {
      target.buffer = run.partial_sums + (chunk * grid_.result.count() + index) * c_bytes;
    } else if (plan_.packed[C]) {
      target.buffer = worker.scratch + buffers_ + (index - strip) * c_bytes;
    }
    const Epilogue& epilogue = is_first ? run.output.open(target, chunk == 0) : run.output.resume();
    const char* a = caches_[A].get(worker.scratch, here.id[A], box.source(A),
                                   run.a + here.offset[A], here.corner);
    const char* b = caches_[B].get(worker.scratch, here.id[B], box.source(B),
                                   run.b + here.offset[B], here.corner);

    if (++index == strip_end) {
      if (++sum == end_sum) sum = first_sum, strip = index, strip_end = end_of_strip(index);
      index = strip;
    }
    // Past the end too: a thread mostly takes the task that follows its last.
    if (index < grid_.result.count()) {
      position = grid_.result.at(index) + grid_.sum.at(sum);
      if (prefetches_) list_ahead(run, here, position, is_last, worker.scratch, ahead);
    }
    if (plan_.tables) {
      box.multiply(plan_, here.corner, a, b, run.output.sums(target), epilogue, ahead);
    } else {
      box.multiply(a, b, run.output.sums(target), epilogue, ahead);
    }
    if (is_last && !run.partial_sums) run.output.close(target);
  }
}

// What the box after this one reads, and the part of C that is written next.
void Product::list_ahead(const Running& run, const Position& position, const Position& next,
                         bool is_last, char* scratch, Prefetcher& ahead) const {
  for (int operand : {A, B}) {
    const PackCache& cache = caches_[operand];
    const Int id = next.id[operand], bytes = views_.of[operand].bytes;
    if (id == position.id[operand]) continue;
    if (!cache.holds(scratch, id)) {
      ahead.add((operand == A ? run.a : run.b) + next.offset[operand], box_of(next).runs(operand));
    } else if (cache.slots() * bytes > plan_.target->l2_bytes / 2) {
      ahead.add(cache.slot(scratch, id), bytes);
    }
  }
  if (plan_.packed[C] ? is_last && !run.partial_sums : next.offset[C] != position.offset[C]) {
    const Position& written = plan_.packed[C] ? position : next;
    ahead.add(run.c + written.offset[C], box_of(written).runs(C));
  }
}

std::string Product::describe() const {
  using std::to_string;
  return plan_.describe_kernel() +
         "\nwork items: " + to_string(grid_.result.count() * plan_.k_chunks) + " (" +
         to_string(grid_.result.count()) + " boxes of the result x " + to_string(plan_.k_chunks) +
         " partial sums)";
}

}  // namespace tilemul
