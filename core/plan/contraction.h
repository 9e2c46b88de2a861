// From labelled arrays to the problem form.
#pragma once

#include "plan/problem.h"

namespace tilemul {

struct LabelledArray {
  Ints labels, shape, strides;  // strides in bytes
};

// C[labels] = sum of A[labels] * B[labels]. Within A or B a repeated label takes a diagonal, and
// an extent of 1 broadcasts, as in the bias, whose labels are among C's. Mismatches throw std::invalid_argument.
struct Contraction {
  LabelledArray arrays[3];
  Types types;
  LabelledArray bias = {};

  Problem problem() const;

  // For a C that does not exist yet: its shape follows from A and B, and `order` lists its axes,
  // outermost first. A size that cannot be addressed throws std::invalid_argument.
  void infer_result_shape();
  void lay_out_result(const Ints& order);
};

}  // namespace tilemul
