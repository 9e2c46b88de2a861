// The row kernels that reduce each row to a number, in an order that depends only on its length.
#pragma once

#include "microkernels/rows/cursor.h"
#include "microkernels/rows/functions.h"

namespace tilemul {
namespace {

template <Opcode Combine>
TILEMUL_INLINE float reduce_lanes(F32 x) {
  Vec128 parts[kVec128s];
  split(x, parts);
  const auto combine = [](Vec128 a, Vec128 b) {
    return Combine == Opcode::add ? a + b : b != b ? b : a < b ? b : a;
  };
  TILEMUL_UNROLL for (int half = kVec128s / 2; half > 0; half /= 2) {
    TILEMUL_UNROLL for (int i = 0; i < half; ++i) parts[i] = combine(parts[i], parts[i + half]);
  }
  const Vec128 four = parts[0], two = combine(four, Vec128{four[2], four[3], four[2], four[3]});
  return combine(two, Vec128{two[1], two[1], two[1], two[1]})[0];
}

// Of the products of the inputs, which have the step 4.
template <Opcode Combine, int... Input>
void reduce_rows(const RowArgs& args, char* const* bases, Int rows, Int length) {
  constexpr int kChains = 4;  // to hide the latency of an addition
  RowCursor out(args.out, bases), in[] = {{args.in[Input], bases}...};
  const F32 neutral = splat<F32>(Combine == Opcode::add ? 0.0f : -__builtin_inff());
  const Int tail = length & (kWords - 1), whole_bytes = 4 * (length - tail);
  F32 lanes;
  TILEMUL_UNROLL for (int lane = 0; lane < kWords; ++lane) lanes[lane] = float(lane);
  for (; rows > 0; --rows, out.next_row(), (in[Input].next_row(), ...)) {
    F32 chains[kChains] = {neutral, neutral, neutral, neutral};
    const auto take = [&](F32& chain, Int at) {
      chain = evaluate<Combine>(chain, (load<F32>(in[Input].row + at) * ...));
    };
    Int at = 0;
    for (; at + kChains * kVectorBytes <= whole_bytes; at += kChains * kVectorBytes) {
      TILEMUL_UNROLL for (int i = 0; i < kChains; ++i) take(chains[i], at + i * kVectorBytes);
    }
    for (; at < whole_bytes; at += kVectorBytes) take(chains[0], at);
    if (tail) {
      const F32 last = (load_tail(in[Input].row + at, tail) * ...);
      chains[1] = evaluate<Combine>(chains[1], lanes < float(tail) ? last : neutral);
    }
    const F32 all = evaluate<Combine>(evaluate<Combine>(chains[0], chains[1]),
                                      evaluate<Combine>(chains[2], chains[3]));
    store(out.row, reduce_lanes<Combine>(all));
  }
}

}  // namespace
}  // namespace tilemul
