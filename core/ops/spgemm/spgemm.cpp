// SpGEMM's numeric phase on the dense micro-kernels. The block products that add to one block of
// the result are the segments of its sum.
#include <utility>

#include "operand/pack_cache.h"
#include "ops/gemm/output_block.h"
#include "ops/gemm/sub_block_kernels.h"
#include "ops/spgemm/block_products.h"
#include "plan/cost/kernel_cost.h"
#include "plan/sparse/block_plans.h"
#include "threads/work.h"

namespace tilemul {
namespace {

using namespace sparse_costs;

constexpr Int kMaxProductsPerCall = 64;
constexpr Int kNone = -1;  // ends a list of block products

class Spgemm : public Operation {
 public:
  Spgemm(std::shared_ptr<const BlockIndex> index, const SpgemmProblem& problem)
      : index_(std::move(index)),
        problem_(problem),
        rows_(problem.factors[A].side(0)),
        columns_(problem.factors[B].side(1)),
        depth_(problem.factors[A].side(1)),
        plan_(plan_block()),
        kernels_(rows_, columns_) {
    const ProductCounts counts = count_products(problem, *index_);
    input_count = 2;
    // An empty sum needs a macro-kernel too, to apply beta.
    if (depth_.extents.empty()) depth_.extents.push_back(1);
    const Views views(plan_);
    for (Int depth : depth_.extents) table_bytes += kernels_.add_shape(plan_, views, {0, 0, depth});
    table_bytes += sizeof(Spgemm) + problem.index_bytes();
    lay_out_scratch(views, counts);

    const double per_product = double(sub_blocks_of(C) * depth_.per_block);
    const double kernel =
        kernel_cycles(plan_, plan_.cache_block(), depth_.full, plan_.mr, plan_.nr);
    flops = plan_.flops() * per_product * double(counts.all);
    cycles = (kPerBlockProduct + kernel) * per_product * double(counts.all) +
             double(index_->count() * sub_blocks_of(C)) *
                 (kPerResultBlock + kPerResultElement * double(rows_.full * columns_.full));
    for (int operand : {B, C}) {
      const Int count = operand == C ? index_->count() : problem.factors[B].index->count();
      if (sub_blocks_of(operand) == 1 && rows_.full >= kLeastSpgemmRowsToPrefetch)
        prefetch_bytes_[operand] = block_bytes_to_prefetch(plan_, operand, count);
    }
  }

  void run(const Arguments& arguments) const override;

  std::string describe() const override {
    return plan_.describe_kernel() +
           "\nwork items: " + std::to_string(index_->count() * sub_blocks_of(C));
  }

 private:
  // Each block of the result has a linked list of these.
  struct BlockProduct {
    Int positions[2];  // among the values of A and of B
    Int inner, next;   // A's block column, and the next in the list
  };
  class RowSum;

  Plan plan_block() const {
    BlockStrides strides;
    for (int operand : {A, B, C}) {
      for (int axis : {0, 1}) strides[operand][axis] = problem_.stride(operand, axis);
    }
    return plan_spgemm(problem_.types, rows_, columns_, depth_, strides, isa());
  }

  void lay_out_scratch(const Views& views, const ProductCounts& counts) {
    products_per_call_ =
        std::clamp<Int>(kSpgemmCallBytes / (depth_.full * columns_.full * plan_.element_bytes()), 1,
                        kMaxProductsPerCall);
    for (int operand : {A, B}) {
      const Int bytes = views.of[operand].bytes;
      const Int sub_blocks =
          std::max<Int>(problem_.factors[operand].index->count() * sub_blocks_of(operand), 1);
      keeps_[operand] = sub_blocks <= pack_cache_slots(bytes);
      caches_[operand] =
          PackCache(bytes, keeps_[operand] ? sub_blocks : products_per_call_, scratch_bytes);
    }
    const auto take = [&](Int bytes) {
      return std::exchange(scratch_bytes, scratch_bytes + round_up(bytes, 64));
    };
    buffer_ = take(views.of[C].bytes);
    product_list_ = take(counts.most_in_a_row * sizeof(BlockProduct));
    heads_ = take(counts.longest_row * sizeof(Int));
    slots_ = take(ProductFinder::scratch_bytes(*index_));
  }

  Int sub_blocks_of(int operand) const {  // in one of its blocks
    return (operand == B ? depth_ : rows_).per_block * (operand == A ? depth_ : columns_).per_block;
  }

  std::shared_ptr<const BlockIndex> index_;
  SpgemmProblem problem_;
  SubBlocks rows_, columns_, depth_;
  Plan plan_;
  SubBlockKernels kernels_;  // a shape for each kind of depth
  PackCache caches_[2];
  bool keeps_[2] = {};  // whether all of a factor's packed sub-blocks fit its cache
  Int products_per_call_ = 1, prefetch_bytes_[3] = {};
  Int buffer_ = 0, product_list_ = 0, heads_ = 0, slots_ = 0;  // offsets in the scratch
};

// Sums some blocks of one block row of the result.
class Spgemm::RowSum {
 public:
  RowSum(const Spgemm& op, const Arguments& arguments, Worker& worker)
      : op_(op),
        stored_(op.index_->rows(false)),
        finder_(*op.index_, op.problem_, worker.scratch + op.slots_),
        output_(op.plan_, arguments, op.input_count),
        values_(arguments.inputs),
        result_(arguments.out),
        scratch_(worker.scratch),
        products_(reinterpret_cast<BlockProduct*>(scratch_ + op.product_list_)),
        heads_(reinterpret_cast<Int*>(scratch_ + op.heads_)) {
    for (int operand : {A, B}) {
      if (worker.is_new || !op.keeps_[operand]) op.caches_[operand].clear(scratch_);
      bases_[operand] = op.plan_.packed[operand] ? scratch_ : values_[operand];
    }
  }

  // Lists the products for the result's entries from `first` to `end`, in the order of A's columns.
  void list_products(Int row, Int first, Int end) {
    row_ = row, first_ = first, end_ = end;
    std::fill_n(heads_, end - first, kNone);
    Int listed = 0, inner = 0;
    finder_.each_product(
        row, first, end, [&](Int inner_block) { inner = inner_block; },
        [&](Int a, Int b, Int slot) {
          products_[listed] = {{a, b}, inner, heads_[slot]};
          heads_[slot] = listed++;
        });
  }

  // Sums one sub-block of a listed block, which lies so far `down` and `across` within it.
  void sum(Int block, Int down, Int across) {
    const int row_kind = op_.rows_.kind(row_, down);
    const int column_kind = op_.columns_.kind(stored_.columns[block], across);
    if (row_kind < 0 || column_kind < 0) return;
    const Axes& axes = op_.plan_.axes;
    const MacroKernel* kernel = &op_.kernels_.of(0, row_kind, column_kind);
    position_.offset[C] = stored_.position(block) * op_.problem_.value_strides[C][0] +
                          down * op_.rows_.full * axes[kRowAxis].stride[C] +
                          across * op_.columns_.full * axes[kColumnAxis].stride[C];
    const OutputBlock target{*kernel, position_,
                             op_.plan_.packed[C] ? scratch_ + op_.buffer_ : nullptr};
    const Epilogue* epilogue = &output_.open(target, true);
    Int count = 0;
    const auto multiply = [&] {
      kernel->multiply(bases_[A], bases_[B], output_.sums(target), segments_, count, *epilogue,
                       prefetcher_);
      epilogue = &output_.resume(), count = 0;
    };
    if (block + 1 < end_) prefetch_ahead(block + 1);

    const SubBlocks& depth = op_.depth_;
    for (Int deep = 0; deep < depth.per_block; ++deep) {
      const Int within[] = {down * op_.rows_.full * axes[kRowAxis].stride[A] +
                                deep * depth.full * axes[kDepthAxis].stride[A],
                            across * op_.columns_.full * axes[kColumnAxis].stride[B] +
                                deep * depth.full * axes[kDepthAxis].stride[B]};
      const Int sub_blocks[] = {down * depth.per_block + deep, across * depth.per_block + deep};
      for (Int i = heads_[block - first_]; i != kNone; i = products_[i].next) {
        const BlockProduct& product = products_[i];
        const int kind = depth.kind(product.inner, deep);
        if (kind < 0) continue;
        const MacroKernel* const wanted = &op_.kernels_.of(kind, row_kind, column_kind);
        if (count > 0 && (wanted != kernel || count == op_.products_per_call_)) multiply();
        kernel = wanted;
        segments_[count++] = {offset_of(A, *kernel, product, within[A], sub_blocks[A]),
                              offset_of(B, *kernel, product, within[B], sub_blocks[B])};
      }
    }
    if (count > 0 || epilogue != &output_.resume()) multiply();
    output_.close(target);
  }

 private:
  // The offset at which the kernel reads a sub-block of A or B, which is packed first if need be.
  // It lies `within` bytes into its block.
  Int offset_of(int operand, const MacroKernel& kernel, const BlockProduct& product, Int within,
                Int sub_block) {
    const Int block = product.positions[operand];
    const Int offset = block * op_.problem_.value_strides[operand][0] + within;
    if (!op_.plan_.packed[operand]) return offset;
    const Int id =
        op_.keeps_[operand] ? block * op_.sub_blocks_of(operand) + sub_block : uses_[operand]++;
    return op_.caches_[operand].get(scratch_, id, kernel.source(operand),
                                    values_[operand] + offset) -
           scratch_;
  }

  // A's block row stays in the cache, so only B's blocks and the result's are prefetched.
  void prefetch_ahead(Int block) {
    const auto add = [&](int operand, const char* values, Int number) {
      const Int bytes = op_.prefetch_bytes_[operand];
      if (bytes) prefetcher_.add(values + number * op_.problem_.value_strides[operand][0], bytes);
    };
    add(C, result_, stored_.position(block));
    for (Int i = heads_[block - first_]; i != kNone; i = products_[i].next)
      add(B, values_[B], products_[i].positions[B]);
  }

  const Spgemm& op_;
  const BlockIndex::Rows& stored_;
  const ProductFinder finder_;
  const Output output_;
  char* const* const values_;
  const char* const result_;
  char* const scratch_;
  BlockProduct* const products_;
  Int* const heads_;      // of each block's list
  const char* bases_[2];  // that the segments' offsets count from
  Int uses_[2] = {};      // give ids to the sub-blocks that are packed for one use
  Int row_ = 0, first_ = 0, end_ = 0;
  Position position_;
  Segment segments_[kMaxProductsPerCall];
  Prefetcher prefetcher_;
};

void Spgemm::run(const Arguments& arguments) const {
  const BlockIndex::Rows& stored = index_->rows(false);
  const Int per_block = sub_blocks_of(C);
  const Work products{index_->count() * per_block, cycles, kProductTasks};
  products.share(arguments.threads, scratch_bytes, [&](Int first, Int end, Worker& worker) {
    RowSum sums(*this, arguments, worker);
    Int block = first / per_block, down = first % per_block / columns_.per_block;
    Int across = first % columns_.per_block;
    const Int end_block = ceil_div(end, per_block);
    for (Int item = first, row = stored.row_of(block), listed = block; item < end; ++item) {
      if (worker.should_stop()) return;
      if (block == listed) {
        while (stored.starts[row + 1] <= block) ++row;
        sums.list_products(row, block, listed = std::min(stored.starts[row + 1], end_block));
      }
      sums.sum(block, down, across);
      if (++across == columns_.per_block) across = 0, ++down;
      if (down == rows_.per_block) down = 0, ++block;
    }
  });
  clear_overhang(*index_, arguments.out, problem_.value_strides[C],
                 size_of(plan_.types.format[C].type));
}

}  // namespace

SharedOperation make_spgemm(std::shared_ptr<const BlockIndex> index, const SpgemmProblem& problem) {
  check_sides(problem, *index);
  for (const auto make : {make_csr_spgemm, make_small_spgemm}) {
    if (SharedOperation operation = make(index, problem)) return operation;
  }
  return std::make_shared<Spgemm>(std::move(index), problem);
}

}  // namespace tilemul
