#include "ops/attention/blocking.h"

#include <cmath>

#include "base/float_mode.h"

namespace tilemul {

Blocking::Blocking(const AttentionProblem& given, AttentionPass pass, bool single_rows)
    : AttentionPlan(given.sizes(), pass, single_rows),
      problem(given),
      family(family_for(isa(), accumulator_of(type))),
      stored(*kernels_for(family, {type})),
      plain(*family.stored),
      element(size_of(family.accumulator)) {
  const Int width = std::min(window.value_or(INT64_MAX), queries + keys);
  band = {keys - queries - width + 1, keys - queries + (causal ? 1 : width)};

  // Any factor but a power of two would round the queries, and so cost a large score the digits
  // that tell it from its neighbours.
  const InFloatMode standard;
  int exponent;
  const double mantissa = std::frexp(scale = given.scale_or_default(), &exponent);
  query_factor = mantissa == 0 ? 0 : std::copysign(std::ldexp(1, exponent - 1), mantissa);
  const double rest = mantissa == 0 ? 1 : 2 * std::abs(mantissa);
  rate = rest / M_LN2, bias_factor = 1 / rest;

  if (pass != AttentionPass::forward) return;
  if (given.has_boolean_mask()) mask_bounds.emplace(*given.mask);
  if (const auto& mask = given.key_mask)
    mask_bounds.emplace(
        StridedShape{{batch, 1, 1, keys}, {mask->strides[0], 0, 0, mask->strides[1]}});
}

KeyRange Blocking::visible_range(const AttentionInputs& inputs, const QueryBlock& block) const {
  const KeyRange in_band = visible_range(block.first_row, block.rows);
  if (!inputs.mask_bounds) return in_band;
  Int offsets[kMaxBlockRows];
  find_rows(block, mask_bounds->strides(), offsets);
  KeyRange any = kNoKeys;
  for (Int row = 0; row < block.rows; ++row) inputs.shown_at(offsets[row]).widen(any);
  return in_band.within(any);
}

QueryBlock Blocking::block(Int kv_index, Int index) const {
  const Int kv_head = kv_index % kv_heads;
  const Int first_row = (ceil_div(rows, block_rows()) - 1 - index / head_sets) * block_rows();
  return {kv_index / kv_heads, kv_head, (kv_head * head_sets + index % head_sets) * fused_heads,
          first_row, std::min(block_rows(), rows - first_row)};
}

void Blocking::find_rows(const QueryBlock& block, const Ints& strides, Int* offsets) const {
  const Int start = block.batch * strides[kBatch] + block.first_head * strides[kHeads];
  // In copies, as the compiler must take any other Int to be changed by a store to `offsets`.
  const Int fused = fused_heads, count = block.rows;
  const Int query_step = strides[kSequence], head_step = strides[kHeads];
  Int query = start + block.first_row / fused * query_step, head = block.first_row % fused;
  for (Int row = 0; row < count; ++row) {
    offsets[row] = query + head * head_step;
    if (++head == fused) head = 0, query += query_step;
  }
  std::fill(offsets + count, offsets + sub_blocks_of(block) * sub_block_rows, offsets[count - 1]);
}

Ints Blocking::strides_for(Int count) const {
  const Int query_bytes = count * element;
  return {heads * queries * query_bytes, queries * query_bytes, query_bytes, element};
}

}  // namespace tilemul
