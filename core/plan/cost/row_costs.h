// What the row-wise operation costs, and how it is blocked. These were set by hand, not fitted.
#pragma once

#include "microkernels/rows/args.h"

namespace tilemul::row_costs {

// The bytes that a block of rows touches, which should fit L1, and the most rows that it has.
constexpr Int kBlockBytes = 32 << 10, kMaxBlockRows = 256;
// An axis with fewer rows leaves the blocks to a longer one, if the rows are short.
constexpr Int kFewRows = 8, kShortRow = 128;

// In cycles of one thread.
constexpr double kPerPass = 12, kPerRow = 2, kPerReducedRow = 8;
constexpr double kPerStridedElement = 1;
constexpr double kPerArrayByte = 1. / 32;  // between L2 and the core
constexpr double kPerLibraryCall = 20;

// For each vector of `lanes` elements.
constexpr double per_vector(Opcode opcode, Int lanes) {
  switch (opcode) {
    case Opcode::log:
    case Opcode::sin:
    case Opcode::cos:
      return kPerLibraryCall * double(lanes);
    case Opcode::erf:
    case Opcode::gelu:
    case Opcode::tanh:
      return 16;
    case Opcode::exp:
    case Opcode::rsqrt:
    case Opcode::sigmoid:
    case Opcode::gelu_tanh:
    case Opcode::silu:
      return 10;
    case Opcode::sqrt:
    case Opcode::divide:
      return 5;
    default:
      return 1.25;
  }
}

}  // namespace tilemul::row_costs
