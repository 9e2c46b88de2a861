// In a * b, each block of a picks a block row of b. Those lie anywhere, so they are prefetched.
#pragma once

#include "ops/spgemm/spgemm.h"

namespace tilemul {

class RightRows {
 public:
  // b's values are prefetched too, if they are given.
  RightRows(const SparseFactor& a, const SparseFactor& b, const char* values, Int block_bytes)
      : left_starts_(a.rows().starts.view()),
        inner_(a.rows().columns.view()),
        starts_(b.rows().starts.view()),
        columns_(b.rows().columns.view()),
        last_(a.index->count() - 1),
        values_(values),
        block_bytes_(block_bytes) {}

  // Calls visit(a's entry, b's entries) for each block in this block row of a.
  template <class Visit>
  void each(Int row, Visit visit) const {
    constexpr Int kAhead = 4;
    for (Int entry = number_at(left_starts_, row), end = number_at(left_starts_, row + 1);
         entry < end; ++entry) {
      const Int later =
          number_at(starts_, small_number_at(inner_, std::min(entry + kAhead, last_)));
      __builtin_prefetch(columns_.data + later * columns_.width);
      if (values_) {
        __builtin_prefetch(values_ + later * block_bytes_);
        __builtin_prefetch(values_ + later * block_bytes_ + 64);
      }
      const Int inner = small_number_at(inner_, entry);
      visit(entry, Span{number_at(starts_, inner), number_at(starts_, inner + 1)});
    }
  }

 private:
  const NarrowView left_starts_, inner_, starts_, columns_;
  const Int last_;
  const char* const values_;
  const Int block_bytes_;
};

}  // namespace tilemul
