// The arguments and the table of the row kernels. Each runs one instruction over a block of rows.
#pragma once

#include "base/dtype.h"

namespace tilemul {

// From `negate` to `where` they are elementwise, in the order of their number of operands.
enum class Opcode : std::uint8_t {
  negate,
  abs,
  exp,
  log,
  sqrt,
  rsqrt,
  tanh,
  sigmoid,
  erf,
  sin,
  cos,
  relu,
  gelu,
  gelu_tanh,
  silu,
  round_float16,
  round_bfloat16,
  add,
  subtract,
  multiply,
  divide,
  maximum,
  minimum,
  less,
  less_equal,
  equal,
  not_equal,
  where,
  sum,
  max,
  load,
  gather,
  store,
  constant,
  concatenate,
};
constexpr int kElementwiseOpcodes = int(Opcode::where) + 1;
constexpr int kOpcodes = int(Opcode::concatenate) + 1;

// Element j of row i lies at bases[base] + offset + i * stride + j * step.
struct RowOperand {
  Int base, offset, stride, step;
};
struct RowArgs {
  RowOperand out, in[3];
};
// Only the kernels that load, store or copy take any type and step, on the side of the array.
// Otherwise the elements are float32, and the step is 4, or 0 for an input that is broadcast.
using RowKernel = void (*)(const RowArgs&, char* const* bases, Int rows, Int length);

struct RowKernels {
  // The result may lie exactly where an input does.
  RowKernel elementwise[kElementwiseOpcodes];
  RowKernel sum, max;
  RowKernel sum_of_products;  // with the bits of `multiply` and then `sum`
  // By type, to and from float32, or null. Those of float32 copy, with any step on both sides.
  RowKernel load[kDTypes], store[kDTypes];
  RowKernel copy_halves;
};

}  // namespace tilemul
