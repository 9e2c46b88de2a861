// The bounds of the keys that each row of a boolean mask shows. A run finds them first, so that the
// heads which share the mask do not each search its hidden parts.
#pragma once

#include "ops/attention/attention.h"
#include "ops/attention/key_range.h"

namespace tilemul {

// Both bounds are 0 if the row shows no key.
struct ShownKeys : KeyRange {
  bool has_gaps;

  // Makes `bounds` take in these keys too. They may start as `kNoKeys`.
  void widen(KeyRange& bounds) const {
    if (end > 0) bounds = {std::min(bounds.first, first), std::max(bounds.end, end)};
  }
};
constexpr KeyRange kNoKeys{INT64_MAX / 2, 0};

class MaskBounds {
 public:
  // Of bytes, (batch, heads, queries, keys). An axis with the stride 0 counts as one row.
  explicit MaskBounds(const StridedShape& mask);

  // The table has a `ShownKeys` for each batch entry, head and query, by these strides.
  const Ints& strides() const { return strides_; }
  Int bytes() const { return round_up(rows_ * sizeof(ShownKeys), 64); }

  struct Summary {
    KeyRange bounds;   // of all rows
    double mean_keys;  // within a row's own bounds
  };
  // Fills the table.
  Summary find(const char* mask, char* table, int threads) const;

 private:
  StridedShape mask_;
  Ints strides_{0, 0, 0};
  Int rows_ = 1;
};

}  // namespace tilemul
