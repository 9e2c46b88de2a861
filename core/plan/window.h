// A sliding window: the operand of a convolution, which two axes of a problem move along together.
#pragma once

#include "base/short_list.h"

namespace tilemul {

constexpr int kMaxWindowRank = 6;

// What lies beyond the ends of a b c d. The names are those of scipy.ndimage.
enum class Border : std::uint8_t {
  constant,  // k k | a b c d | k k
  nearest,   // a a | a b c d | d d
  wrap,      // c d | a b c d | a b
  reflect,   // b a | a b c d | d c
  mirror,    // c b | a b c d | c b
};

// An axis of the array. Element i of the result takes its term j from the position
// first + i * result_step + j * sum_step, which may lie in the padding. Both steps are positive.
struct WindowAxis {
  Int size, stride;
  Int first, result_step, sum_step;
};

// The operand's address is that of the first position of each axis, and so may lie outside it.
struct Window {
  ShortList<WindowAxis, kMaxWindowRank> axes;
  bool is_padded = false;
  Border border = Border::constant;
  Scalar fill = kZero;
  Int lowest = 0, highest = 0;  // the offsets of the array's outermost elements
};

}  // namespace tilemul
