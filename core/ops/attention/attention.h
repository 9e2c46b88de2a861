// softmax(scale * q k^T) v and its gradients, by FlashAttention's method: no scores are stored.
#pragma once

#include "base/operation.h"
#include "operand/block_index.h"
#include "plan/attention_plan.h"

namespace tilemul {

struct StridedShape {
  Ints shape, strides;  // strides in bytes
};
// The axes of q, k, v and the result.
constexpr int kBatch = 0, kHeads = 1, kSequence = 2, kFeatures = 3;
constexpr int kKeys = 3;  // of a mask, whose sequence is that of the queries

// (batch, heads, queries, keys), with the heads of q. Without a `bias_type` it has bytes, of which
// 0 hides a key. With one, it is added to the scaled scores.
struct AttentionMask : StridedShape {
  std::optional<DType> bias_type;
};

struct AttentionProblem {
  DType type;
  StridedShape q, k, v;
  std::optional<StridedShape> key_mask;  // of bytes, (batch, keys); 0 hides a key
  std::optional<AttentionMask> mask;     // only forward, and without a key mask or layouts
  bool causal = false;
  std::optional<Int> window;
  std::optional<double> scale;
  std::vector<std::shared_ptr<const BlockIndex>> layouts;  // none, one, or one for each head

  // For a mask whose axes may have the extent 1, to be broadcast. Bytes that are the same for all
  // heads and queries become the key mask. q and k must be set. Throws std::invalid_argument.
  void set_mask(AttentionMask given);

  // Throws std::invalid_argument. All that follows in this file needs a problem that has passed.
  void check() const;

  bool has_boolean_mask() const { return mask && !mask->bias_type; }
  AttentionSizes sizes() const;
  double scale_or_default() const;
  // (batch, heads, queries, count)
  Ints shape_per_query(Int count) const {
    return {q.shape[kBatch], q.shape[kHeads], q.shape[kSequence], count};
  }
  Ints result_shape() const { return shape_per_query(v.shape[kFeatures]); }
  bool has_queries() const { return !shape_per_query(1).contains(0); }
};

// What the backward pass needs of the forward one, for each query: the row maximum of its scores,
// and the inverse of its row sum. They have the accumulator's type.
constexpr Int kStatistics = 2;

// The inputs are q, k, v and any mask or key mask. If it `keeps_statistics`, those are an extra
// output, in C order. Neither pass takes a beta.
SharedOperation attention_forward(AttentionProblem problem, const Ints& out_strides,
                                  bool keeps_statistics);

// The inputs are these three, and then those of the forward pass. `upstream` is the gradient of the
// result, and `deltas` has its dot product with the result for each query. The outputs are the
// gradients of q, k and v, in C order. Both they and the deltas have the accumulator's type.
SharedOperation attention_backward(AttentionProblem problem, const StridedShape& upstream,
                                   const StridedShape& statistics, const StridedShape& deltas);

}  // namespace tilemul
