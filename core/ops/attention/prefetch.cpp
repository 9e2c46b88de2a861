// What attention's micro-kernels fetch into L2 while they work on a key block.
#include "ops/attention/key_blocks.h"

namespace tilemul {
namespace {

void prefetch_rows(const Blocking& blocking, const StridedShape& array, const char* head, Int first,
                   Int end, Prefetcher& prefetcher) {
  const Int bytes = array.shape[kFeatures] * array.strides[kFeatures],
            step = array.strides[kSequence];
  if (first >= end || bytes <= 0 || !blocking.has_adjacent_features(array)) return;
  if (step == bytes) return prefetcher.add(head + first * step, (end - first) * bytes);
  for (Int i = first; i < end; ++i) prefetcher.add(head + i * step, bytes);
}

}  // namespace

bool KeyBlocks::prefetch_next(const AttentionInputs& inputs, const QueryBlock& next,
                              Prefetcher& prefetcher) const {
  if (!blocking_.prefetches) return false;
  const bool is_last = remaining_.first >= remaining_.end;
  if (is_last) blocking_.prefetch_queries(blocking_.problem.q, inputs.q, next, prefetcher);
  const KeyRange keys = is_last ? blocking_.visible_range(inputs, next) : remaining_;
  if (blocking_.layout) return is_last;  // it may hide the keys that come next in memory
  const QueryBlock& block = is_last ? next : block_;
  const StridedShape &k = blocking_.problem.k, &v = blocking_.problem.v;
  const Int end = std::min(keys.end, keys.first + blocking_.block_keys);
  prefetch_rows(blocking_, v, inputs.v + block.kv_offset(v), keys.first, end, prefetcher);
  prefetch_rows(blocking_, k, inputs.k + block.kv_offset(k), keys.first, end, prefetcher);
  return is_last;
}

void Blocking::prefetch_queries(const StridedShape& array, const char* data,
                                const QueryBlock& block, Prefetcher& prefetcher) const {
  const Int end = block.first_row + block.rows;
  for (Int row = block.first_row; row < std::min(end, block.first_row + fused_heads); ++row) {
    const Int head = block.first_head + row % fused_heads, first = row / fused_heads;
    const Int offset = block.batch * array.strides[kBatch] + head * array.strides[kHeads];
    prefetch_rows(*this, array, data + offset, first, first + ceil_div(end - row, fused_heads),
                  prefetcher);
  }
}

}  // namespace tilemul
