// The row kernels of the elementwise instructions.
#pragma once

#include "microkernels/rows/cursor.h"
#include "microkernels/rows/functions.h"

namespace tilemul {
namespace {

// A broadcast input is read from one vector on the stack, again and again. So one loop serves any
// mix of inputs.
template <Opcode Op, int... Input>
void map_rows(const RowArgs& args, char* const* bases, Int rows, Int length) {
  RowCursor out(args.out, bases), in[] = {{args.in[Input], bases}...};
  const Int vector_steps[] = {in[Input].step * kWords...}, tail = length & (kWords - 1);
  const Int whole_bytes = 4 * (length - tail);
  F32 numbers[sizeof...(Input)];
  const auto start = [](const RowCursor& input, F32& number) -> const char* {
    if (input.step) return input.row;
    number = splat<F32>(load<float>(input.row));
    return reinterpret_cast<const char*>(&number);
  };
  for (; rows > 0; --rows, out.next_row(), (in[Input].next_row(), ...)) {
    const char* from[] = {start(in[Input], numbers[Input])...};
    char* to = out.row;
    for (char* const end = to + whole_bytes; to != end; to += kVectorBytes) {
      store(to, evaluate<Op>(load<F32>(from[Input])...));
      ((from[Input] += vector_steps[Input]), ...);
    }
    if (tail) store_tail(to, evaluate<Op>(load_tail(from[Input], tail)...), tail);
  }
}

template <Opcode Op>
constexpr RowKernel elementwise_kernel() {
  if constexpr (Op < Opcode::add) {
    return map_rows<Op, 0>;
  } else if constexpr (Op < Opcode::where) {
    return map_rows<Op, 0, 1>;
  } else {
    return map_rows<Op, 0, 1, 2>;
  }
}

}  // namespace
}  // namespace tilemul
