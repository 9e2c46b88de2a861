// In a * b, each block of a picks a block row of b. Those lie anywhere, so they are prefetched.
#pragma once

#include "ops/spgemm/spgemm.h"

namespace tilemul {

// The bytes of each column and of each start in the factors' indices, or 0 for any. With single
// elements, reading the indices is most of the work, and constants halve it.
template <int Columns, int Starts>
struct IndexWidths {
  static constexpr int kColumns = Columns, kStarts = Starts;
};

// Calls use(widths) with those that these indices have in common.
template <class Use>
auto with_widths(std::initializer_list<const BlockIndex::Rows*> indices, Use use) {
  const auto all_have = [&](NarrowInts BlockIndex::Rows::* list, Int width) {
    return std::all_of(indices.begin(), indices.end(),
                       [&](const auto* rows) { return (rows->*list).view().width == width; });
  };
  constexpr auto kColumns = &BlockIndex::Rows::columns, kStarts = &BlockIndex::Rows::starts;
  if (all_have(kColumns, 2)) return use(IndexWidths<2, 0>());
  if (all_have(kColumns, 3)) return use(IndexWidths<3, 0>());
  if (all_have(kColumns, 4) && all_have(kStarts, 4)) return use(IndexWidths<4, 4>());
  if (all_have(kColumns, 8) && all_have(kStarts, 8)) return use(IndexWidths<8, 8>());
  return use(IndexWidths<0, 0>());
}

template <class Widths>
class RightRows {
 public:
  RightRows(const SparseFactor& a, const SparseFactor& b)
      : left_starts_(a.rows().starts.view()),
        inner_(a.rows().columns.view()),
        starts_(b.rows().starts.view()),
        columns_(b.rows().columns.view()),
        last_(a.index->count() - 1) {}

  Int column(Int entry) const { return column_at<Widths::kColumns>(columns_, entry); }

  // For each block in this block row of a, calls visit(its entry, b's entries), and before that
  // prefetch(the first entry of a row of b that will come soon).
  template <class Prefetch, class Visit>
  __attribute__((always_inline)) void each(Int row, Prefetch prefetch, Visit visit) const {
    constexpr Int kAhead = 4;
    for (Int entry = number_at(left_starts_, row), end = number_at(left_starts_, row + 1);
         entry < end; ++entry) {
      const Int later = picked_by(std::min(entry + kAhead, last_)).first;
      __builtin_prefetch(columns_.data +
                         later * (Widths::kColumns ? Widths::kColumns : columns_.width));
      prefetch(later), visit(entry, picked_by(entry));
    }
  }

 private:
  Span picked_by(Int entry) const {
    const Int row = column_at<Widths::kColumns>(inner_, entry);
    return {start(row), start(row + 1)};
  }
  Int start(Int row) const {
    return Widths::kStarts ? number_at({starts_.data, Widths::kStarts, starts_.mask}, row)
                           : number_at(starts_, row);
  }

  const NarrowView left_starts_, inner_, starts_, columns_;
  const Int last_;
};

}  // namespace tilemul
