// Attention's forward pass. Each query block passes its keys once, under an online softmax: a row's
// sums are rescaled whenever its maximum score grows.
#include <cmath>
#include <cstring>
#include <limits>

#include "ops/attention/gemms.h"
#include "ops/attention/masks.h"
#include "output/rows.h"
#include "threads/scratch.h"
#include "threads/work.h"

namespace tilemul {
namespace {

// The state of a query block's online softmax after some of its keys.
template <class Real>
struct Partial {
  char* outputs;  // not yet divided by the row sums
  Real *row_maxima, *row_sums;
};

// The arrays of one run, and the query block that the thread will take next.
struct ForwardData {
  AttentionInputs inputs;
  const char* out;
  QueryBlock next;
};

template <class Real>
class ForwardKernel {
 public:
  ForwardKernel(const AttentionProblem& problem, const StridedShape& out, Int row_bytes,
                bool single_rows)
      : blocking(problem, AttentionPass::forward, single_rows),
        out_(out),
        row_bytes_(row_bytes),
        scores_(blocking, problem.q, problem.k, blocking.query_factor, 1),
        values_(blocking, problem.v, row_bytes) {
    if (problem.mask && problem.mask->bias_type) bias_.emplace(blocking);
  }

  // Returns whether it multiplied any key that is masked for some row.
  bool run(const ForwardData& data, const QueryBlock& block, KeyRange range,
           const Partial<Real>& partial, char* scratch, Worker& worker) const {
    const SoftmaxKernels& softmax = *blocking.family.softmax;
    const AttentionInputs& inputs = data.inputs;
    const Int sub_blocks = blocking.sub_blocks_of(block), height = blocking.sub_block_rows;
    alignas(64) Real maxima[kMaxSubBlocks][kMaxSubBlockRows], sums[kMaxSubBlocks][kMaxSubBlockRows];
    for (Int i = 0; i < sub_blocks; ++i) {
      std::fill_n(maxima[i], kMaxSubBlockRows, std::numeric_limits<Real>::lowest());
      std::fill_n(sums[i], kMaxSubBlockRows, 0);
    }
    std::memset(partial.outputs, 0, block.rows * row_bytes_);
    scores_.pack_rows(inputs.q, block, scratch);
    if (bias_) bias_->find_rows(block, scratch);
    std::optional<BooleanMask> shown;
    if (blocking.problem.has_boolean_mask()) shown.emplace(blocking, inputs, block);

    bool has_masked = false;
    SubBlockMask mask;
    for (KeyBlocks keys(blocking, block, range, inputs.key_mask);
         keys.next() && !worker.should_stop();) {
      const char* const k = scores_.load_keys(inputs.k, block, keys, scratch);
      const char* const v = values_.load(inputs.v, block, keys, scratch);
      Prefetcher prefetcher, of_bias;
      if (keys.prefetch_next(inputs, data.next, prefetcher))
        blocking.prefetch_queries(out_, data.out, block, prefetcher);
      for (Int i = 0; i < sub_blocks; ++i) {
        keys.find_mask(i, mask);
        if (shown) shown->narrow(keys, i, mask);
        // A bias may be far larger than the keys, so it has the first product's fetches to itself.
        const bool fetches_bias =
            bias_ && bias_->prefetch(inputs.mask, block, keys, i, mask, scratch, of_bias);
        char* const scores =
            scores_.multiply(k, i, mask, scratch, fetches_bias ? of_bias : prefetcher);
        if (bias_) bias_->add(inputs.mask, block, keys, i, mask, scores, scratch);
        SoftmaxArgs args{scores, 0, blocking.score_step, blocking.rate, maxima[i], sums[i]};
        softmax.mask(args, mask.masked.begin(), mask.masked.size());
        has_masked |= !mask.masked.empty();
        char* const outputs = partial.outputs + i * height * row_bytes_;
        const Int rows = blocking.rows_of(block, i);
        for (const KeyRange& visible : mask.visible) {
          args.scores = scores + visible.first * args.step, args.keys = visible.end - visible.first;
          softmax.forward(args, outputs, rows, row_bytes_);
          values_.add(scores, v, keys, visible, rows, outputs, prefetcher);
        }
      }
    }
    for (Int i = 0; i < sub_blocks; ++i) {
      std::copy_n(maxima[i], blocking.rows_of(block, i), partial.row_maxima + i * height);
      std::copy_n(sums[i], blocking.rows_of(block, i), partial.row_sums + i * height);
    }
    return has_masked;
  }

  Blocking blocking;

 private:
  const StridedShape& out_;
  const Int row_bytes_;
  const ScoreGemm scores_;
  const ValueGemm values_;
  std::optional<AdditiveMask> bias_;
};

template <class Real>
class Forward : public AttentionOperation {
 public:
  Forward(AttentionProblem problem, const Ints& out_strides, bool keeps_statistics)
      : AttentionOperation(std::move(problem)),
        out_{problem_.result_shape(), out_strides},
        rows_(problem_.type, out_.shape[kFeatures], out_strides[kFeatures]) {
    extra_output_count = keeps_statistics, table_bytes += sizeof *this;
    if (!problem_.has_queries() || !(out_.shape[kFeatures] || keeps_statistics)) return;
    Blocking& blocking = kernel_.emplace(problem_, out_, rows_.row_bytes(), false).blocking;
    partial_bytes_ = round_up(blocking.block_rows() * (rows_.row_bytes() + 2 * sizeof(Real)), 64);
    own_partial_ = blocking.reserve(partial_bytes_);
    const KeyRange visible = blocking.visible_range(0, blocking.rows);
    splits_ = blocking.key_splits(visible.end - visible.first);
    adopt(blocking);
  }

  void run(const Arguments& arguments) const override {
    check_no_beta(arguments);
    if (!kernel_) return;
    AttentionInputs inputs(problem_, arguments.inputs);
    const Int per_head = blocking_->blocks_per_kv_head(),
              blocks = blocking_->all_kv_heads() * per_head;
    const auto block_at = [&](Int i) { return blocking_->block(i / per_head, i % per_head); };
    const std::optional<MaskBounds>& bounds = blocking_->mask_bounds;
    const Int split_bytes = splits_ > 1 ? blocks * splits_ * partial_bytes_ : 0;
    const Scratch common(split_bytes + (bounds ? bounds->bytes() : 0));
    Int most_splits = splits_;
    double work_cycles = cycles;
    if (bounds) {
      char* const table = common.data() + split_bytes;
      const MaskBounds::Summary shown = bounds->find(arguments.inputs[3], table, arguments.threads);
      inputs.mask_bounds = table, most_splits = splits_of(shown.bounds);
      work_cycles = blocking_->cycles_within(shown.mean_keys);
    }
    const auto partials_of = [&](Int i) {
      return common.data() + i * most_splits * partial_bytes_;
    };
    Work{blocks * most_splits, work_cycles}.share(
        arguments.threads, scratch_bytes, [&](Int item, Int end, Worker& worker) {
          Int index = item / most_splits, split = item % most_splits;
          for (QueryBlock next = block_at(index); item < end && !worker.should_stop(); ++item) {
            const QueryBlock block = next;
            char* const partial = most_splits > 1 ? partials_of(index) + split * partial_bytes_
                                                  : worker.scratch + own_partial_;
            const Int part = split;
            if (++split == most_splits && ++index < blocks) split = 0, next = block_at(index);
            const KeyRange keys = blocking_->visible_range(inputs, block);
            const Int splits = most_splits > 1 ? splits_of(keys) : 1;
            if (part >= splits) continue;
            accumulate({inputs, arguments.out, next}, block,
                       splits > 1 ? keys.part(part, splits) : keys, partial_at(partial), worker);
            if (most_splits == 1) finish(arguments, block, partial, 1);
          }
        });
    for (Int i = 0; i < blocks && most_splits > 1; ++i) {
      const QueryBlock block = block_at(i);
      finish(arguments, block, partials_of(i), splits_of(blocking_->visible_range(inputs, block)));
    }
  }

 private:
  // Fewer than planned, if a mask hides many keys.
  Int splits_of(KeyRange visible) const {
    return splits_ > 1 ? std::min(blocking_->key_splits(visible.end - visible.first), splits_) : 1;
  }

  Partial<Real> partial_at(char* start) const {
    Real* const maxima =
        reinterpret_cast<Real*>(start + blocking_->block_rows() * rows_.row_bytes());
    return {start, maxima, maxima + blocking_->block_rows()};
  }

  void accumulate(const ForwardData& data, const QueryBlock& block, KeyRange keys,
                  const Partial<Real>& partial, Worker& worker) const {
    const Int row_bytes = rows_.row_bytes();
    if (!kernel_->run(data, block, keys, partial, worker.scratch, worker) ||
        blocking_->family.softmax->is_finite(partial.outputs, block.rows * row_bytes)) {
      return;
    }
    // A NaN or an infinity may have reached rows from which it is masked. Single rows avoid that.
    const ForwardKernel<Real> careful(problem_, out_, row_bytes, true);
    const Scratch scratch(careful.blocking.scratch_bytes);
    for (Int row = 0; row < block.rows; row += careful.blocking.block_rows()) {
      QueryBlock part = block;
      part.first_row += row, part.rows = std::min(careful.blocking.block_rows(), block.rows - row);
      careful.run(
          {data.inputs, data.out, part}, part, keys,
          {partial.outputs + row * row_bytes, partial.row_maxima + row, partial.row_sums + row},
          scratch.data(), worker);
    }
  }

  // Leaves the row maxima and sums of all the splits in the first, and the weight of each split's
  // rows in `factors`.
  void combine_splits(char* partials, Int splits, Int rows, double* factors) const {
    const auto split = [&](Int i) { return partial_at(partials + i * partial_bytes_); };
    for (Int row = 0; row < rows; ++row) {
      Real maximum = split(0).row_maxima[row], sum = 0;
      for (Int i = 1; i < splits; ++i) maximum = std::max(maximum, split(i).row_maxima[row]);
      for (Int i = 0; i < splits; ++i) {
        const Real weight = std::exp2((split(i).row_maxima[row] - maximum) * Real(blocking_->rate));
        sum += weight * split(i).row_sums[row], factors[i * rows + row] = weight;
      }
      split(0).row_maxima[row] = maximum, split(0).row_sums[row] = sum;
    }
  }

  // Has the output stage divide each row by its row sum, and writes any statistics.
  void finish(const Arguments& arguments, const QueryBlock& block, char* partials,
              Int splits) const {
    const Int rows = block.rows;
    ShortList<double, kMaxBlockRows> factors;
    factors.resize(splits * rows);
    splits > 1 ? combine_splits(partials, splits, rows, factors.begin())
               : std::fill(factors.begin(), factors.end(), 1);
    const Partial<Real> whole = partial_at(partials);
    Real* const inverses = whole.row_sums;
    for (Int row = 0; row < rows; ++row) inverses[row] = inverses[row] == 0 ? 0 : 1 / inverses[row];
    for (Int i = 0; i < splits; ++i) {
      for (Int row = 0; row < rows; ++row) factors[i * rows + row] *= inverses[row];
    }
    Int offsets[kMaxBlockRows];
    if (extra_output_count) {
      blocking_->find_rows(block, blocking_->strides_for(kStatistics), offsets);
      for (Int row = 0; row < rows; ++row) {
        const Real statistics[kStatistics] = {whole.row_maxima[row], inverses[row]};
        std::memcpy(arguments.extra_outputs[0] + offsets[row], statistics, sizeof statistics);
      }
    }
    blocking_->find_rows(block, out_.strides, offsets);
    rows_.close(arguments, offsets, rows, {partials, splits, partial_bytes_}, factors.begin());
  }

  const StridedShape out_;
  const RowOutput rows_;
  std::optional<ForwardKernel<Real>> kernel_;
  Int splits_ = 1;  // the most of a query block's keys, among tasks with a `Partial` each
  Int partial_bytes_ = 0, own_partial_ = 0;
};

}  // namespace

SharedOperation attention_forward(AttentionProblem problem, const Ints& out_strides,
                                  bool keeps_statistics) {
  if (problem.type == DType::float64)
    return std::make_shared<Forward<double>>(std::move(problem), out_strides, keeps_statistics);
  return std::make_shared<Forward<float>>(std::move(problem), out_strides, keeps_statistics);
}

}  // namespace tilemul
