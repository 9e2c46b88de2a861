// The distinct block columns of one block row, in time that follows their number, not the width.
#pragma once

#include <cstdlib>
#include <memory>
#include <utility>

#include "sparse/block_index.h"

namespace tilemul {

class ColumnSet {
 public:
  // calloc leaves the pages of a wide matrix untouched.
  explicit ColumnSet(Int width)
      : words_(static_cast<std::uint64_t*>(std::calloc(width / 64 + 1, 8)), std::free),
        used_(new std::uint32_t[width / 64 + 2]) {
    if (!words_) throw std::bad_alloc();
  }

  // Inserts column_of(i) for each i from `first` to `end`.
  template <class ColumnOf>
  void insert(Int first, Int end, ColumnOf column_of) {
    std::uint64_t* const words = words_.get();
    Int count = used_count_;
    for (Int i = first; i < end; ++i) {
      const std::uint64_t column = column_of(i), before = words[column / 64];
      words[column / 64] = before | std::uint64_t{1} << column % 64;
      used_[count] = static_cast<std::uint32_t>(column / 64), count += before == 0;
    }
    used_count_ = count;
  }

  // Both of these empty the set.
  Int take_count() {
    Int count = 0;
    for (; used_count_ > 0; --used_count_) {
      count += __builtin_popcountll(std::exchange(words_[used_[used_count_ - 1]], 0));
    }
    return count;
  }
  void move_to_row(Pattern& pattern, Int row) {
    if (used_count_ == 0) return;
    const std::size_t before = pattern.columns.size();
    std::sort(used_.get(), used_.get() + used_count_);
    for (Int i = 0, count = std::exchange(used_count_, 0); i < count; ++i) {
      for (std::uint64_t bits = std::exchange(words_[used_[i]], 0); bits; bits &= bits - 1) {
        pattern.columns.push_back(used_[i] * 64 + __builtin_ctzll(bits));
      }
    }
    pattern.rows.push_back(row), pattern.lengths.push_back(pattern.columns.size() - before);
  }

 private:
  std::unique_ptr<std::uint64_t[], void (*)(void*)> words_;
  std::unique_ptr<std::uint32_t[]> used_;  // the words that are not zero
  Int used_count_ = 0;
};

// Divides an element's column by a block's width, with a multiplication.
class Divider {
 public:
  explicit Divider(Int divisor) : reciprocal_(divisor > 1 ? ~std::uint64_t{0} / divisor + 1 : 0) {}

  // Exact, as a size times a block fits 64 bits.
  Int operator()(Int number) const {
    __extension__ using Wide = unsigned __int128;
    return reciprocal_ ? Int(Wide{reciprocal_} * std::uint64_t(number) >> 64) : number;
  }

 private:
  std::uint64_t reciprocal_;
};

}  // namespace tilemul
