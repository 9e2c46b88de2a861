// Lets a slice of a huge array be timed in memory like the slice's own.
#pragma once

#include "plan/problem.h"

namespace tilemul {

struct Room {
  Int bytes, origin;  // what an operand spans, and where in that its first element lies
};

// Shortens the strides of an operand that spans far more than it holds. What is contiguous stays
// so, and nothing else becomes so, so that a plan of the problem still fits it.
Room close_gaps(Problem& problem, int operand);

}  // namespace tilemul
