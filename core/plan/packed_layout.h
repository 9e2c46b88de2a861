// Where the kernel finds an operand's cache block: in place, or in its packed copy.
#pragma once

#include "plan/plan.h"

namespace tilemul {

struct View {
  ShortList<Int> stride;  // by axis
  Int element_bytes = 0;
  AxisList lanes;       // if packed
  Int bytes = 0;        // of a packed cache block
  Int panel_bytes = 0;  // if it is a row of panels, each a tile wide: the outer kernel's B, or the
                        // B-stationary kernel's C
};

// Cache blocks at the edges keep the strides of a full one, except among the lanes, which have no
// gaps.
View view_of(const Plan& plan, int operand);

// Whether two plans cut the same array into the same cache blocks, and pack each to the same bytes.
bool packs_alike(const Plan& plan, const Plan& other, int operand);

// How a plan's cache blocks are seen and fetched, whatever their shape.
struct Views {
  View of[3];
  // Whether tiles prefetch the next cache block at all, and whether from each operand's own array.
  bool prefetches = false, prefetch[3] = {false, false, false};
  explicit Views(const Plan& plan) : of{view_of(plan, A), view_of(plan, B), view_of(plan, C)} {}
};

}  // namespace tilemul
