// SpGEMM's numeric phase on the small-block micro-kernels: each product of two blocks is added to
// the result as it is found.
#include <utility>

#include "microkernels/sparse/args.h"
#include "ops/spgemm/block_products.h"
#include "output/matrix_region.h"
#include "threads/work.h"

namespace tilemul {
namespace {

using namespace sparse_costs;

class SmallSpgemm : public Operation {
 public:
  SmallSpgemm(std::shared_ptr<const BlockIndex> index, const SpgemmProblem& problem,
              SpgemmKernel kernel)
      : index_(std::move(index)), problem_(problem), kernel_(kernel) {
    const double products = double(count_products(problem, *index_).all);
    const Int side = index_->side(0).block;
    const double terms = products * double(side * side * problem.factors[A].side(1).block);
    const DType sum = problem.types.accumulator();
    blocks_ = {sum, side * side, {problem.value_strides[C][0], size_of(sum)}};
    input_count = 2;
    flops = (is_complex(problem.types.result) ? 8 : 2) * terms;
    cycles = kPerSmallProduct * products + kPerSmallTerm * terms +
             kPerSmallResultBlock * double(index_->count());
    scratch_bytes = ProductFinder::scratch_bytes(*index_);
    table_bytes = sizeof(SmallSpgemm) + problem.index_bytes();
  }

  void run(const Arguments& arguments) const override {
    const BlockIndex::Rows& stored = index_->rows(false);
    SpgemmArgs args{};
    args.a = arguments.inputs[A], args.b = arguments.inputs[B], args.c = arguments.out;
    args.a_row_step = problem_.stride(A, 0), args.a_step = problem_.stride(A, 1);
    args.b_step = problem_.stride(B, 0);
    const Output output(problem_.types, arguments, input_count);
    args.epilogue = output.resume();
    const Work products{index_->count(), cycles, kProductTasks};
    products.share(arguments.threads, scratch_bytes, [&](Int first, Int end, Worker& worker) {
      ProductFinder finder(*index_, problem_, worker.scratch);
      for (Int row = stored.row_of(first); first < end && !worker.should_stop(); ++row) {
        const Int row_end = std::min(stored.starts[row + 1], end);
        if (first < row_end) sum_row(args, output, finder, row, first, row_end);
        first = row_end;
      }
    });
    clear_overhang(*index_, arguments.out, problem_.value_strides[C],
                   size_of(problem_.types.result));
  }

  std::string describe() const override {
    return std::string("kernel: ") + isa().name +
           " small blocks\nwork items: " + std::to_string(index_->count());
  }

 private:
  void sum_row(SpgemmArgs args, const Output& output, ProductFinder& finder, Int row, Int first,
               Int end) const {
    const Int to_a = problem_.value_strides[A][0], to_b = problem_.value_strides[B][0];
    const Int to_c = problem_.value_strides[C][0];
    const BlockIndex::Rows& stored = index_->rows(false);
    stored.each_run(first, end, [&](Int, Int position, Int count) {
      MatrixRegion(blocks_, count, position * to_c).open_for_adding(output, true);
    });

    args.next_row = (end - first) * to_c;
    constexpr Int kBatch = 256;
    BatchOffset products[kBatch];
    Int count = 0;
    const auto multiply = [&] {
      args.products = products, args.count = std::exchange(count, 0);
      if (args.count > 0) kernel_(args);
    };
    const Side inner = problem_.factors[A].side(1);
    const NarrowView positions = stored.positions.view();
    const bool is_reordered = stored.is_reordered();
    finder.each_product(
        row, first, end,
        [&](Int inner_block) {
          const Int depth = inner.size_of_block(inner_block);
          if (depth != args.depth) multiply(), args.depth = depth;
        },
        [&](Int a, Int b, Int slot) {
          const Int c = is_reordered ? number_at(positions, first + slot) : first + slot;
          products[count++] = {a * to_a, b * to_b, c * to_c};
          if (count == kBatch) multiply();
        });
    multiply();
  }

  std::shared_ptr<const BlockIndex> index_;
  SpgemmProblem problem_;
  SpgemmKernel kernel_;
  MatrixRegion::Layout blocks_;  // the result as a matrix with a row for each block
};

}  // namespace

bool has_plain_types(const SpgemmProblem& problem) {
  const Types& types = problem.types;
  const auto is_readable = [&](Format format) {
    return is_plain(isa(), types.accumulator(), format);
  };
  return size_of(types.result) == size_of(types.accumulator()) &&
         std::all_of(types.format, types.format + 3, is_readable);
}

SharedOperation make_small_spgemm(std::shared_ptr<const BlockIndex> index,
                                  const SpgemmProblem& problem) {
  const Types& types = problem.types;
  const DType sum = types.accumulator();
  const Int side = problem.factors[A].side(0).block, element = size_of(sum);
  const bool has_contiguous_rows =
      side == 1 || (problem.stride(B, 1) == element && problem.stride(C, 1) == element &&
                    problem.stride(C, 0) == side * element);
  if (side > kMaxSpgemmSide || side != problem.factors[B].side(1).block || !has_contiguous_rows ||
      types.conj[B] || !has_plain_types(problem)) {
    return nullptr;
  }
  const SpgemmKernel kernel = isa().small_blocks[int(sum)].spgemm[side - 1];
  return kernel ? std::make_shared<SmallSpgemm>(std::move(index), problem, kernel) : nullptr;
}

}  // namespace tilemul
