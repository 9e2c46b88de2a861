// What the kernels cost on data that is at hand, in cycles of one core.
#pragma once

#include "plan/plan.h"

namespace tilemul {

// The length of the kernel's inner loop on one of the plan's boxes.
Int inner_steps(const Plan& plan);

// The kernel's time on one box. `steps` is the length of its inner loop.
double kernel_cycles(const Plan& plan, const BoxShape& box, Int steps, int tile_rows,
                     int tile_columns);

// Gives the plan the fastest register tile for a box of this shape, and returns its cycles.
double choose_tile(Plan& plan, const BoxShape& box, Int steps);

// Packing one box of an operand, or unpacking one of C.
double move_cycles(const Plan& plan, int operand);

}  // namespace tilemul
