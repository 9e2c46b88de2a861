// A patch is a window's cache block, packed as the piece of the array that it covers: what
// neighbouring windows have in common is stored once, and the micro-kernel steps over it.
#pragma once

#include "plan/plan.h"

namespace tilemul {

// The positions that one step along a problem's axis moves its window.
Int window_step(const Plan& plan, const Axis& axis);

// Packs the window as a patch in which these axes are contiguous. It overlaps the windows along
// each axis for which that saves room and leaves the lanes contiguous.
void pack_as_patch(Plan& plan, const AxisList& lanes);

// Whether, as the kernel sees the window, each row of A lies one step of K after the row before.
bool has_rows_a_step_apart(const Plan& plan);

// The plan of the copy, for a cache block of these extents. Of two axes whose windows overlap, one
// counts the positions that both cover, and the other has the extent 1.
Plan patch_plan(const Plan& plan, const Ints& extents);
Plan patch_plan(const Plan& plan);

// From the strides that `patch_plan` gives a packed patch, to those of the plan's own axes.
void overlap_strides(const Plan& plan, ShortList<Int>& strides);

}  // namespace tilemul
