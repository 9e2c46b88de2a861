// The byte offsets along one axis of an operand, and copies through three such tables.
#pragma once

#include <vector>

#include "base/dtype.h"

namespace tilemul {

bool steps_evenly(const std::vector<Int>& offsets);

class OffsetTable {
 public:
  OffsetTable() = default;
  // No offsets stand for any number of zeros.
  OffsetTable(std::vector<Int> offsets, Int element_bytes);

  Int operator[](Int i) const { return is_even() ? first_ + i * step_ : offsets_[i]; }
  bool is_even() const { return offsets_.empty(); }
  Int step() const { return step_; }  // if it is even
  // How far apart neighbours lie, on a logarithmic scale.
  double spread() const { return spread_; }

  // Entries `first` to `first + count` of a table.
  struct Range {
    const OffsetTable* table;
    Int first, count;
  };
  // Copies a box between an operand and a dense array. The ranges are its axes, slowest first.
  static void gather(const Range (&box)[3], int element_bytes, const char* operand, char* dense);
  static void scatter(const Range (&box)[3], int element_bytes, char* operand, const char* dense);

 private:
  template <int Bytes, bool Gathers>
  static void copy(const Range (&box)[3], char* operand, char* dense);
  template <bool Gathers>
  static void copy_any(const Range (&box)[3], int element_bytes, char* operand, char* dense);

  Int first_ = 0, step_ = 0;
  double spread_ = 64;
  std::vector<Int> offsets_;
  std::vector<Int>
      runs_;  // contiguous elements from each entry on; empty if they are too few to use
};

}  // namespace tilemul
