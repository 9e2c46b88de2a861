// The plan of a GEMM whose B is quantized weights. It follows a rule, as the few shapes of tile
// leave little to search.
#pragma once

#include <string>

#include "microkernels/weight_format.h"
#include "plan/plan.h"

namespace tilemul {

// x @ weights.T, as in a layer; or x @ weights, as in the gradient of its input. The weights'
// values and scales are gapless and row-major. So is the result, and so is each row of x.
struct QuantizedProblem {
  std::string format;
  DType type;  // of x and the result
  Int rows, x_row_bytes;
  Int outputs, inputs;  // the weights' rows and columns
  bool is_gradient = false;
  int input_bits = 32;  // the fewest to which a layer's inputs may be rounded
  PostOps post_ops = {};
  // If it is not empty, the rows to compute, counted from the first of them.
  std::vector<Int> chosen_rows = {};
};

// The axes of such a plan. In a layer, K counts quantization blocks.
constexpr int kAxisN = 0, kAxisK = 1, kAxisM = 2;

// Throws std::invalid_argument for an unknown format, a type without kernels, or a side of 0.
Plan plan_quantized(const QuantizedProblem& problem, const Isa& target, int threads);

// These cut a layer's plan anew, and change no sum. The first cuts the rows, for threads that share
// so many outputs, of this layer and of others with the same input. The second is for a GEMV.
void share_rows(Plan& plan, Int outputs, int threads);
void share_outputs(Plan& plan, int threads);

// The fewest cache blocks of a layer's plan that are worth a task.
Int least_quantized_task(const Plan& plan);

// The bytes of a packed quantization block of one row of inputs, without its scale.
inline Int input_block_bytes(const Plan& plan) { return 4 * kQuantBlock / plan.family->kr; }

// The room for a copy of one panel's weights, padded to whole quantization blocks.
Int padded_panel_bytes(const Plan& plan);

}  // namespace tilemul
