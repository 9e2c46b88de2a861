#include "sparse/pairs.h"

#include <stdexcept>
#include <utility>

#include "base/float_mode.h"
#include "plan/cost/plan_cost.h"
#include "run/work.h"

namespace tilemul {
namespace {

constexpr int kColumnAxis = 0, kRowAxis = 1, kDepthAxis = 2;
constexpr Int kMaxPairsPerCall = 64;
constexpr Int kDepthPerCall = 256;  // with more, the blocks of one call outgrow L1 and L2
constexpr Int kNone = -1;

}  // namespace

// Sums some blocks of one block row of the result.
class PairProduct::RowSum {
 public:
  RowSum(const PairProduct& op, const Arguments& arguments, Worker& worker)
      : op_(op),
        stored_(op.index_->rows(false)),
        left_(op.problem_.factors[A].rows()),
        right_(op.problem_.factors[B].rows()),
        output_(op.plan_, arguments, op.input_count),
        values_(arguments.inputs),
        scratch_(worker.scratch),
        pairs_(reinterpret_cast<Pair*>(scratch_ + op.pair_list_)),
        heads_(reinterpret_cast<Int*>(scratch_ + op.heads_)),
        slots_(reinterpret_cast<std::uint32_t*>(scratch_ + op.slots_)) {
    for (int operand : {A, B}) {
      if (worker.is_new || !op.keeps_[operand]) op.caches_[operand].clear(scratch_);
      bases_[operand] = op.plan_.packed[operand] ? scratch_ : values_[operand];
    }
  }

  // For the result's blocks from `first` to `end`. Each list is in the order of the inner index.
  void list_pairs(Int row, Int first, Int end) {
    row_ = row, first_ = first, end_ = end;
    const std::uint32_t count = static_cast<std::uint32_t>(end - first);
    for (std::uint32_t i = 0; i < count; ++i) slots_[stored_.columns[first + i]] = i, heads_[i] = kNone;
    const Int from = left_.starts[row], to = left_.starts[row + 1];
    const bool ends_ragged = to > from && op_.depth_.size_of_block(left_.columns[to - 1]) < op_.depth_.block;
    ragged_block_ = ends_ragged ? left_.block(to - 1) : kNone;
    Int listed = 0;
    for (Int entry = to - 1; entry >= from; --entry) {
      const Int inner = left_.columns[entry], block = left_.block(entry);
      for (Int e = right_.starts[inner], last = right_.starts[inner + 1]; e < last; ++e) {
        // A slot is never cleared, so it counts only if it leads back to its column.
        const Int column = right_.columns[e];
        const std::uint32_t slot = slots_[column];
        if (slot >= count || stored_.columns[first + slot] != column) continue;
        pairs_[listed] = {{block, right_.block(e)}, heads_[slot]};
        heads_[slot] = listed++;
      }
    }
  }

  void sum(Int block, Int down, Int across) {
    const int row_kind = op_.rows_.kind(row_, down);
    const int column_kind = op_.columns_.kind(stored_.columns[block], across);
    if (row_kind < 0 || column_kind < 0) return;
    const Axes& axes = op_.plan_.axes;
    const Box* box = &op_.box_of(row_kind, column_kind, 0);
    position_.offset[C] = block * op_.problem_.value_strides[C][0] +
                          down * op_.rows_.full * axes[kRowAxis].stride[C] +
                          across * op_.columns_.full * axes[kColumnAxis].stride[C];
    const OutputBox target{*box, position_, op_.plan_.packed[C] ? scratch_ + op_.buffer_ : nullptr};
    const Epilogue* epilogue = &output_.open(target, true);
    Int count = 0;
    const auto multiply = [&] {
      box->multiply(bases_[A], bases_[B], output_.sums(target), segments_, count, *epilogue, ahead_);
      epilogue = &output_.resume(), count = 0;
    };
    if (op_.prefetch_bytes_ && block + 1 < end_) fetch_ahead(block + 1);

    const Pieces& depth = op_.depth_;
    for (Int deep = 0; deep < depth.per_block; ++deep) {
      const Int within[] = {down * op_.rows_.full * axes[kRowAxis].stride[A] +
                                deep * depth.full * axes[kDepthAxis].stride[A],
                            across * op_.columns_.full * axes[kColumnAxis].stride[B] +
                                deep * depth.full * axes[kDepthAxis].stride[B]};
      const Int pieces[] = {down * depth.per_block + deep, across * depth.per_block + deep};
      for (Int i = heads_[block - first_]; i != kNone; i = pairs_[i].next) {
        const Pair& pair = pairs_[i];
        const int kind = depth.kind(pair.blocks[A] == ragged_block_ ? op_.last_inner_ : 0, deep);
        if (kind < 0) continue;
        const Box* const wanted = &op_.box_of(row_kind, column_kind, kind);
        if (count > 0 && (wanted != box || count == op_.pairs_per_call_)) multiply();
        box = wanted;
        segments_[count++] = {place(A, *box, pair, within[A], pieces[A]),
                              place(B, *box, pair, within[B], pieces[B])};
      }
    }
    if (count > 0 || epilogue != &output_.resume()) multiply();
    output_.close(target);
  }

 private:
  // Of a piece of one of the pair's blocks, as the kernel reads it.
  Int place(int operand, const Box& box, const Pair& pair, Int within, Int piece) {
    const Int block = pair.blocks[operand];
    const Int offset = block * op_.problem_.value_strides[operand][0] + within;
    if (!op_.plan_.packed[operand]) return offset;
    const Int id = op_.keeps_[operand] ? block * op_.pieces_of(operand) + piece : packs_[operand]++;
    return op_.caches_[operand].get(scratch_, id, box.source(operand), values_[operand] + offset) -
           scratch_;
  }

  // A's block row stays in the cache, but B's blocks come from all over.
  void fetch_ahead(Int block) {
    for (Int i = heads_[block - first_]; i != kNone; i = pairs_[i].next) {
      ahead_.add(values_[B] + pairs_[i].blocks[B] * op_.problem_.value_strides[B][0],
                 op_.prefetch_bytes_);
    }
  }

  const PairProduct& op_;
  const BlockIndex::Rows &stored_, &left_, &right_;
  const Output output_;
  char* const* const values_;
  char* const scratch_;
  Pair* const pairs_;
  Int* const heads_;            // of each block's list
  std::uint32_t* const slots_;  // by block column: which of the blocks lies there
  const char* bases_[2];        // what the segments count from
  Int packs_[2] = {};           // number the pieces that are packed for one use
  Int row_ = 0, first_ = 0, end_ = 0;
  Int ragged_block_ = kNone;  // of A's block row, if the matrix cuts it short
  Position position_;
  Segment segments_[kMaxPairsPerCall];
  Prefetcher ahead_;
};

PairProduct::PairProduct(std::shared_ptr<const BlockIndex> index, const PairsProblem& problem)
    : index_(std::move(index)),
      problem_(problem),
      rows_(problem.factors[A].side(0)),
      columns_(problem.factors[B].side(1)),
      depth_(problem.factors[A].side(1)),
      last_inner_(depth_.blocks() - 1),
      plan_(plan_block()) {
  check_inner_sides(problem.factors[A], problem.factors[B]);
  for (int axis : {0, 1}) {
    const Side made = axis ? columns_ : rows_, given = index_->side(axis);
    if (made.size != given.size || made.block != given.block) {
      throw std::invalid_argument("the result's sides are not those of the factors");
    }
  }
  input_count = 2;
  if (depth_.extents.size() == 0) depth_.extents.push_back(1);  // an empty sum needs a box too
  count_pairs();
  const Views views(plan_);
  for (Int rows : rows_.extents) {
    for (Int columns : columns_.extents) {
      for (Int depth : depth_.extents) {
        table_bytes += boxes_.emplace_back(plan_, views, Extents{columns, rows, depth}).table_bytes();
      }
    }
  }
  table_bytes += sizeof(PairProduct) + problem.factors[A].index->bytes() + problem.factors[B].index->bytes();
  lay_out_scratch(views);

  const double per_pair = static_cast<double>(pieces_of(C) * depth_.per_block);
  const double kernel = kernel_cycles(plan_, plan_.box(), depth_.full, plan_.tile_rows, plan_.tile_columns);
  flops = plan_.flops() * per_pair * static_cast<double>(pairs_);
  cycles = (20 + kernel) * per_pair * static_cast<double>(pairs_) +
           static_cast<double>(index_->count() * pieces_of(C)) * (40 + double(rows_.full * columns_.full) / 4);
  const Footprint block = plan_.footprint(B);
  const bool is_one_run = static_cast<double>(block.run_bytes) == block.bytes &&
                          plan_.axes[kColumnAxis].stride[B] >= 0 && plan_.axes[kDepthAxis].stride[B] >= 0;
  if (is_one_run && pieces_of(B) == 1 && rows_.full >= 8 &&
      block.run_bytes * problem.factors[B].index->count() > plan_.target->l2_bytes) {
    prefetch_bytes_ = block.run_bytes;
  }
}

Plan PairProduct::plan_block() const {
  const InFloatMode standard;
  Problem block;
  block.types = problem_.types;
  Plan plan(block, isa());
  plan.lane_axes = 1;
  const auto stride = [&](int operand, int axis) {
    const bool transposed = operand != C && problem_.factors[operand].transposed;
    return problem_.value_strides[operand][1 + (axis ^ transposed)];
  };
  plan.axes = {{columns_.full, {0, stride(B, 1), stride(C, 1)}, columns_.full, Role::n, kColumnTag},
               {rows_.full, {stride(A, 0), 0, stride(C, 0)}, rows_.full, Role::m, kRowTag},
               {depth_.full, {stride(A, 1), stride(B, 0), 0}, depth_.full, Role::k, kDepthTag}};
  for (int operand : {A, B, C}) plan.packed[operand] = plan.must_pack(operand) || plan.is_widened(operand);
  choose_tile(plan, plan.box(), depth_.full);
  return plan;
}

void PairProduct::count_pairs() {
  const BlockIndex::Rows &left = problem_.factors[A].rows(), &right = problem_.factors[B].rows();
  const NarrowInts& starts = index_->rows(false).starts;
  for (Int row = 0, height = rows_.blocks(); row < height; ++row) {
    const Int blocks = starts[row + 1] - starts[row];
    Int pairs = 0;
    for (Int entry = left.starts[row]; entry < left.starts[row + 1]; ++entry) {
      const Int inner = left.columns[entry];
      pairs += std::min(right.starts[inner + 1] - right.starts[inner], blocks);
    }
    pairs_ += pairs;
    most_pairs_ = std::max(most_pairs_, pairs), most_blocks_ = std::max(most_blocks_, blocks);
  }
}

void PairProduct::lay_out_scratch(const Views& views) {
  pairs_per_call_ = std::clamp<Int>(kDepthPerCall / depth_.full, 1, kMaxPairsPerCall);
  for (int operand : {A, B}) {
    const Int bytes = views.of[operand].bytes;
    const Int pieces = std::max<Int>(problem_.factors[operand].index->count() * pieces_of(operand), 1);
    keeps_[operand] = pieces <= PackCache::slots_within_budget(bytes);
    caches_[operand] = PackCache(bytes, keeps_[operand] ? pieces : pairs_per_call_, scratch_bytes);
  }
  const auto take = [&](Int bytes) { return std::exchange(scratch_bytes, scratch_bytes + round_up(bytes, 64)); };
  buffer_ = take(views.of[C].bytes);
  pair_list_ = take(most_pairs_ * sizeof(Pair));
  heads_ = take(most_blocks_ * sizeof(Int));
  slots_ = take(columns_.blocks() * sizeof(std::uint32_t));
}

void PairProduct::run(const Arguments& arguments) const {
  const BlockIndex::Rows& stored = index_->rows(false);
  const Int per_block = pieces_of(C);
  const Work products{index_->count() * per_block, cycles, 16};
  products.share(arguments.threads, scratch_bytes, [&](Int first, Int end, Worker& worker) {
    RowSum sums(*this, arguments, worker);
    Int block = first / per_block, down = first % per_block / columns_.per_block;
    Int across = first % columns_.per_block;
    const Int end_block = ceil_div(end, per_block);
    for (Int item = first, row = stored.row_of(block), listed = block; item < end; ++item) {
      if (worker.should_stop()) return;
      if (block == listed) {
        while (stored.starts[row + 1] <= block) ++row;
        sums.list_pairs(row, block, listed = std::min(stored.starts[row + 1], end_block));
      }
      sums.sum(block, down, across);
      if (++across == columns_.per_block) across = 0, ++down;
      if (down == rows_.per_block) down = 0, ++block;
    }
  });
  clear_overhang(*index_, arguments.out, problem_.value_strides[C], size_of(plan_.types.format[C].type));
}

std::string PairProduct::describe() const {
  return plan_.describe_kernel() + "\nwork items: " + std::to_string(index_->count() * pieces_of(C));
}

}  // namespace tilemul
