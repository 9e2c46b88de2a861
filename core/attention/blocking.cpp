#include "attention/blocking.h"

#include <cmath>

#include "base/float_mode.h"

namespace tilemul {
namespace {
// What a block's rows, by pass, and a chunk's keys may take of L2, as one part in so many.
constexpr Int kRowShare[2] = {2, 4}, kKeyShare = 4;
constexpr Int kEnoughBlocks = 16;  // for the threads to share

}  // namespace

Blocking::Blocking(const Attention& given, Pass pass, bool rows_apart)
    : attention(given),
      family(family_for(isa(), accumulator_of(given.type))),
      stored(*kernels_for(family, {given.type})),
      element(size_of(family.accumulator)),
      vector_bytes(isa().vector_bytes) {
  const Ints& q = given.q.shape;
  const Int heads_per_unit = q[kHeads] / given.k.shape[kHeads];
  sets = given.layouts.size() > 1 ? heads_per_unit : 1;
  fused_heads = heads_per_unit / sets;
  rows = fused_heads * q[kTokens];

  by_dots = rows * element < vector_bytes;
  panel_bytes = rows * element <= vector_bytes ? vector_bytes : std::max<Int>(2 * vector_bytes, 64);
  reads_once = rows * element <= panel_bytes;
  panel_rows = rows_apart ? 1 : by_dots ? rows : panel_bytes / element;

  const Int packed_bytes = std::max<Int>(q[kFeatures] + given.v.shape[kFeatures], 1) * element;
  const Int tokens_in_l2 = isa().l2_bytes / packed_bytes;
  chunk_keys = std::clamp<Int>(tokens_in_l2 / kKeyShare / 16 * 16, 16, kMaxChunkKeys);
  chunk_keys = std::min(chunk_keys, std::max<Int>(given.k.shape[kTokens], 1));
  Int most_rows = tokens_in_l2 / kRowShare[pass];
  if (pass == forward)
    most_rows = std::min(most_rows, std::max<Int>(units() * sets * rows / kEnoughBlocks, 64));
  // The block rows of a layout may have few keys in common.
  for (const BlockIndex* layout : given.layouts)
    most_rows = std::min(most_rows, std::max(layout->side(0).block * fused_heads, 2 * panel_rows));
  panels = std::clamp<Int>(most_rows / panel_rows, 1, kMaxPanels);
  panels = std::min(panels, ceil_div(rows, panel_rows));

  // Rounding the queries would cost a large score the digits that tell it from its neighbours.
  const InFloatMode standard;
  int exponent;
  const double mantissa = std::frexp(given.factor(), &exponent);
  query_factor = mantissa == 0 ? 0 : std::copysign(std::ldexp(1, exponent - 1), mantissa);
  rate = (mantissa == 0 ? 1 : 2 * std::abs(mantissa)) / M_LN2;
}

RowBlock Blocking::block(Int unit, Int index) const {
  const Int key_heads = attention.k.shape[kHeads], key_head = unit % key_heads;
  const Int first_row = (ceil_div(rows, block_rows()) - 1 - index / sets) * block_rows();
  return {unit / key_heads, key_head, (key_head * sets + index % sets) * fused_heads, first_row,
          std::min(block_rows(), rows - first_row)};
}

void Blocking::find_rows(const RowBlock& block, const Ints& strides, Int* offsets) const {
  const Int start = block.batch * strides[kBatch] + block.first_head * strides[kHeads];
  Int query = block.first_row / fused_heads, head = block.first_row % fused_heads;
  for (Int row = 0; row < block.rows; ++row) {
    offsets[row] = start + query * strides[kTokens] + head * strides[kHeads];
    if (++head == fused_heads) head = 0, ++query;
  }
  std::fill(offsets + block.rows, offsets + panels_of(block) * panel_rows, offsets[block.rows - 1]);
}

Ints Blocking::strides_for(Int query_bytes) const {
  const Int head_bytes = attention.q.shape[kTokens] * query_bytes;
  return {attention.q.shape[kHeads] * head_bytes, head_bytes, query_bytes, element};
}

}  // namespace tilemul
