// How large a box is along each axis.
#pragma once

#include "plan/plan.h"

namespace tilemul {

// Makes the whole problem one box, with the packing that cannot be avoided. Its cycles are those of
// data in the cache, and so a lower bound for every plan with these lanes.
void make_one_box(Plan& plan);

inline double unblocked_cycles(Plan plan) { return make_one_box(plan), plan.cycles; }

// Grows the plan's boxes to fit the cache, about `depth` steps of K deep (0: as deep as pays), and
// chooses the tile and the packing that cannot be avoided. Axes with a tag stay as they are.
void size_boxes(Plan& plan, Int depth);

// Makes boxes for the kernels that take B by patches, if those suit the plan.
bool size_for_patches(Plan& plan);

// Halves boxes until their packed copies are within kMaxPackedBox.
void bound_packed_boxes(Plan& plan);

// Cuts an axis into `count` parts, as even as its granule allows.
void cut_axis(Plan& plan, int index, Int count);

// Shrinks boxes until few axes end in a smaller one.
void limit_ragged_axes(Plan& plan);

// Gives one axis about this extent in a box. On a false, nothing changed or the box is too large to
// use.
bool resize_axis(Plan& plan, int index, Int box);

// Chooses the tile and the packing that cannot be avoided. False if the box is too large to use.
bool settle_boxes(Plan& plan);

}  // namespace tilemul
