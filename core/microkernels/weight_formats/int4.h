// Weights of four bits: each is a number from -8 to 7, times the scale of its block.
#pragma once

#include "microkernels/weight_format.h"

namespace tilemul {
namespace {

struct Int4 {
  static constexpr const char* kName = "int4";
  static constexpr int kBits = 4, kMostRowsUnrounded = 0;
  static constexpr double kLeastMeanSquare = 3 * 3;

  // A word's first four values are the low halves of its bytes, and the next four the high ones.
  template <class Words>
  static TILEMUL_INLINE Words quad(Words words, int index) {
    return words >> 4 * index & 0x0f0f0f0f;
  }
};

}  // namespace
}  // namespace tilemul
