// How attention is blocked, and what it costs. The blocking fixes the order of the sums, so it
// depends on the problem alone.
//
// The queries of the heads that share a KV head and a layout are the rows of one matrix of scores,
// with the heads running fastest, so that they read each key together. A query block of these rows
// meets one key block after another, a sub-block at a time, with a lane for each row.
#pragma once

#include <optional>

#include "base/short_list.h"

namespace tilemul {

struct AttentionSizes {
  DType type;
  Int batch, heads, kv_heads, queries, keys, key_features, value_features;
  bool causal;
  std::optional<Int> window;

  // Of several block-sparse layouts, the first stands for all.
  struct Layout {
    bool differs_by_head;
    Int block_height, block_width;
    double blocks_per_row;  // stored, on average
    double overlap;         // the share of a block row's blocks that the next block row has too
  };
  std::optional<Layout> layout = {};
};
constexpr Int kOverlapSamples = 8;  // block rows, from which `overlap` is estimated

// Masks have a bit for each row of a sub-block, and for each sub-block of a query block.
constexpr Int kMaxSubBlockRows = 32, kMaxSubBlocks = 16;
constexpr Int kMaxBlockRows = kMaxSubBlocks * kMaxSubBlockRows, kMaxBlockKeys = 256;

enum class AttentionPass { forward, backward };

// For sizes with at least one query.
struct AttentionPlan : AttentionSizes {
  // A masked key has the probability 0, and 0 times a NaN is a NaN. With `single_rows` each
  // sub-block has one row, and so reads no key that is hidden from that row.
  AttentionPlan(const AttentionSizes& sizes, AttentionPass pass, bool single_rows);

  Int block_rows() const { return sub_blocks * sub_block_rows; }
  Int all_kv_heads() const { return batch * kv_heads; }
  Int blocks_per_kv_head() const { return head_sets * ceil_div(rows, block_rows()); }

  // The cycles if a mask leaves a query at most so many keys, on average.
  double cycles_within(double shown_keys) const;
  // Whether to pack keys that the micro-kernels could read in place, `stride` bytes apart.
  bool packing_keys_pays(Int stride) const;
  // Forward: among how many tasks a query block's keys are split, if it sees so many.
  Int key_splits(Int visible_keys) const;

  // Backward: the last KV heads are split, if as one task each they would leave threads idle. Each
  // becomes so many tasks for the gradients of k and v, and so many for that of q.
  struct BackwardSplit {
    Int kv_heads, key_tasks, query_tasks;
  };
  BackwardSplit backward_split(int threads) const;

  // A KV head has `head_sets` matrices of scores, each with the `rows` of `fused_heads` heads.
  Int head_sets, fused_heads, rows;
  bool uses_dot_kernel;  // as the rows are too few to fill a vector
  bool reads_keys_once;  // as all rows are one sub-block
  bool prefetches;       // not with the dot kernel, which cannot, nor for small arrays
  Int sub_block_rows, sub_blocks, block_keys;
  Int score_step;  // the bytes of a sub-block's scores for one key
  double cycles, flops;
};

}  // namespace tilemul
