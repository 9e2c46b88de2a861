#include "ops/attention/masks.h"

#include <functional>
#include <numeric>

#include "base/convert.h"

namespace tilemul {

BooleanMask::BooleanMask(const Blocking& blocking, const AttentionInputs& inputs,
                         const QueryBlock& block)
    : blocking_(blocking), block_(block), inputs_(inputs) {
  blocking.find_rows(block, blocking.mask_bounds->strides(), in_bounds_);
  for (Int i = 0; i < blocking.sub_blocks_of(block); ++i) {
    KeyRange any = kNoKeys, all{0, blocking.keys};
    for (Int row = 0, rows = blocking.rows_of(block, i); row < rows; ++row) {
      const ShownKeys& shown = inputs.shown_at(in_bounds_[i * blocking.sub_block_rows + row]);
      shown.widen(any), all = all.within(shown), has_gaps_ |= shown.has_gaps << i;
    }
    any_[i] = any, all_[i] = has_gaps_ >> i & 1 ? kNoKeys : all;
  }
  if (has_gaps_) blocking.find_rows(block, blocking.problem.mask->strides, in_mask_);
}

// A row's bit changes at each of its two bounds.
void BooleanMask::derive(Int sub_block, KeyRange keys, std::uint32_t* seen_by) const {
  const Int* const offsets = in_bounds_ + sub_block * blocking_.sub_block_rows;
  std::fill_n(seen_by, keys.end - keys.first, 0);
  for (Int row = 0, rows = blocking_.rows_of(block_, sub_block); row < rows; ++row) {
    const KeyRange shown = keys.within(inputs_.shown_at(offsets[row]));
    if (shown.first >= shown.end) continue;
    seen_by[shown.first - keys.first] ^= 1u << row;
    if (shown.end < keys.end) seen_by[shown.end - keys.first] ^= 1u << row;
  }
  std::partial_sum(seen_by, seen_by + (keys.end - keys.first), seen_by, std::bit_xor());
}

void BooleanMask::read(Int sub_block, KeyRange keys, std::uint32_t* seen_by) const {
  const Int count = keys.end - keys.first, step = blocking_.problem.mask->strides[kKeys];
  const Int* const offsets = in_mask_ + sub_block * blocking_.sub_block_rows;
  const Int rows = blocking_.rows_of(block_, sub_block);
  std::fill_n(seen_by, count, 0);
  // Eight rows at a time make a byte for each key, so that a vector takes the most keys.
  for (Int first_row = 0; first_row < rows; first_row += 8) {
    std::uint8_t bytes[kMaxBlockKeys];
    std::fill_n(bytes, count, 0);
    for (Int row = first_row; row < std::min(first_row + 8, rows); ++row) {
      const char* const shows = inputs_.mask + offsets[row] + keys.first * step;
      const auto bit = static_cast<std::uint8_t>(1 << (row - first_row));
      if (step == 1) {
        for (Int i = 0; i < count; ++i) bytes[i] |= shows[i] ? bit : std::uint8_t{0};
      } else {
        for (Int i = 0; i < count; ++i) bytes[i] |= shows[i * step] ? bit : std::uint8_t{0};
      }
    }
    for (Int i = 0; i < count; ++i) seen_by[i] |= std::uint32_t{bytes[i]} << first_row;
  }
}

// Without a key mask or a layout, a key block has no gaps, and a sub-block sees one range of it.
void BooleanMask::narrow(const KeyBlocks& keys, Int sub_block, SubBlockMask& mask) const {
  if (mask.visible.empty()) return;
  const Int start = keys.keys()[0];
  const KeyRange range = mask.visible[0].moved(start).within(any_[sub_block]);
  mask.visible.truncate(0);
  if (range.first >= range.end) return mask.masked.truncate(0);
  const KeyRange common = range.within(all_[sub_block]);
  const auto [first, end] = range.moved(-start);
  if (common.end - common.first == end - first && mask.masked.empty())
    return mask.visible.push_back({first, end});

  const auto all_rows =
      static_cast<std::uint32_t>((std::uint64_t{1} << blocking_.rows_of(block_, sub_block)) - 1);
  std::uint32_t seen_by[kMaxBlockKeys];
  has_gaps_ >> sub_block & 1 ? read(sub_block, range, seen_by + first)
                             : derive(sub_block, range, seen_by + first);
  for (const MaskedKey& masked : mask.masked) {
    if (masked.key >= first && masked.key < end) seen_by[masked.key] &= masked.seen_by;
  }
  mask.masked.truncate(0);
  for (Int i = first; i < end; ++i) {
    const Int first_seen = i;
    for (; i < end && seen_by[i]; ++i) {
      if (seen_by[i] != all_rows)
        mask.masked.push_back({static_cast<std::uint32_t>(i), seen_by[i]});
    }
    if (i > first_seen) mask.visible.push_back({first_seen, i});
  }
}

AdditiveMask::AdditiveMask(Blocking& blocking)
    : blocking_(blocking),
      mask_(*blocking.problem.mask),
      is_one_row_((blocking.fused_heads == 1 || mask_.strides[kHeads] == 0) &&
                  (blocking.queries == 1 || mask_.strides[kSequence] == 0)),
      offsets_(blocking.reserve(blocking.block_rows() * sizeof(Int))),
      packed_(blocking.reserve(blocking.block_keys *
                               (is_one_row_ ? blocking.element : blocking.score_step))) {
  const StoredKernels* const kernels = kernels_for(blocking.family, {*mask_.bias_type});
  if (!kernels || is_one_row_) return;
  const Int lanes = blocking.score_step / blocking.element;
  packer_.emplace(*kernels, RowPacker::Rows{lanes, blocking.block_keys, mask_.strides[kKeys]},
                  RowPacker::kTransposed);
}

void AdditiveMask::find_rows(const QueryBlock& block, char* scratch) const {
  blocking_.find_rows(block, mask_.strides, reinterpret_cast<Int*>(scratch + offsets_));
}

const Int* AdditiveMask::offsets_of(Int sub_block, const char* scratch) const {
  return reinterpret_cast<const Int*>(scratch + offsets_) + sub_block * blocking_.sub_block_rows;
}

bool AdditiveMask::prefetch(const char* data, const QueryBlock& block, const KeyBlocks& keys,
                            Int sub_block, const SubBlockMask& mask, const char* scratch,
                            Prefetcher& prefetcher) const {
  const Int step = mask_.strides[kKeys];
  if (is_one_row_ || step != size_of(*mask_.bias_type) || mask.visible.empty()) return false;
  const auto [first, end] = mask.visible[0];
  const Int* const offsets = offsets_of(sub_block, scratch);
  prefetcher.clear();
  for (Int row = 0, rows = blocking_.rows_of(block, sub_block); row < rows; ++row) {
    if (row == 0 || offsets[row] != offsets[row - 1])
      prefetcher.add(data + offsets[row] + keys.keys()[first] * step, (end - first) * step);
  }
  return true;
}

void AdditiveMask::pack(const char* first, const Int* offsets, Int rows, Int keys,
                        char* packed) const {
  if (packer_) return packer_->pack_front(first, offsets, rows, keys, packed);
  const DType from = *mask_.bias_type, to = blocking_.family.accumulator;
  const Int step = mask_.strides[kKeys], element = blocking_.element;
  if (is_one_row_ && step == size_of(from))
    return convert(from, first + offsets[0], to, packed, keys);
  const Int lanes = is_one_row_ ? 1 : blocking_.score_step / element;
  for (Int key = 0; key < keys; ++key, first += step) {
    for (Int lane = 0; lane < lanes; ++lane, packed += element)
      convert(from, first + offsets[std::min(lane, rows - 1)], to, packed, 1);
  }
}

void AdditiveMask::add(const char* data, const QueryBlock& block, const KeyBlocks& keys,
                       Int sub_block, const SubBlockMask& mask, char* scores, char* scratch) const {
  const Int* const offsets = offsets_of(sub_block, scratch);
  const Int step = blocking_.score_step;
  for (const KeyRange& visible : mask.visible) {
    const Int count = visible.end - visible.first;
    pack(data + keys.keys()[visible.first] * mask_.strides[kKeys], offsets,
         blocking_.rows_of(block, sub_block), count, scratch + packed_);
    blocking_.family.softmax->add_bias({scores + visible.first * step, count, step, 0, {}, {}},
                                       scratch + packed_, is_one_row_, blocking_.bias_factor);
  }
}

}  // namespace tilemul
