// A convolution, one of its gradients, or pooling: GEMMs whose first operand is a window.
#pragma once

#include "base/operation.h"
#include "plan/convolution.h"

namespace tilemul {

// Its inputs are the operands, and then those of the post-ops. Only the output of a sum takes alpha
// and beta. `candidate` chooses among the plans, in a cycle. Throws std::invalid_argument.
SharedOperation make_convolution(const Convolution& convolution, int threads, Int candidate = 0);

}  // namespace tilemul
