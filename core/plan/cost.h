// The cost model, in cycles of one core. Its figures were fitted on Zen 3; it need only rank.
#pragma once

#include "plan/plan.h"

namespace tilemul {

// The kernel's time on one box, from cache. `steps` is the length of its inner loop.
double kernel_cycles(const Plan& plan, const BoxShape& box, Int steps, int tile_rows,
                     int tile_columns);

// Gives the plan the fastest register tile for a box of this shape.
void choose_tile(Plan& plan, const BoxShape& box, Int steps);

// How much slower the kernel is for reading operands in place, `depth` steps deep.
double in_place_slowdown(const Plan& plan, const BoxShape& box, Int depth);

// Packing one box of an operand, or unpacking one of C.
double move_cycles(const Plan& plan, int operand);

// Bringing one box of an operand to the core.
double fetch_cycles(const Plan& plan, const Footprint& footprint);

double total_cycles(const Plan& plan);

// The length of the kernel's inner loop on one of the plan's boxes.
Int inner_steps(const Plan& plan);

}  // namespace tilemul
