// The thresholds of the dense GEMM that the fitted cost model does not cover. They were set by
// hand, from timings on Zen 3 and Zen 5.
#pragma once

#include "base/dtype.h"

namespace tilemul {

// The fewest threads that share packed cache blocks. Two lose less by each packing its own copy
// than by reading from each other's caches.
constexpr Int kLeastSharers = 3;
// A task within a strip fetches B anew, and unless B is shared packs it anew. So many rows repay
// that.
constexpr Int kRowsToRepayFetching = 48, kRowsToRepayPacking = 512;
// Packing then still takes 6% of the time, so tasks grow as long as each thread has so many.
constexpr Int kRowsToHidePacking = 4096, kTasksOfLongStrips = 6;
// For each thread, in a convolution whose strips cross several cache blocks of K.
constexpr Int kTasksOfStrips = 4;
// A convolution prefetches a stack of images that is so many times as large as L2.
constexpr double kL2sOfImages = 4;
// Of adding up split-K's partial sums.
constexpr double kPartialBytesPerCycle = 8;

// With a smaller side, a shorter sum or fewer cycles, mirroring a triangle costs what it saves.
constexpr Int kLeastMirroredSide = 24, kLeastMirroredVectorsOfDepth = 6;
constexpr double kLeastMirroredCycles = 10000;

// With a shorter side, the 3M method's packing costs what its three products save. It also has to
// be estimated at less than this share of the ordinary product's time, so that it never loses.
constexpr Int kLeastSideOfThreeProducts = 64;
constexpr double kMostTimeOfThreeProducts = 0.95;

// Scanning an operand for bytes above 127 pays if each byte is used so often, in so many terms.
constexpr Int kLeastUsesOfScannedByte = 16;
constexpr double kLeastTermsToScan = 1 << 16;

// A new plan's tables are in no helper's cache yet, so a helper needs so many times the usual work.
constexpr double kColdPlanWorkFactor = 2;

// An offset table whose runs of adjacent elements are this long on average is planned as
// contiguous.
constexpr Int kLongRunOfOffsets = 8;
// Sorting an axis for one operand may spoil the others' even steps if it is so many times as large.
constexpr double kSizeToSpoilSteps = 4;

}  // namespace tilemul
