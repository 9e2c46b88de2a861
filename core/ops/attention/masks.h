// Applies a mask that has an element for each query and key, to one query block.
#pragma once

#include "operand/row_packer.h"
#include "ops/attention/key_blocks.h"

namespace tilemul {

// Narrows the sub-blocks' masks. It reads the array only for sub-blocks in which a row has gaps.
class BooleanMask {
 public:
  BooleanMask(const Blocking& blocking, const AttentionInputs& inputs, const QueryBlock& block);

  // Hides more keys in what `keys.find_mask` has found.
  void narrow(const KeyBlocks& keys, Int sub_block, SubBlockMask& mask) const;

 private:
  // These set a bit of seen_by[i] for each row that sees the key `keys.first + i`: from the rows'
  // bounds, and from the array.
  void derive(Int sub_block, KeyRange keys, std::uint32_t* seen_by) const;
  void read(Int sub_block, KeyRange keys, std::uint32_t* seen_by) const;

  const Blocking& blocking_;
  const QueryBlock& block_;
  const AttentionInputs& inputs_;
  Int in_bounds_[kMaxBlockRows], in_mask_[kMaxBlockRows];  // the rows' offsets
  unsigned has_gaps_ = 0;                                  // a bit for each sub-block
  // By sub-block: the bounds of the keys that any row sees, and a range that all rows see.
  KeyRange any_[kMaxSubBlocks], all_[kMaxSubBlocks];
};

// Adds to the scores, from a copy that is packed as they lie.
class AdditiveMask {
 public:
  explicit AdditiveMask(Blocking& blocking);

  void find_rows(const QueryBlock& block, char* scratch) const;
  // Replaces the prefetcher's list by what `add` will read, or else returns false.
  bool prefetch(const char* data, const QueryBlock& block, const KeyBlocks& keys, Int sub_block,
                const SubBlockMask& mask, const char* scratch, Prefetcher& prefetcher) const;
  void add(const char* data, const QueryBlock& block, const KeyBlocks& keys, Int sub_block,
           const SubBlockMask& mask, char* scores, char* scratch) const;

 private:
  const Int* offsets_of(Int sub_block, const char* scratch) const;
  void pack(const char* first, const Int* offsets, Int rows, Int keys, char* packed) const;

  const Blocking& blocking_;
  const AttentionMask& mask_;
  const bool is_one_row_;            // which all the rows of a query block share
  std::optional<RowPacker> packer_;  // unless only `convert` knows the type
  Int offsets_, packed_;             // in the scratch
};

}  // namespace tilemul
