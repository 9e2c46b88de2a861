#include "sparse/apply.h"

#include "plan/boxes.h"
#include "threads/scratch.h"

namespace tilemul {
namespace {

constexpr Int kMaxSegments = 128;
constexpr Int kShares = 128;  // no stretch is much more than this fraction of the work

// At the start of a thread's scratch.
struct Progress {
  Int free_box;  // whose x is in the cache
  Int x_pieces;  // that are
  Int packs;     // numbers the boxes that are packed for one use
};

AxisList free_axes(const Plan& plan) {
  AxisList list;
  for (int i = 0; i < plan.axes.size(); ++i) {
    if (!plan.axes[i].tag) list.push_back(i);
  }
  return list;
}

}  // namespace

struct SparseApply::Call {
  char *values, *x, *out, *partial_sums;
  const double* gate;
  Scalar beta;
  Epilogue first, fresh, later;
};

SparseApply::SparseApply(std::shared_ptr<const BlockIndex> index, const SparseProblem& problem)
    : index_(std::move(index)),
      stored_(index_->rows(problem.transposed)),
      rows_(index_->side(problem.transposed)),
      columns_(index_->side(!problem.transposed)),
      gated_(problem.gated),
      block_stride_(problem.value_strides[0]),
      plan_(plan_apply(*index_, problem, isa())),
      grid_(plan_, free_axes(plan_)),
      row_axis_(plan_.axes[tagged_axis(plan_, kRowTag)]),
      column_axis_(plan_.axes[tagged_axis(plan_, kColumnTag)]) {
  input_count = 2 + gated_;
  cycles = plan_.cycles;
  flops =
      plan_.flops() * static_cast<double>(index_->count() * rows_.per_block * columns_.per_block);
  if (plan_.no_output) return;
  list_stretches();
  plan_.packed[C] |= partials_ > 0;

  lists_blocks_ = !plan_.packed[plan_.w()] && (plan_.keeps_x || !plan_.packed[plan_.x()]) &&
                  rows_.per_block * columns_.per_block == 1;

  Views views(plan_);
  const int w = plan_.w();
  const Footprint block = plan_.footprint(w);
  const bool is_one_run = static_cast<double>(block.run_bytes) == block.bytes &&
                          row_axis_.stride[w] >= 0 && column_axis_.stride[w] >= 0;
  if (is_one_run && rows_.per_block * columns_.per_block == 1 && plan_.kernel == Kernel::outer &&
      plan_.box().rows >= 4 && block.run_bytes * index_->count() > plan_.target->l2_bytes) {
    prefetch_bytes_ = block.run_bytes;
  }

  for (Int shape = 0; shape < grid_.shapes(); ++shape) {
    Extents extents = grid_.extents(plan_, shape);
    for (Int rows : rows_.extents) {
      for (Int columns : columns_.extents) {
        extents[tagged_axis(plan_, kRowTag)] = rows;
        extents[tagged_axis(plan_, kColumnTag)] = columns;
        table_bytes += boxes_.emplace_back(plan_, views, extents).table_bytes();
      }
    }
  }
  table_bytes += sizeof(SparseApply) + bytes_of(stretches_) + index_->bytes();

  w_bytes_ = views.of[w].bytes, c_bytes_ = views.of[C].bytes;
  thread_bytes_ = round_up(sizeof(Progress), 64);
  w_cache_ = PackCache(w_bytes_, plan_.blocks_per_call, thread_bytes_);
  const Int x_pieces = std::max<Int>(columns_.blocks() * columns_.per_block, 1);
  x_cache_ = PackCache(views.of[plan_.x()].bytes, plan_.keeps_x ? x_pieces : plan_.blocks_per_call,
                       thread_bytes_);
  buffer_ = thread_bytes_;
  thread_bytes_ += c_bytes_;
  partial_bytes_ = partials_ * grid_.result.count() * c_bytes_;
  scratch_bytes = thread_bytes_ + partial_bytes_;
}

void SparseApply::list_stretches() {
  // Cuts depend on the problem alone, as they fix the order of the sums.
  Plan buffered = plan_;
  buffered.packed[C] = true;
  const Int boxes = grid_.result.count() * rows_.per_block, blocks = index_->count();
  const Int shares = std::min({kShares, kPartialBytes / view_of(buffered, C).bytes / 2,
                               static_cast<Int>(std::min(cycles, 1e9) / 12000)}) /
                     boxes;
  const Int typical = blocks / std::max<Int>(rows_.blocks(), 1);
  Int longest = shares > 1 ? ceil_div(blocks, shares) : INT64_MAX / 4;
  if (rows_.blocks() * boxes >= kShares / 2) longest = std::max(longest, 2 * typical);
  longest = std::max(longest, plan_.blocks_per_call);

  Int work = 0;
  for (Int row = 0; row < rows_.blocks(); ++row) {
    const Int first = stored_.starts[row], count = stored_.starts[row + 1] - first;
    const Int parts = count > 2 * longest ? ceil_div(count, longest) : 1;
    for (Int piece = 0; piece < rows_.per_block && rows_.kind(row, piece) >= 0; ++piece) {
      if (parts > 1) cut_rows_.push_back(static_cast<Int>(stretches_.size()));
      for (Int part = 0; part < parts; ++part) {
        const Int from = part_start(count, parts, part), to = part_start(count, parts, part + 1);
        stretches_.push_back(
            {row, piece, first + from, first + to, parts > 1 ? partials_++ : -1, work});
        work += to - from + 1;
      }
    }
  }
  stretches_.push_back({-1, 0, 0, 0, -1, work});
}

void SparseApply::run(const Arguments& arguments) const {
  if (plan_.no_output) return;
  const Scratch partial_sums(partial_bytes_);
  const Call call{arguments.inputs[0],
                  arguments.inputs[1],
                  arguments.out,
                  partial_sums.data(),
                  gated_ ? reinterpret_cast<const double*>(arguments.inputs[2]) : nullptr,
                  arguments.beta,
                  epilogue_of(plan_, arguments.alpha, arguments.beta),
                  epilogue_of(plan_, arguments.alpha, kZero),
                  epilogue_of(plan_, arguments.alpha, kOne)};

  // Tasks are equal lengths of the work, counted in blocks, over all boxes of x.
  const Int free_boxes = grid_.result.count(), work = stretches_.back().work_before;
  const int threads = threads_worth(cycles, arguments.threads);
  const Int each =
      std::clamp<Int>(static_cast<Int>(std::min(cycles, 1e12) / threads / 10000), 1, 16);
  const Int tasks = threads == 1 ? 1 : threads * each;
  parallel_for(tasks, threads, thread_bytes_, [&](Int task, Worker& worker) {
    Progress& progress = *reinterpret_cast<Progress*>(worker.scratch);
    if (worker.is_new) progress = {-1, 0, 0}, w_cache_.clear(worker.scratch);
    const Int first = part_start(free_boxes * work, tasks, task);
    const Int end = part_start(free_boxes * work, tasks, task + 1);
    for (Int free_box = first / work; free_box * work < end; ++free_box) {
      if (progress.free_box != free_box)
        x_cache_.clear(worker.scratch), progress.free_box = free_box, progress.x_pieces = 0;
      const Spot spot = grid_.result.at(free_box);
      const Int before = free_box * work;
      auto stretch =
          std::partition_point(stretches_.begin(), stretches_.end(),
                               [&](const Stretch& s) { return before + s.work_before < first; });
      for (; stretch->row >= 0 && before + stretch->work_before < end; ++stretch) {
        if (worker.should_stop()) return;
        run_stretch(call, free_box, spot, *stretch, worker);
      }
    }
  });
  for (Int box = 0; box < free_boxes && partials_ > 0; ++box) add_partial_sums(call, box);
}

char* SparseApply::out_of(const Call& call, const Spot& spot, const Stretch& stretch) const {
  return call.out + spot.offset[C] + rows_.start(stretch.row, stretch.piece) * row_axis_.stride[C];
}

void SparseApply::run_stretch(const Call& call, Int free_box, const Spot& spot,
                              const Stretch& stretch, Worker& worker) const {
  const int w = plan_.w(), x = plan_.x(), row_kind = rows_.kind(stretch.row, stretch.piece);
  char* const scratch = worker.scratch;
  Progress& progress = *reinterpret_cast<Progress*>(scratch);
  char* const out = out_of(call, spot, stretch);
  char* buffer = plan_.packed[C] ? scratch + buffer_ : nullptr;
  if (stretch.partial >= 0) {
    buffer = call.partial_sums + (free_box * partials_ + stretch.partial) * c_bytes_;
  }
  const Box* box = &box_of(spot.shape, row_kind, 0);
  const bool opens_row = stretch.first == stored_.starts[stretch.row];
  const bool applies_beta = opens_row && box->begin(out, buffer, call.beta);
  const Epilogue* epilogue = applies_beta ? &call.first : &call.fresh;

  const BlockIndex::Entry* const entries = stored_.entries.data();
  char* const bases[2] = {plan_.packed[w] ? scratch : call.values,
                          plan_.packed[x] ? scratch : call.x};
  Segment segments[kMaxSegments];
  Int count = 0;
  Prefetcher ahead;
  const auto flush = [&](Int next_entry) {
    const Int last = prefetch_bytes_ ? std::min(next_entry + count, index_->count()) : 0;
    for (Int e = next_entry; e < last; ++e) {
      const Int block = entries[e].block;
      if (!call.gate || call.gate[block] != 0)
        ahead.add(call.values + block * block_stride_, prefetch_bytes_);
    }
    box->multiply(bases[w], bases[x], buffer ? buffer : out, segments, count, *epilogue, ahead);
    epilogue = &call.later, count = 0;
  };

  // Calls of equal length.
  const Int length = stretch.end - stretch.first;
  const Int per_call = length <= plan_.blocks_per_call
                           ? length
                           : ceil_div(length, ceil_div(length, plan_.blocks_per_call));
  const Int x_step = columns_.block * column_axis_.stride[x];
  for (Int piece = 0; piece < columns_.per_block; ++piece) {
    char* const values = call.values + stretch.piece * rows_.tile * row_axis_.stride[w] +
                         piece * columns_.tile * column_axis_.stride[w];
    char* const dense = call.x + spot.offset[x] + piece * columns_.tile * column_axis_.stride[x];
    const Int last_column = columns_.blocks() - 1;
    const int kinds[2] = {columns_.kind(0, piece), columns_.kind(last_column, piece)};
    int kind = -1;
    Int e = stretch.first;
    if (lists_blocks_) {
      // Nothing to decide block by block, but for a ragged last column.
      const Int end = stretch.end - (length > 0 && kinds[1] != 0 &&
                                     entries[stretch.end - 1].column == last_column);
      const Int x_bytes = plan_.packed[x] ? x_cache_.box_bytes() : x_step;
      const Int x_origin = (plan_.packed[x] ? x_cache_.slot(scratch, 0) : dense) - bases[1];
      for (; e < end; flush(e)) {
        if (e > stretch.first && worker.should_stop()) return;
        const Int listed = std::min(per_call, end - e), w_bytes = block_stride_;
        for (Int i = 0; i < listed; ++i) {
          const Int w_offset = entries[e + i].block * w_bytes,
                    x_offset = x_origin + entries[e + i].column * x_bytes;
          segments[i] = w == A ? Segment{w_offset, x_offset} : Segment{x_offset, w_offset};
        }
        for (Int i = 0; i < listed && plan_.packed[x] && progress.x_pieces < x_cache_.slots();
             ++i) {
          const Int column = entries[e + i].column;
          if (x_cache_.holds(scratch, column)) continue;
          x_cache_.get(scratch, column, box->transfers[x], dense + column * x_step),
              ++progress.x_pieces;
        }
        count = listed, e += listed;
      }
    }
    for (; e < stretch.end; ++e) {
      const auto [column, block] = entries[e];
      const int wanted = kinds[column == last_column];
      if (wanted < 0 || (call.gate && call.gate[block] == 0)) continue;
      if (wanted != kind || count == per_call) {
        if (count == per_call && worker.should_stop()) return;
        if (count > 0) flush(e);
        kind = wanted, box = &box_of(spot.shape, row_kind, kind);
      }
      const Int use = progress.packs++;
      char* const in_w =
          w_cache_.get(scratch, use, box->transfers[w], values + block * block_stride_);
      if (call.gate && call.gate[block] != 1)
        plan_.kernels().scale(in_w, call.gate[block], w_bytes_);
      const Int id = plan_.keeps_x ? column * columns_.per_block + piece : use;
      char* const in_x = x_cache_.get(scratch, id, box->transfers[x], dense + column * x_step);
      const Int w_offset = in_w - bases[0], x_offset = in_x - bases[1];
      segments[count++] = w == A ? Segment{w_offset, x_offset} : Segment{x_offset, w_offset};
    }
    if (count > 0) flush(stretch.end);
  }
  if (epilogue != &call.later) flush(stretch.end);
  if (stretch.partial < 0) box->end(out, buffer, call.beta);
}

void SparseApply::add_partial_sums(const Call& call, Int free_box) const {
  const Spot spot = grid_.result.at(free_box);
  for (Int first : cut_rows_) {
    const Stretch& head = stretches_[first];
    char* const total = call.partial_sums + (free_box * partials_ + head.partial) * c_bytes_;
    for (Int i = 1;
         stretches_[first + i].row == head.row && stretches_[first + i].piece == head.piece; ++i) {
      plan_.kernels().add(total, total + i * c_bytes_, c_bytes_);
    }
    box_of(spot.shape, rows_.kind(head.row, head.piece), 0)
        .end(out_of(call, spot, head), total, call.beta);
  }
}

std::string SparseApply::describe() const {
  Int longest = 0;
  for (std::size_t i = 1; i < stretches_.size(); ++i) {
    longest = std::max(longest, stretches_[i].end - stretches_[i].first);
  }
  if (!stretches_.empty()) longest = std::max(longest, stretches_[0].end - stretches_[0].first);
  const Int items = plan_.no_output ? 0 : grid_.result.count() * (Int(stretches_.size()) - 1);
  return plan_.describe_kernel() + "\nwork items: " + std::to_string(items) + " (of at most " +
         std::to_string(longest) + " of the " + std::to_string(index_->count()) + " stored blocks)";
}

}  // namespace tilemul
