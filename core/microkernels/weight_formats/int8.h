// Weights of eight bits: each is a number from -128 to 127, times the scale of its block.
#pragma once

#include "microkernels/weight_format.h"

namespace tilemul {
namespace {

struct Int8 {
  static constexpr const char* kName = "int8";
  static constexpr int kBits = 8, kMostRowsUnrounded = 2;
  static constexpr double kLeastMeanSquare = 40 * 40;  // measured on weights with long tails

  // Four adjacent values of a word, as unsigned bytes. A word has 8 / kBits such quads.
  template <class Words>
  static TILEMUL_INLINE Words quad(Words words, int /*index*/) {
    return words;
  }
};

}  // namespace
}  // namespace tilemul
