// From a convolution, or one of its gradients, to problems whose first operand is a window.
#pragma once

#include <vector>

#include "plan/problem.h"

namespace tilemul {

// y[n, o, i] = sum of x[n, c, i * stride + t * dilation - padding] * w[o, c, t], over the channels
// c of o's group and the taps t. Each of i and t is any number of axes. The shape of y says how far
// the padding goes at the far end.
struct Convolution {
  struct Array {
    Ints shape, strides;  // strides in bytes
  };
  // Which array is the result. The operands are (x, w), (y, w) and (x, y).
  enum class Of : std::uint8_t { output, input_gradient, weight_gradient };

  Of result = Of::output;
  Array x, w, y;
  Ints stride, padding, dilation;
  Int groups = 1;
  Types types;  // of the operands and the result

  // These are only for the output.
  bool flips = false;       // whether the taps are taken in reverse
  bool has_weights = true;  // if not, each is 1, and w has only a shape
  Border border = Border::constant;
  Scalar fill = kZero;
  Int bias_stride = 0;
};

// Throws std::invalid_argument unless the shapes agree and every position can be addressed.
void check_shapes(const Convolution& given);

// A problem that writes some of the result, and where its A, B and C start in their arrays.
struct ConvolutionPart {
  Problem problem;
  Int offset[3] = {};
  bool swaps_operands = false;  // whether its A is the second of them
};

// Only an input's gradient has several, if there are strides: one for each phase of those, and
// first one that clears it, if the windows skip any input. Throws std::invalid_argument.
std::vector<ConvolutionPart> parts_of(const Convolution& convolution);

// The same product, as slabs along the edges of its result and then the interior, whose windows
// meet no padding. Empty if there is no such interior.
std::vector<ConvolutionPart> edges_and_interior(const ConvolutionPart& whole);

}  // namespace tilemul
