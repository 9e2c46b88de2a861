// The bounds of the keys that each row of a boolean mask shows. A run finds them first, so that the
// heads which share the mask do not each search its hidden parts.
#pragma once

#include "ops/attention/attention.h"

namespace tilemul {

struct ShownKeys {
  Int first, end;  // both 0 if the row shows no key
  bool has_gaps;
};

class MaskBounds {
 public:
  // Of bytes, (batch, heads, queries, keys). An axis with the stride 0 counts as one row.
  explicit MaskBounds(const StridedShape& mask);

  // The table has a `ShownKeys` for each batch entry, head and query, by these strides.
  const Ints& strides() const { return strides_; }
  Int bytes() const { return round_up(rows_ * sizeof(ShownKeys), 64); }

  // Fills the table, and returns how many keys lie within a row's bounds on average.
  double find(const char* mask, char* table, int threads) const;

 private:
  StridedShape mask_;
  Ints strides_{0, 0, 0};
  Int rows_ = 1;
};

}  // namespace tilemul
