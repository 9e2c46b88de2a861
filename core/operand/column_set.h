// Builds a pattern row by row. A set collects the distinct block columns of one block row, in time
// that follows their number and not the matrix's width.
#pragma once

#include <cstdlib>
#include <memory>
#include <utility>

#include "operand/block_index.h"
#include "threads/work.h"

namespace tilemul {

// A bit for each number, and a list of the words in which any bit is set.
class BitSet {
 public:
  // calloc leaves the pages of a wide matrix untouched.
  explicit BitSet(Int limit)
      : words_(static_cast<std::uint64_t*>(std::calloc(limit / 64 + 1, 8)), std::free),
        used_(new std::uint32_t[limit / 64 + 2]) {
    if (!words_) throw std::bad_alloc();
  }

  // Inserts number_of(i) for each i from `first` to `end`.
  template <class NumberOf>
  void insert(Int first, Int end, NumberOf number_of) {
    std::uint64_t* const words = words_.get();
    std::uint32_t* const used = used_.get();
    Int count = used_count_;
    for (Int i = first; i < end; ++i) {
      const std::uint64_t number = number_of(i), before = words[number / 64];
      words[number / 64] = before | std::uint64_t{1} << number % 64;
      used[count] = static_cast<std::uint32_t>(number / 64), count += before == 0;
    }
    used_count_ = count;
  }

 private:
  friend class ColumnSet;

  // Empties the set into `to`, in the order of the used words, and returns where that ends.
  std::uint32_t* move_to(std::uint32_t* to) {
    for (Int i = 0, count = std::exchange(used_count_, 0); i < count; ++i) {
      const std::uint32_t word = used_[i];
      std::uint64_t bits = std::exchange(words_[word], 0);
      do {
        *to++ = word * 64 + __builtin_ctzll(bits);
      } while (bits &= bits - 1);
    }
    return to;
  }
  void sort_words() { std::sort(used_.get(), used_.get() + used_count_); }

  std::unique_ptr<std::uint64_t[], void (*)(void*)> words_;
  std::unique_ptr<std::uint32_t[]> used_;
  Int used_count_ = 0;
};

class ColumnSet : public BitSet {
 public:
  explicit ColumnSet(Int width)
      : BitSet(width), sorter_(width / 64 + 1), row_(new std::uint32_t[width + 1]) {}

  // Both of these empty the set. The second appends it to the pattern, in rising order.
  Int take_count() { return move_to(row_.get()) - row_.get(); }
  void move_to_row(Pattern& pattern, Int row) {
    if (used_count_ == 0) return;
    // The used words are sorted through a second set, whose own list is up to 64 times as short.
    sorter_.insert(0, used_count_, [&](Int i) { return used_[i]; });
    sorter_.sort_words(), sorter_.move_to(used_.get());
    const Int count = take_count();
    pattern.append_row(row, row_.get(), count);
  }

 private:
  BitSet sorter_;
  std::unique_ptr<std::uint32_t[]> row_;
};

// Shares the rows among threads: runs find(part, count, set, pattern, worker) for each of `count`
// parts that follow each other. About so many `insertions` go into the sets, which are `width`
// wide.
template <class Set, class Find>
std::vector<Pattern> find_in_parts(double insertions, Int width, int most_threads, Find find) {
  using namespace sparse_costs;
  const double cycles = kPerInsertedColumn * insertions;
  const int threads =
      Work{1, cycles}.threads_to_use(threads_for_width(cycles, width, most_threads));
  const Int count =
      Int(std::clamp<double>(insertions / kColumnsPerPart, threads, kMostPatternParts));
  std::vector<Pattern> parts(count);
  std::atomic<Int> next = 0;
  parallel_for(threads, threads, 0, [&](Int, Worker& worker) {
    Set set(width);
    Pattern pattern;  // it grows once, and each part gets a copy of the exact size
    for (Int part; (part = next++) < count;) {
      pattern.rows.clear(), pattern.lengths.clear(), pattern.columns.clear();
      find(part, count, set, pattern, worker), parts[part] = pattern;
    }
  });
  return parts;
}

}  // namespace tilemul
