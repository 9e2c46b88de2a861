// The rounding error in the gradient of a layer's input, for which the transposed weights are
// rounded again too. A model's hidden features differ too much in size for a sample to tell it.
#pragma once

#include <vector>

#include "ops/gemm/input_error.h"

namespace tilemul {

class GradientError final : public InputError {
 public:
  GradientError(const Plan& plan, const Arguments& arguments);
  void observe(const CacheBlock& block) override;

 private:
  // Of one quantization block of K, summed over some columns of the result.
  struct Squares {
    double scales, weights;
  };
  // Of one quantization block of one row: its scale, and the sum of its squared whole numbers.
  struct Rounded {
    float scale, squares;
  };

  bool is_within_tolerance(Int row) override;
  void note_inputs(const CacheBlock& block);
  void note_weights(const CacheBlock& block);
  void note_sums(const CacheBlock& block);

  // A group is so many columns. No cache block ends within one, so each has a single writer.
  static constexpr Int kGroup = kQuantBlock;
  Int blocks_, groups_;
  std::vector<Rounded> inputs_;   // by row and block
  std::vector<Squares> weights_;  // by group and block; in the end, the first group has the totals
  std::vector<double> sums_;      // their squares, by group and row
};

}  // namespace tilemul
