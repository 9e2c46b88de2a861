#include "operand/row_cuts.h"

namespace tilemul {

Int RowCuts::last_row_within(Int work, Int first, Int last) const {
  for (Int left = last - first + 1; left > 1; left -= left / 2)
    first = work_before(first + left / 2) <= work ? first + left / 2 : first;
  return first;
}

RowCut RowCuts::at(Int work) const {
  if (work <= 0) return {0, 0};
  if (work >= this->work()) return {height_, index_.count()};
  const Int row = last_row_within(work, 0, height_ - 1), first = starts_[row];
  index_.check_rows(row, row + 1);
  if (!is_cut(row)) return {row, first};
  const Int wanted = first + (work - work_before(row)) / sizes_.block_bytes;
  const Int entry = std::min(wanted, starts_[row + 1] - 1);
  return {row, std::max(first, entry - entry % sizes_.part)};
}

RowBlock RowCuts::take(RowCut& from, const RowCut& to) const {
  const auto [row, first] = from;
  const Int row_end = starts_[row + 1];
  if (row_end > starts_[row] + sizes_.run) {
    index_.check_rows(row, row + 1);
    const Int part_end = is_cut(row) ? first - first % sizes_.part + sizes_.part : row_end;
    const Int end = std::min({first + sizes_.run, part_end, row_end});
    from = {row + (end == row_end), end};
    return {{row, row + 1}, {first, end}, false};
  }
  // A ragged last row has other tiles, and so is a cache block of its own.
  const Int whole_rows = index_.side(0).size / index_.side(0).block;
  const Int most = work_before(row) + sizes_.cache_block_bytes;
  // Where rows are about equally long, the first guess fits, and spares the search its cache
  // misses.
  Int end_row = std::max(std::min({row + usual_rows_, to.row, whole_rows}), row + 1);
  if (work_before(end_row) > most) end_row = last_row_within(most, row + 1, end_row);
  index_.check_rows(row, end_row);
  from = {end_row, starts_[end_row]};
  return {{row, end_row}, {first, from.entry}, true};
}

}  // namespace tilemul
