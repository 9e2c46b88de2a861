// A list of whole numbers, each in as few bytes as the largest needs.
#pragma once

#include <cstring>
#include <vector>

#include "base/dtype.h"

namespace tilemul {

// Number i is the word at data + i * width, masked. Eight bytes can be read at any of them.
struct NarrowView {
  const char* data;
  Int width;
  std::uint64_t mask;
};

// Static, as the kernels of each instruction set need a copy of their own.
static inline Int number_at(const NarrowView& view, Int i) {
  std::uint64_t word;
  std::memcpy(&word, view.data + i * view.width, sizeof word);
  return static_cast<Int>(word & view.mask);
}

class NarrowInts {
 public:
  NarrowInts() : NarrowInts(0, 0) {}
  // All zero, with room for any number up to `largest`.
  NarrowInts(Int count, Int largest) : NarrowInts(nullptr, count, width_for(largest)) {}
  // A copy of numbers that are `width` bytes each.
  NarrowInts(const char* numbers, Int count, Int width)
      : count_(count),
        width_(width),
        mask_(~std::uint64_t{0} >> (64 - 8 * width)),
        bytes_(count * width + 8) {
    if (numbers) std::memcpy(bytes_.data(), numbers, count * width);
  }

  static Int width_for(Int largest) { return (71 - __builtin_clzll(largest | 1)) / 8; }

  Int size() const { return count_; }
  Int bytes() const { return count_ * width_; }
  NarrowView view() const { return {bytes_.data(), width_, mask_}; }

  Int operator[](Int i) const { return number_at(view(), i); }
  void set(Int i, Int number) { set_word(i, (word(i) & ~mask_) | number); }
  // Faster, but clears the numbers that follow.
  void set_in_order(Int i, Int number) { set_word(i, number); }

  // In a rising list, the first position whose number is at least this.
  Int first_at_least(Int number) const { return first_at_least(number, 0, count_); }
  Int first_at_least(Int number, Int first, Int end) const {
    while (first < end) {
      const Int middle = (first + end) / 2;
      (*this)[middle] < number ? first = middle + 1 : end = middle;
    }
    return first;
  }

 private:
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

  std::uint64_t word(Int i) const {
    std::uint64_t bits;
    std::memcpy(&bits, bytes_.data() + i * width_, sizeof bits);
    return bits;
  }
  void set_word(Int i, std::uint64_t bits) {
    std::memcpy(bytes_.data() + i * width_, &bits, sizeof bits);
  }

  Int count_, width_;
  std::uint64_t mask_;
  std::vector<char> bytes_;
};

}  // namespace tilemul
