// Builds a pattern row by row. A set collects the distinct block columns of one block row, in time
// that follows their number and not the matrix's width.
#pragma once

#include <cstdlib>
#include <memory>
#include <utility>

#include "operand/block_index.h"
#include "threads/work.h"

namespace tilemul {

// A bit for each column; a summary with a bit for each word of those; and a list of the summary's
// words that are in use. Reading them out in order sorts the columns.
class ColumnSet {
 public:
  explicit ColumnSet(Int width)
      : words_(zeros(width / 64 + 1)),
        summary_(zeros(width / 4096 + 1)),
        used_(new std::uint32_t[width / 4096 + 1]),
        row_(new std::uint32_t[width + 1]) {}

  // Inserts column_of(i) for each i from `first` to `end`.
  template <class ColumnOf>
  void insert(Int first, Int end, ColumnOf column_of) {
    Word *const words = words_.get(), *const summary = summary_.get();
    for (Int i = first; i < end; ++i) {
      const Word column = column_of(i), before = words[column / 64];
      if (before >> column % 64 & 1) continue;
      words[column / 64] = before | Word{1} << column % 64;
      Word& above = summary[column / 4096];
      if (!above) used_[used_count_++] = std::uint32_t(column / 4096);
      above |= Word{1} << column / 64 % 64;
    }
  }

  // Both of these empty the set. The second appends it to the pattern, in rising order.
  Int take_count() {
    Word* const words = words_.get();
    std::uint32_t* to = row_.get();
    for (Int i = 0, count = std::exchange(used_count_, 0); i < count; ++i) {
      const std::uint32_t first_word = used_[i] * 64;
      for (Word left = std::exchange(summary_[used_[i]], 0); left; left &= left - 1) {
        const std::uint32_t word = first_word + __builtin_ctzll(left);
        Word bits = std::exchange(words[word], 0);
        *to++ = word * 64 + __builtin_ctzll(bits), bits &= bits - 1;
        // Whether a word has a second bit is hard to predict, so that one takes no branch.
        *to = word * 64 + __builtin_ctzll(bits | Word{1} << 63), to += bits != 0;
        while (bits &= bits - 1) *to++ = word * 64 + __builtin_ctzll(bits);
      }
    }
    return to - row_.get();
  }
  void move_to_row(Pattern& pattern, Int row) {
    std::sort(used_.get(), used_.get() + used_count_);
    pattern.append_row(row, row_.get(), take_count());
  }

 private:
  using Word = std::uint64_t;
  using Words = std::unique_ptr<Word[], void (*)(void*)>;

  // calloc leaves the pages of a wide matrix untouched.
  static Words zeros(Int count) {
    Words words(static_cast<Word*>(std::calloc(count, sizeof(Word))), std::free);
    if (!words) throw std::bad_alloc();
    return words;
  }

  Words words_, summary_;
  std::unique_ptr<std::uint32_t[]> used_, row_;
  std::uint32_t used_count_ = 0;
};

// Shares the rows among threads: runs find(part, count, set, pattern, worker) for each of `count`
// parts that follow each other. About so many `insertions` go into the sets, which are `width`
// wide.
template <class Set, class Find>
std::vector<Pattern> find_in_parts(double insertions, Int width, int most_threads, Find find) {
  using namespace sparse_costs;
  const double cycles = kPerInsertedColumn * insertions;
  const int threads = Work{1, cycles}.threads_to_use(most_threads);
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
