#include "plan/attention_plan.h"

#include "base/float_mode.h"
#include "microkernels/family.h"

namespace tilemul {
namespace {

// All of these are set by hand, for every instruction set. tools/cost_fit does not fit them.

// What the packed rows of a query block and of a key block may take of L2, as one part in so many.
// The backward pass packs its queries twice.
constexpr Int kForwardQueryParts = 2, kBackwardQueryParts = 4, kKeyParts = 4;
constexpr Int kKeyMultiple = 16;  // keys, of which a key block has a whole number
// A full sub-block has so many vectors of rows, and fills a cache line at least.
constexpr Int kSubBlockVectors = 2, kLineBytes = 64;
// Keys that lie a multiple of so many bytes apart crowd into a few sets of the caches.
constexpr Int kCrowdingStride = 1024;

// Arrays that together fill less than one part in so many of L2 do not repay listing their rows.
constexpr double kUnprefetchedParts = 8;

// The share of a full sub-block's time for a key that a sub-block of any height takes.
constexpr double kFixedTimeShare = 0.25;
// A sub-block that sees little of its query block's keys has short sums. So a query block takes in
// several block rows of a layout only from this overlap on, and then so many full sub-blocks.
constexpr double kLeastOverlap = 0.6;
constexpr Int kOverlappingSubBlocks = 4;

// Forward: query blocks shrink, down to so many rows, until threads have so many to share.
constexpr Int kLeastBlockRows = 64, kEnoughBlocks = 16;
// Forward: a few queries have their keys split, down to so many, until there are so many tasks.
constexpr Int kLeastSplitKeys = 256, kEnoughTasks = 32;
// Backward: the tasks of each kind that a thread gets of the split KV heads, and the least keys.
constexpr Int kTasksPerThread = 4, kLeastTaskKeys = 64;

// The time of the backward pass in forward passes: for a KV head as one task, and split.
constexpr double kBackwardTime = 2.5, kSplitBackwardTime = 3.7;
constexpr double kVectorMultiplyAddsPerCycle = 2, kBytesReadPerCycle = 16;
// The softmax of a score costs as much as so many features, and a query's start as so many keys.
constexpr double kSoftmaxFeatures = 16, kStartKeys = 16;

// Whether a sub-block of one block row of the layout beats a full one, which would span `spanned`
// block rows and multiply the keys of them all.
bool short_sub_blocks_pay(const AttentionSizes& sizes, double spanned) {
  const AttentionSizes::Layout& layout = *sizes.layout;
  const double density = layout.blocks_per_row / double(ceil_div(sizes.keys, layout.block_width));
  const double more_keys = std::min(1 + (spanned - 1) * (1 - layout.overlap), 1 / density);
  return kFixedTimeShare * spanned + 1 - kFixedTimeShare < more_keys;
}

// On average.
double keys_per_query(const AttentionSizes& x) {
  double keys = double(x.keys) - (x.causal ? double(std::min(x.queries, x.keys)) / 2 : 0);
  if (x.window) keys = std::min(keys, double(*x.window) * (x.causal ? 1 : 2));
  return x.layout ? std::min(keys, x.layout->blocks_per_row * double(x.layout->block_width)) : keys;
}

}  // namespace

AttentionPlan::AttentionPlan(const AttentionSizes& sizes, AttentionPass pass, bool single_rows)
    : AttentionSizes(sizes) {
  const InFloatMode standard;
  const bool is_forward = pass == AttentionPass::forward;
  const Int element = size_of(accumulator_of(type)), vector_bytes = isa().vector_bytes;
  head_sets = layout && layout->differs_by_head ? heads / kv_heads : 1;
  fused_heads = heads / kv_heads / head_sets;
  rows = fused_heads * queries;

  const Int full_height = std::max(kSubBlockVectors * vector_bytes, kLineBytes) / element;
  Int height = std::min(rows, full_height), most_rows = INT64_MAX;
  reads_keys_once = rows <= full_height;
  if (layout && !reads_keys_once && layout->blocks_per_row > 0) {
    most_rows = layout->block_height * fused_heads;
    if (most_rows < height && short_sub_blocks_pay(sizes, double(height) / double(most_rows)))
      height = most_rows;
    if (layout->overlap >= kLeastOverlap)
      most_rows = std::max(most_rows, kOverlappingSubBlocks * full_height);
  }
  uses_dot_kernel = height * element < vector_bytes;
  score_step = round_up(height * element, vector_bytes);
  sub_block_rows = single_rows ? 1 : height;

  const Int features = key_features + value_features;
  const Int rows_in_l2 = isa().l2_bytes / (std::max<Int>(features, 1) * element);
  block_keys =
      std::clamp(rows_in_l2 / kKeyParts / kKeyMultiple * kKeyMultiple, kKeyMultiple, kMaxBlockKeys);
  block_keys = std::min(block_keys, std::max<Int>(keys, 1));
  most_rows =
      std::min(most_rows, rows_in_l2 / (is_forward ? kForwardQueryParts : kBackwardQueryParts));
  if (is_forward)
    most_rows =
        std::min(most_rows, std::max(batch * heads * queries / kEnoughBlocks, kLeastBlockRows));
  sub_blocks = std::clamp<Int>(most_rows / sub_block_rows, 1, kMaxSubBlocks);
  sub_blocks = std::min(sub_blocks, ceil_div(rows, sub_block_rows));

  const double visible = keys_per_query(sizes), passes = is_forward ? 1 : kBackwardTime;
  const double all_queries = double(batch) * double(heads) * double(queries), width = features;
  const double vectors = all_queries * (visible + kStartKeys) * (width + kSoftmaxFeatures) /
                         double(vector_bytes / element);
  const double bytes = double(all_kv_heads()) * visible * width * size_of(type);
  const double all_rows = all_queries + double(all_kv_heads()) * double(keys);
  prefetches = !uses_dot_kernel &&
               all_rows * width * size_of(type) * kUnprefetchedParts > double(isa().l2_bytes);
  cycles = passes * (vectors / kVectorMultiplyAddsPerCycle + bytes / kBytesReadPerCycle);
  flops = passes * 2 * all_queries * visible * width;
}

double AttentionPlan::cycles_within(double shown_keys) const {
  const InFloatMode standard;
  return cycles * std::min((shown_keys + kStartKeys) / (keys_per_query(*this) + kStartKeys), 1.0);
}

bool AttentionPlan::packing_keys_pays(Int stride) const {
  return !uses_dot_kernel && !reads_keys_once && stride % kCrowdingStride == 0;
}

Int AttentionPlan::key_splits(Int visible_keys) const {
  if (rows > block_rows()) return 1;
  const Int blocks = all_kv_heads() * head_sets;
  return std::max<Int>(std::min(kEnoughTasks / blocks, visible_keys / kLeastSplitKeys), 1);
}

AttentionPlan::BackwardSplit AttentionPlan::backward_split(int threads) const {
  const Int rest = all_kv_heads() % threads;
  if (rest == 0 || double(rest) * kSplitBackwardTime >= threads * kBackwardTime) return {};
  const Int most = ceil_div(kTasksPerThread * threads, rest);
  return {rest, std::clamp<Int>(keys / kLeastTaskKeys, 1, most),
          std::min(blocks_per_kv_head(), most)};
}

}  // namespace tilemul
