#include "run/product.h"

#include <cstdlib>

#include "base/convert.h"
#include "plan/boxes.h"
#include "plan/cost.h"
#include "threads/scratch.h"

namespace tilemul {
namespace {

Plan shared_among(Plan plan, int threads) {
  if (threads > 1) share_boxes(plan, threads);
  return plan;
}

// Boxes follow the largest operand through memory.
AxisList result_order(const Plan& plan, bool has_strips) {
  AxisList order;
  for (int i = 0; i < plan.axes.size(); ++i) {
    if (plan.axes[i].role != Role::k && plan.axes[i].tile < plan.axes[i].extent) order.push_back(i);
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

struct Product::Call {
  char *a, *b, *c, *partial_sums;
  Scalar beta;
  Epilogue first, fresh, later;  // on C as it was, on nothing, and on the sum so far
};

Product::Product(const Plan& plan, int threads, int inputs)
    : plan_(shared_among(plan, threads)),
      views_(plan_),
      has_strips_(needs_strips(plan_)),
      grid_(plan_, result_order(plan_, has_strips_)) {
  input_count = inputs;
  cycles = plan_.cycles;
  flops = plan_.flops();
  const bool is_one_box = grid_.result.count() * grid_.sum.count() == 1;
  prefetches_ = !is_one_box && prefetching_pays(plan_);
  for (int operand : {A, B, C}) {
    views_.prefetch[operand] = prefetches_ && plan_.footprint(operand).bytes >
                                                  static_cast<double>(plan_.target->l2_bytes) / 2;
  }
  boxes_.reserve(grid_.shapes());
  for (Int shape = 0; shape < grid_.shapes(); ++shape) {
    table_bytes += boxes_.emplace_back(plan_, views_, grid_.extents(plan_, shape)).table_bytes();
  }
  table_bytes += sizeof(Product);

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

Int Product::task_count(int threads) const {
  const Int items = grid_.result.count() * plan_.k_chunks;
  threads = threads_worth(cycles, threads);
  if (threads == 1) return 1;
  // Several tasks a thread make up for one that is slow to start, or shares its core.
  const Int worthwhile = static_cast<Int>(std::min(cycles / (threads * 10000.0), 32.0));
  const Int each = std::min(items / (threads * least_task_boxes_), worthwhile);
  return std::min(items, threads * std::max<Int>(each, 1));
}

void Product::run(const Arguments& arguments) const {
  if (plan_.no_output) return;
  alignas(16) char constant[16] = {};
  char* operands[2] = {constant, constant};
  if (!plan_.no_terms) {
    for (int i = 0; i < input_count; ++i) operands[i] = arguments.inputs[i];
    const DType type = plan_.types.format[plan_.swapped_operands ? A : B].type;
    if (input_count == 1) convert(DType::uint8, "\1", type, constant, 1);
  }
  const Scalar& alpha = plan_.no_terms ? kOne : arguments.alpha;
  Call call{operands[plan_.swapped_operands],
            operands[!plan_.swapped_operands],
            arguments.out,
            nullptr,
            arguments.beta,
            epilogue_of(plan_, alpha, arguments.beta),
            epilogue_of(plan_, alpha, kZero),
            epilogue_of(plan_, alpha, kOne)};

  if (input_count == 1)
    call.first.unit = call.fresh.unit = call.later.unit = !plan_.swapped_operands;

  const Int boxes = grid_.result.count(), items = boxes * plan_.k_chunks;
  if (items == 1 && grid_.sum.count() == 1 && scratch_bytes == 0) {
    Prefetcher nothing;
    return boxes_[0].multiply(call.a, call.b, call.c, call.first, nothing);
  }
  const Scratch partial_sums(partial_bytes_);
  call.partial_sums = partial_sums.data();
  const Int tasks = task_count(arguments.threads);
  const int threads = threads_worth(cycles, arguments.threads);
  parallel_for(tasks, threads, thread_bytes_, [&](Int task, Worker& worker) {
    for (const PackCache& cache : caches_) {
      if (worker.is_new) cache.clear(worker.scratch);
    }
    const Int end = part_start(items, tasks, task + 1);
    for (Int item = part_start(items, tasks, task); item < end;) {
      const Int chunk = item / boxes, box = item % boxes;
      const Int count = std::min(end - item, boxes - box);
      run_boxes(call, box, box + count, chunk, worker);
      item += count;
    }
  });
  if (plan_.k_chunks > 1) {
    const int adders = threads_worth(static_cast<double>(partial_bytes_) / 8, arguments.threads);
    parallel_for(boxes, adders, 0, [&](Int box, Worker&) { add_partial_sums(call, box); });
  }
}

void Product::run_boxes(const Call& call, Int first, Int end, Int chunk, Worker& worker) const {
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
  Spot spot = grid_.result.at(index) + grid_.sum.at(sum);
  Prefetcher ahead;
  while (index < end && !worker.should_stop()) {
    const Box& box = boxes_[spot.shape];
    const bool is_first = sum == first_sum, is_last = sum + 1 == end_sum;
    char* const out = call.c + spot.offset[C];
    char* buffer = nullptr;
    if (call.partial_sums) {
      buffer = call.partial_sums + (chunk * grid_.result.count() + index) * c_bytes;
    } else if (plan_.packed[C]) {
      buffer = worker.scratch + buffers_ + (index - strip) * c_bytes;
    }
    const bool applies_beta = is_first && chunk == 0 && box.begin(out, buffer, call.beta);
    const Epilogue& epilogue = applies_beta ? call.first : is_first ? call.fresh : call.later;
    const char* a =
        caches_[A].get(worker.scratch, spot.id[A], box.transfers[A], call.a + spot.offset[A]);
    const char* b =
        caches_[B].get(worker.scratch, spot.id[B], box.transfers[B], call.b + spot.offset[B]);

    if (++index == strip_end) {
      if (++sum == end_sum) sum = first_sum, strip = index, strip_end = end_of_strip(index);
      index = strip;
    }
    if (index < end) {
      const Spot next = grid_.result.at(index) + grid_.sum.at(sum);
      if (prefetches_) list_ahead(call, spot, next, is_last, worker.scratch, ahead);
      spot = next;
    }
    box.multiply(a, b, buffer ? buffer : out, epilogue, ahead);
    if (is_last && !call.partial_sums) box.end(out, buffer, call.beta);
  }
}

// What the box after this one reads, and the part of C that is written next.
void Product::list_ahead(const Call& call, const Spot& spot, const Spot& next, bool is_last,
                         char* scratch, Prefetcher& ahead) const {
  for (int operand : {A, B}) {
    const PackCache& cache = caches_[operand];
    const Int id = next.id[operand], bytes = views_.of[operand].bytes;
    if (id == spot.id[operand]) continue;
    if (!cache.holds(scratch, id)) {
      ahead.add((operand == A ? call.a : call.b) + next.offset[operand],
                boxes_[next.shape].runs[operand]);
    } else if (cache.slots() * bytes > plan_.target->l2_bytes / 2) {
      ahead.add(cache.slot(scratch, id), bytes);
    }
  }
  if (plan_.packed[C] ? is_last && !call.partial_sums : next.offset[C] != spot.offset[C]) {
    const Spot& written = plan_.packed[C] ? spot : next;
    ahead.add(call.c + written.offset[C], boxes_[written.shape].runs[C]);
  }
}

void Product::add_partial_sums(const Call& call, Int box) const {
  const Int bytes = views_.of[C].bytes;
  char* const total = call.partial_sums + box * bytes;
  for (Int chunk = 1; chunk < plan_.k_chunks; ++chunk) {
    plan_.kernels().add(total, total + chunk * grid_.result.count() * bytes, bytes);
  }
  const Spot spot = grid_.result.at(box);
  boxes_[spot.shape].end(call.c + spot.offset[C], total, call.beta);
}

std::string Product::describe() const {
  using std::to_string;
  return plan_.describe_kernel() +
         "\nwork items: " + to_string(grid_.result.count() * plan_.k_chunks) + " (" +
         to_string(grid_.result.count()) + " boxes of the result x " + to_string(plan_.k_chunks) +
         " partial sums)";
}

}  // namespace tilemul
