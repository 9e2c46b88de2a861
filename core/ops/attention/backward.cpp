// Attention's backward pass. It recomputes the probabilities P from the forward pass's statistics.
//
// A task that has a whole KV head finds its three gradients with five matrix products. A KV head
// that is split among threads takes seven, as S and dP are computed twice: by tasks that take query
// blocks for dQ, and by tasks that take ranges of keys for dK and dV. No sum changes its order.
#include <atomic>
#include <cstring>
#include <memory>

#include "base/refusal.h"
#include "ops/attention/gemms.h"
#include "output/rows.h"
#include "threads/work.h"

namespace tilemul {
namespace {

// What the backward pass reads beside the forward pass's inputs.
template <class T>
struct Saved {
  T upstream, statistics, deltas;
};

// The arrays of one run. `to_dq` has dQ as its `out`, and the scale in its alpha.
struct BackwardData {
  Saved<const char*> saved;
  AttentionInputs inputs;
  Arguments to_dq;
  char *dk, *dv;
};

// Some query blocks of a KV head, times some of its keys. It computes dQ only if it has all the
// keys, and dK and dV only if it has all the query blocks.
struct BackwardTask {
  Int kv_index, first_block, end_block;
  KeyRange keys;
  bool computes_dq, computes_dk_dv;
};

template <class Real>
class BackwardKernel {
 public:
  BackwardKernel(const AttentionProblem& problem, const Saved<StridedShape>& saved,
                 bool single_rows)
      : blocking(problem, AttentionPass::backward, single_rows),
        saved_(saved),
        dq_rows_(accumulator_of(problem.type), blocking.key_features, blocking.element),
        dq_sums_(blocking.reserve(blocking.block_rows() * dq_rows_.row_bytes())),
        p_(blocking, problem.q, problem.k, blocking.query_factor, blocking.sub_blocks),
        ds_(blocking, saved.upstream, problem.v, 1, blocking.sub_blocks),
        dq_(blocking, problem.k, dq_rows_.row_bytes()),
        dk_(blocking, problem.q, ds_, blocking.scale),
        dv_(blocking, saved.upstream, p_, 1) {}

  BackwardTask whole(Int kv_index) const {
    return {kv_index, 0, blocking.blocks_per_kv_head(), {0, blocking.keys}, true, true};
  }

  // Returns whether its gradients are finite.
  bool run(const BackwardData& data, const BackwardTask& task, Worker& worker) const {
    const auto is_finite = blocking.family.softmax->is_finite;
    const Int first_key = task.kv_index * blocking.keys + task.keys.first;
    const Int keys = task.computes_dk_dv ? task.keys.end - task.keys.first : 0;
    char* const dk = data.dk + first_key * dk_.key_bytes();
    char* const dv = data.dv + first_key * dv_.key_bytes();
    std::fill_n(dk, keys * dk_.key_bytes(), 0), std::fill_n(dv, keys * dv_.key_bytes(), 0);
    char* const dq_sums = worker.scratch + dq_sums_;
    bool dq_is_finite = true;
    for (Int i = task.first_block; i < task.end_block && !worker.should_stop(); ++i) {
      const QueryBlock block = blocking.block(task.kv_index, i);
      const Int dq_bytes = block.rows * dq_rows_.row_bytes();
      if (task.computes_dq) std::memset(dq_sums, 0, dq_bytes);
      accumulate(data, task, block,
                 blocking.block(task.kv_index, std::min(i + 1, task.end_block - 1)), worker);
      if (!task.computes_dq) continue;
      Int offsets[kMaxBlockRows];
      blocking.find_rows(block, blocking.strides_for(blocking.key_features), offsets);
      dq_rows_.close(data.to_dq, offsets, block.rows, {dq_sums, 1, 0}, nullptr);
      dq_is_finite &= is_finite(dq_sums, dq_bytes);
    }
    return dq_is_finite && is_finite(dk, keys * dk_.key_bytes()) &&
           is_finite(dv, keys * dv_.key_bytes());
  }

  Blocking blocking;

 private:
  // By sub-block and lane. A lane without a row has the inverse sum 0, which zeroes its P.
  struct alignas(64) RowNumbers {
    Real maxima[kMaxSubBlocks][kMaxSubBlockRows], inverse_sums[kMaxSubBlocks][kMaxSubBlockRows];
    Real deltas[kMaxSubBlocks][kMaxSubBlockRows];
  };

  void read_row_numbers(const Saved<const char*>& saved, const QueryBlock& block,
                        RowNumbers& numbers) const {
    Int in_statistics[kMaxBlockRows], in_deltas[kMaxBlockRows];
    blocking.find_rows(block, saved_.statistics.strides, in_statistics);
    blocking.find_rows(block, saved_.deltas.strides, in_deltas);
    const char* const inverse_sums = saved.statistics + saved_.statistics.strides[kFeatures];
    for (Int i = 0; i < blocking.sub_blocks_of(block); ++i) {
      const Int rows = blocking.rows_of(block, i);
      for (Int lane = 0; lane < blocking.score_step / Int{sizeof(Real)}; ++lane) {
        const Int row = i * blocking.sub_block_rows + std::min(lane, rows - 1);
        std::memcpy(&numbers.maxima[i][lane], saved.statistics + in_statistics[row], sizeof(Real));
        std::memcpy(&numbers.inverse_sums[i][lane], inverse_sums + in_statistics[row],
                    sizeof(Real));
        std::memcpy(&numbers.deltas[i][lane], saved.deltas + in_deltas[row], sizeof(Real));
        if (lane >= rows) numbers.inverse_sums[i][lane] = 0;
      }
    }
  }

  void accumulate(const BackwardData& data, const BackwardTask& task, const QueryBlock& block,
                  const QueryBlock& next, Worker& worker) const {
    const SoftmaxKernels& softmax = *blocking.family.softmax;
    const AttentionInputs& inputs = data.inputs;
    const char* const upstream = data.saved.upstream;
    char* const scratch = worker.scratch;
    KeyBlocks keys(blocking, block, task.keys, inputs.key_mask);
    if (!keys.next()) return;
    p_.pack_rows(inputs.q, block, scratch), ds_.pack_rows(upstream, block, scratch);
    if (task.computes_dk_dv)
      dk_.pack_rows(inputs.q, block, scratch), dv_.pack_rows(upstream, block, scratch);
    RowNumbers numbers;
    read_row_numbers(data.saved, block, numbers);
    SubBlockMask mask;
    do {
      const char* const k = p_.load_keys(inputs.k, block, keys, scratch);
      const char* const v = ds_.load_keys(inputs.v, block, keys, scratch);
      const char* const k_for_dq =
          task.computes_dq ? dq_.load(inputs.k, block, keys, scratch) : nullptr;
      Prefetcher prefetcher;
      if (keys.prefetch_next(inputs, next, prefetcher))
        blocking.prefetch_queries(saved_.upstream, upstream, next, prefetcher);
      std::uint16_t seen_by[kMaxBlockKeys] = {};  // for each key, a bit for each sub-block
      for (Int i = 0; i < blocking.sub_blocks_of(block); ++i) {
        keys.find_mask(i, mask);
        // These are S and dP at first. The softmax's kernel turns them into P and dS.
        char* const p = p_.multiply(k, i, mask, scratch, prefetcher);
        char* const ds = ds_.multiply(v, i, mask, scratch, prefetcher);
        SoftmaxArgs args{
            p, 0, blocking.score_step, blocking.rate, numbers.maxima[i], numbers.inverse_sums[i]};
        softmax.mask(args, mask.masked.begin(), mask.masked.size());
        char* const dq_sums =
            scratch + dq_sums_ + i * blocking.sub_block_rows * dq_rows_.row_bytes();
        for (const KeyRange& visible : mask.visible) {
          args.scores = p + visible.first * args.step, args.keys = visible.end - visible.first;
          softmax.backward(args, ds + visible.first * args.step, numbers.deltas[i]);
          for (Int key = visible.first; key < visible.end; ++key) seen_by[key] |= 1 << i;
          if (task.computes_dq)
            dq_.add(ds, k_for_dq, keys, visible, blocking.rows_of(block, i), dq_sums, prefetcher);
        }
      }
      if (!task.computes_dk_dv) continue;
      for (const auto& [gemm, gradient] : {std::pair(&dv_, data.dv), std::pair(&dk_, data.dk)}) {
        char* const head = gradient + task.kv_index * blocking.keys * gemm->key_bytes();
        for (Int first = 0, end = 0; first < keys.size(); first = end) {
          while (end < keys.size() && seen_by[end] == seen_by[first]) ++end;
          if (seen_by[first])
            gemm->add(keys, {first, end}, seen_by[first], head, scratch, prefetcher);
        }
      }
    } while (keys.next() && !worker.should_stop());
  }

  const Saved<StridedShape>& saved_;
  const RowOutput dq_rows_;
  const Int dq_sums_;  // in the scratch
  const ScoreGemm p_, ds_;
  const ValueGemm dq_;
  const KeyGradientGemm dk_, dv_;
};

template <class Real>
class Backward : public AttentionOperation {
 public:
  Backward(AttentionProblem problem, const Saved<StridedShape>& saved)
      : AttentionOperation(std::move(problem)), saved_(saved) {
    input_count += 3, extra_output_count = 2, table_bytes += sizeof *this;
    if (problem_.has_queries()) adopt(kernel_.emplace(problem_, saved_, false).blocking);
  }

  void run(const Arguments& arguments) const override {
    check_no_beta(arguments);
    char* const* const in = arguments.inputs;
    char* const* const extra = arguments.extra_outputs;
    BackwardData data{{in[0], in[1], in[2]}, {problem_, in + 3}, arguments, extra[0], extra[1]};
    if (!kernel_) {
      const Ints& k = problem_.k.shape;
      const Int bytes = k[kBatch] * k[kHeads] * k[kSequence] * sizeof(Real);
      std::fill_n(data.dk, bytes * k[kFeatures], 0);
      std::fill_n(data.dv, bytes * problem_.v.shape[kFeatures], 0);
      return;
    }
    data.to_dq.alpha.real *= blocking_->scale;
    const int threads = threads_worth(cycles, arguments.threads);
    const std::vector<BackwardTask> tasks = list_tasks(threads);
    const Int kv_heads = blocking_->all_kv_heads();
    const bool masks = blocking_->causal || blocking_->window || blocking_->layout;
    const auto must_redo = std::make_unique<std::atomic<bool>[]>(kv_heads);
    parallel_in_order(tasks.size(), threads, scratch_bytes, [&](Int i, Worker& worker) {
      if (!kernel_->run(data, tasks[i], worker) && masks) must_redo[tasks[i].kv_index] = true;
    });
    if (std::find(&must_redo[0], &must_redo[0] + kv_heads, true) == &must_redo[0] + kv_heads)
      return;

    // A NaN or an infinity may have reached rows from which it is masked. Single rows avoid that.
    const BackwardKernel<Real> careful(problem_, saved_, true);
    parallel_in_order(kv_heads, threads, careful.blocking.scratch_bytes,
                      [&](Int i, Worker& worker) {
                        if (must_redo[i]) careful.run(data, careful.whole(i), worker);
                      });
  }

 private:
  std::vector<BackwardTask> list_tasks(int threads) const {
    const auto [split, key_tasks, query_tasks] = blocking_->backward_split(threads);
    const Int kv_heads = blocking_->all_kv_heads(), blocks = blocking_->blocks_per_kv_head();
    const KeyRange keys{0, blocking_->keys};
    std::vector<BackwardTask> tasks;
    for (Int head = 0; head < kv_heads - split; ++head) tasks.push_back(kernel_->whole(head));
    for (Int head = kv_heads - split; head < kv_heads; ++head) {
      for (Int i = 0; i < key_tasks; ++i)
        tasks.push_back({head, 0, blocks, keys.part(i, key_tasks), false, true});
      for (Int i = 0; i < query_tasks; ++i) {
        tasks.push_back({head, part_start(blocks, query_tasks, i),
                         part_start(blocks, query_tasks, i + 1), keys, true, false});
      }
    }
    return tasks;
  }

  const Saved<StridedShape> saved_;
  std::optional<BackwardKernel<Real>> kernel_;
};

}  // namespace

SharedOperation attention_backward(AttentionProblem problem, const StridedShape& upstream,
                                   const StridedShape& statistics, const StridedShape& deltas) {
  if (problem.mask) refuse("attention with a mask for each query has no backward pass");
  if (!(upstream.shape == problem.result_shape()))
    refuse("the upstream gradient has another shape than the result");
  if (!(statistics.shape == problem.shape_per_query(kStatistics) &&
        deltas.shape == problem.shape_per_query(1)))
    refuse("these are not the statistics of this attention");
  const Saved<StridedShape> saved{upstream, statistics, deltas};
  if (problem.type == DType::float64)
    return std::make_shared<Backward<double>>(std::move(problem), saved);
  return std::make_shared<Backward<float>>(std::move(problem), saved);
}

}  // namespace tilemul
