// A plan serves all operands of its shapes. These products check in each run whether the values and
// addresses allow a faster way, or need another.
#pragma once

#include "base/operation.h"
#include "plan/plan.h"

namespace tilemul {

// The operation for one of the problem's plans. The other arguments are those of Gemm.
SharedOperation make_gemm(const Problem& problem, const Plan& plan, int threads, int factors = 2);

// Whether that operation would mirror one triangle, if both operands were the same memory.
bool may_be_symmetric(const Plan& plan);

// Whether large complex products take the 3M method, in all threads. It is off at first.
void set_fast_complex(bool is_enabled);
bool fast_complex();

}  // namespace tilemul
