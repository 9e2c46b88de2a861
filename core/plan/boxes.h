// How large a box is along each axis.
#pragma once

#include "plan/plan.h"

namespace tilemul {

// The kernels and the packing that cannot be avoided, were the whole problem one box in cache.
double unblocked_cycles(Plan plan);

// Grows the plan's boxes to fit the cache, about `depth` steps of K deep (0: as deep as pays), and
// chooses the tile and the packing that cannot be avoided. Axes with a tag stay as they are.
void size_boxes(Plan& plan, Int depth);

// Halves boxes until their packed copies are within kMaxPackedBox.
void bound_packed_boxes(Plan& plan);

// Cuts a long sum into chunks if the result alone is too small to share. This fixes the order of
// the sum, so it does not look at the thread count.
void split_sum(Plan& plan);

// Cuts boxes of the result until `threads` get equal shares. No sum changes its order.
void share_boxes(Plan& plan, int threads);

// The number of threads that work of this many cycles keeps busy.
int threads_worth(double cycles, int threads);

// Gives one axis about this tile. On a false, nothing changed or the box is too large to use.
bool resize_axis(Plan& plan, int index, Int tile);

}  // namespace tilemul
