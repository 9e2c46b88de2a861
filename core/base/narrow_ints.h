// A list of whole numbers, each in as few bytes as the largest needs.
#pragma once

#include <cstring>
#include <memory>

#include "base/dtype.h"

namespace tilemul {

// Number i is the word at data + i * width, masked. The word has 32 bits, or 64 for a width over 4.
struct NarrowView {
  const char* data;
  Int width;
  std::uint64_t mask;
};

// For numbers below 2^31, such as columns. These functions are static, as the kernels of each
// instruction set need copies of their own.
static inline Int small_number_at(const NarrowView& view, Int i) {
  std::int32_t word;
  std::memcpy(&word, view.data + i * view.width, sizeof word);
  return word & static_cast<Int>(view.mask);
}

// The same, for a width that is known ahead, unless `Width` is 0.
template <int Width>
static inline Int column_at(const NarrowView& view, Int i) {
  constexpr std::uint64_t kMask = Width < 4 ? (1 << 8 * Width % 32) - 1 : ~std::uint64_t{0};
  return small_number_at(Width ? NarrowView{view.data, Width, kMask} : view, i);
}

static inline Int number_at(const NarrowView& view, Int i) {
  if (view.width <= 4) return small_number_at(view, i);
  Int word;
  std::memcpy(&word, view.data + i * view.width, sizeof word);
  return word & static_cast<Int>(view.mask);
}

// The numbers from the one at `first` on.
static inline NarrowView view_from(const NarrowView& view, Int first) {
  return {view.data + first * view.width, view.width, view.mask};
}

// Of an array of int32 or int64.
template <class Number>
static inline NarrowView borrowed_view(const Number* numbers) {
  return {reinterpret_cast<const char*>(numbers), sizeof(Number), ~std::uint64_t{0}};
}

class NarrowInts {
 public:
  NarrowInts() : NarrowInts(0, 0) {}
  // All zero, with room for any number up to `largest`.
  NarrowInts(Int count, Int largest) : NarrowInts(nullptr, count, width_for(largest)) {}
  // A copy of numbers that are `width` bytes each.
  NarrowInts(const char* numbers, Int count, Int width) : NarrowInts(unset(count, width)) {
    numbers ? std::memcpy(bytes_.get(), numbers, bytes()) : std::memset(bytes_.get(), 0, bytes());
  }
  // With room for numbers of this width, which the caller must write.
  static NarrowInts unset(Int count, Int width) {
    NarrowInts list(count, {nullptr, width, ~std::uint64_t{0} >> (64 - 8 * width)});
    list.bytes_.reset(new char[count * width + 8]), list.view_.data = list.bytes_.get();
    list.set_word(count, 0);
    return list;
  }
  // The caller's own int32 or int64 numbers, which are only read, and must outlive this object.
  static NarrowInts borrow(const char* numbers, Int count, Int width) {
    return {count, {numbers, width, ~std::uint64_t{0}}};
  }

  static Int width_for(Int largest) { return (71 - __builtin_clzll(largest | 1)) / 8; }

  Int size() const { return count_; }
  Int bytes() const { return count_ * view_.width; }
  const NarrowView& view() const { return view_; }

  Int operator[](Int i) const { return number_at(view_, i); }
  void set(Int i, Int number) { set_word(i, (word(i) & ~view_.mask) | number); }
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

  NarrowInts(Int count, NarrowView view) : count_(count), view_(view) {}

  std::uint64_t word(Int i) const {
    std::uint64_t bits;
    std::memcpy(&bits, bytes_.get() + i * view_.width, sizeof bits);
    return bits;
  }
  void set_word(Int i, std::uint64_t bits) {
    std::memcpy(bytes_.get() + i * view_.width, &bits, sizeof bits);
  }

  Int count_;
  std::unique_ptr<char[]> bytes_;  // with room for a word at the last number; null if borrowed
  NarrowView view_;
};

}  // namespace tilemul
