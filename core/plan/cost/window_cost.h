// What a plan with a window costs, and the sizes of cache block that are worth comparing. The sizes
// were set by hand, from timings on Zen 3.
#pragma once

#include "plan/plan.h"

namespace tilemul {

namespace window_costs {

constexpr Int kMostDepth = 512;
// A row of so many vectors wastes too few lanes for a second axis of lanes to pay; and a sum of so
// many starts so seldom.
constexpr Int kVectorsOfLongRow = 24, kVectorsOfShortSum = 8;
// With more outputs for each window, the outer kernel beats the sliding one; and panels a patch.
constexpr Int kMostSlidingColumns = 2, kMostRowsOverPatch = 24;
// The vectors of a cache block in panels or in a patch, and the rows of one that is A.
constexpr Int kPanelVectors[] = {6, 12, 18, 24, 32}, kPatchVectors[] = {4, 16, 64, 256};
constexpr Int kMostRows = 384, kDepthsOfRows[] = {256, 512};
// A patch that each tile reads anew, and its result, stay in L1. Fewer rows would be mostly halo.
constexpr Int kPatchBytes[] = {12 << 10, 64 << 10}, kLeastPatchRows = 6, kLeastDotRows = 32;
// Split-K pays for a sum of so many cache blocks, and so many times as long as the result's sides.
constexpr Int kLeastSplitBlocks = 8, kSidesOfLongSum = 10;

}  // namespace window_costs

// The steps of the kernel's inner loop: the first K axis, and those that continue it.
Int steps_of(const Plan& plan);

// Gives the plan its fastest tile, and returns its cycles on one thread.
double window_cycles(Plan& plan);

}  // namespace tilemul
