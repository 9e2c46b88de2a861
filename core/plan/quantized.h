// The plan of a GEMM whose B is quantized weights. It follows a rule, as the few shapes of tile
// leave little to search.
#pragma once

#include <string>

#include "microkernels/weight_format.h"
#include "plan/plan.h"

namespace tilemul {

// x @ weights.T, as in a layer; or x @ weights, as in the gradient of its input. The weights
// are packed, as a QuantizedMatrix. The result is gapless and row-major, as is each row of x.
struct QuantizedProblem {
  std::string format;
  DType type;  // of x and the result
  Int rows, x_row_bytes;
  Int outputs, inputs;  // the weights' rows and columns
  bool is_gradient = false;
  int input_bits = 32;  // the fewest to which x may be rounded
  PostOps post_ops = {};
  // If it is not empty, the rows to compute, counted from the first of them.
  std::vector<Int> chosen_rows = {};
};

// The axes of such a plan. If it quantizes A, K counts quantization blocks.
constexpr int kAxisN = 0, kAxisK = 1, kAxisM = 2;

// Throws std::invalid_argument for an unknown format, a type without kernels, or a side of 0.
Plan plan_quantized(const QuantizedProblem& problem, const Isa& target, int threads);

// Cuts a plan that quantizes A anew, which changes no sum. So many threads share so many outputs,
// of this layer and of others with the same input, and `sharers` of them work on this one.
void share_quantized(Plan& plan, Int outputs, int threads, int sharers);

// For a plan that quantizes A: the length of its sum, and the format that its micro-kernel reads.
inline Int terms_of(const Plan& plan) {
  return plan.weights.is_transposed ? plan.weights.rows : plan.weights.columns;
}
inline const WeightFormat& multiplied_format(const Plan& plan) {
  return plan.weights.is_transposed ? plan.family->quantized->formats[0] : *plan.weights.format;
}

// The bytes of a packed quantization block of one row of inputs, without its scale.
inline Int input_block_bytes(const Plan& plan) { return 4 * kQuantBlock / plan.family->kr; }

// The room for a QuantizedMatrix itself, and for so many transposed columns and blocks.
constexpr Int kMatrixBytes = 64;
static_assert(sizeof(QuantizedMatrix) <= kMatrixBytes);
inline Int transposed_bytes(Int columns, Int blocks) {
  return round_up(columns, kQuantBlock) * blocks * (kQuantBlock + kScaleBytes);
}

}  // namespace tilemul
