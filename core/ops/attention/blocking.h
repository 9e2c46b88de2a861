// A plan of attention, applied to the arrays: where each query block lies, and a thread's scratch.
#pragma once

#include <utility>

#include "microkernels/softmax_args.h"
#include "operand/prefetch.h"
#include "ops/attention/mask_bounds.h"

namespace tilemul {

struct QueryBlock {
  Int batch, kv_head, first_head;
  Int first_row, rows;

  // Where its KV head starts in k or in v.
  Int kv_offset(const StridedShape& array) const {
    return batch * array.strides[kBatch] + kv_head * array.strides[kHeads];
  }
};

// The arrays of one run.
struct AttentionInputs {
  AttentionInputs(const AttentionProblem& problem, char* const* inputs)
      : q(inputs[0]),
        k(inputs[1]),
        v(inputs[2]),
        key_mask(problem.key_mask ? inputs[3] : nullptr),
        mask(problem.mask ? inputs[3] : nullptr) {}

  const ShownKeys& shown_at(Int offset) const {
    return *reinterpret_cast<const ShownKeys*>(mask_bounds + offset);
  }

  const char *q, *k, *v, *key_mask, *mask;
  const char* mask_bounds = nullptr;  // their table, if the run has found them
};

struct Blocking : AttentionPlan {
  Blocking(const AttentionProblem& problem, AttentionPass pass, bool single_rows);

  // `kv_index` counts the KV heads of the whole batch. The last queries come first, as under a
  // causal mask they are the most work.
  QueryBlock block(Int kv_index, Int index) const;
  Int sub_blocks_of(const QueryBlock& block) const { return ceil_div(block.rows, sub_block_rows); }
  Int rows_of(const QueryBlock& block, Int sub_block) const {
    return std::min(sub_block_rows, block.rows - sub_block * sub_block_rows);
  }
  // Where each row lies in an array with these strides. The last is repeated to fill its sub-block.
  void find_rows(const QueryBlock& block, const Ints& strides, Int* offsets) const;
  // The strides of an array in C order with so many of the accumulator's numbers for each query.
  Ints strides_for(Int count) const;
  // Lists the block's rows of an array that has the axes of q.
  void prefetch_queries(const StridedShape& array, const char* data, const QueryBlock& block,
                        Prefetcher& prefetcher) const;

  // The keys that causality and the window leave visible to any of so many rows.
  KeyRange visible_range(Int first_row, Int count) const {
    return {std::max<Int>(first_row / fused_heads + band.first, 0),
            std::min((first_row + count - 1) / fused_heads + band.end, keys)};
  }

  // The same for a query block, within any bounds of its rows of the mask.
  KeyRange visible_range(const AttentionInputs& inputs, const QueryBlock& block) const;

  bool has_adjacent_features(const StridedShape& array) const {
    return array.strides[kFeatures] == size_of(type);
  }

  // Takes so many bytes of a thread's scratch, and returns where they start.
  Int reserve(Int bytes) {
    return std::exchange(scratch_bytes, scratch_bytes + round_up(bytes, 64));
  }

  const AttentionProblem& problem;
  const Family& family;
  const StoredKernels &stored, &plain;  // for the arrays' type, and for the accumulator's
  const Int element;                    // the accumulator's bytes
  KeyRange band;  // causality and the window show query i the keys from i + first up to i + end
  // The scale is applied in two parts: a power of two to the queries, and `SoftmaxArgs::rate`.
  double scale, query_factor, rate;
  double bias_factor;  // undoes that second part, which a bias must not get; at most 1
  std::optional<MaskBounds> mask_bounds;  // forward, of a boolean mask or a key mask
  Int scratch_bytes = 0;
};

// What the operations of both passes share.
class AttentionOperation : public Operation {
 public:
  AttentionOperation(const AttentionOperation&) = delete;  // its blocking refers to its problem

  std::string describe() const override {
    if (!blocking_) return "empty attention";
    return "attention in blocks of " + std::to_string(blocking_->block_rows()) + " queries and " +
           std::to_string(blocking_->block_keys) + " keys";
  }

 protected:
  explicit AttentionOperation(AttentionProblem problem) : problem_(std::move(problem)) {
    input_count = 3 + (problem_.key_mask || problem_.mask);
    for (const auto& layout : problem_.layouts) table_bytes += layout->bytes();
  }

  // Takes its estimates and its scratch from the blocking, which must outlive it.
  void adopt(const Blocking& blocking) {
    blocking_ = &blocking;
    cycles = blocking.cycles, flops = blocking.flops, scratch_bytes = blocking.scratch_bytes;
  }

  static void check_no_beta(const Arguments& arguments) {
    if (!is_zero(arguments.beta)) refuse("attention cannot add to its result, so beta must be 0");
  }

  const AttentionProblem problem_;
  const Blocking* blocking_ = nullptr;  // null if there is nothing to compute
};

}  // namespace tilemul
