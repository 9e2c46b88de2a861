// The coefficients and thresholds of the block-sparse products. `kPerX` is the cycles of one core
// for each X; other units are given. tools/cost_fit fits none of them.
#pragma once

#include <algorithm>

#include "base/dtype.h"

namespace tilemul::sparse_costs {

// From timings on Zen 3. These are the terms of SpmmModel.

constexpr double kPerLoad = 0.5, kPerStore = 1, kPerMultiplyAdd = 0.5;
constexpr double kPerChainedStep = 3;  // a multiply-add's latency, less what the next row hides
// Values and indices come from a cache of this size, or from memory, which all threads share.
constexpr double kPerCachedByte = 0.06, kPerStreamedByte = 0.2, kCachedBytes = 8 << 20;
constexpr double kExposedShare = 0.25;  // of the shorter of arithmetic and memory, which overlap
constexpr double kPerStoredSum = 2;     // for each register of finished sums
// The small-block micro-kernels.
constexpr double kPerSmallRow = 9, kPerSpmvBlock = 0.4, kPerSmallTileBlock = 2;
constexpr double kWideRowLoads = 2;  // what a row of a wide SpMV block costs beyond its own loads
constexpr double kSmallSlowdown = 1.25, kComplexSlowdown = 1.5;  // over their instructions alone
constexpr Int kLargestSmallArea = 36;  // in elements; dense tiles are as fast on larger blocks
// The dense micro-kernels, with a typical tile and cache block, whose widths are in registers.
constexpr double kPerDenseRow = 110, kPerDenseBlock = 3, kPerDenseTileBlock = 2.5;
constexpr double kDenseSlowdown = 1.15;       // over their instructions alone
constexpr double kDenseMemorySlowdown = 1.6;  // as they do not read the values in order
constexpr Int kDenseMr = 6, kDenseNr = 2, kDenseCacheBlockWidth = 8;

// All that follow were set by hand.

constexpr Int kLongestSubBlock = 128;    // in elements
constexpr double kPerAddedByte = 0.125;  // of split-K's partial sums
// The most tasks for each thread: of a product, and of work whose tasks each start with a cost.
constexpr Int kProductTasks = 16, kSetUpTasks = 8, kPackingTasks = 4, kRepackingTasks = 2;

// SpMM on the dense micro-kernels.
constexpr double kPerKernelCall = 100, kPerListedBlock = 4, kPerOutputBlock = 60;
constexpr double kPerByteBeyondL2 = 0.03;
constexpr double kGatedPackingSlowdown = 1.5;
// The steps of K in one kernel call. With more, the parts of x that it reads outgrow L1.
constexpr Int kCallDepth = 128, kCallDepthForFewVectors = 1024, kFewVectors = 4;
constexpr Int kCacheBlockWidths[] = {2, 3, 4, 6, 8, 12};  // to try, in registers
// Split-K cuts long rows into parts of about this fraction of the work, but no shorter than this.
constexpr Int kMostRowParts = 128;
constexpr double kLeastRowPartCycles = 12000;
constexpr Int kLeastRowsToPrefetch = 4;  // of a cache block; fewer hide no prefetches

// SpMM on the small-block micro-kernels.
constexpr Int kPanelRowBytes = 128;     // what the widest kernels of AVX2 take at once
constexpr Int kMostPanelVectors = 256;  // of a panel that is not packed
// Of values, which should stay in L1 while several tiles pass; and for a single tile.
constexpr Int kSmallCacheBlockBytes = 24 << 10, kStreamedCacheBlockBytes = 128 << 10;
constexpr double kGatherTaskCycles = 30000;  // at least, as each task searches for its rows
constexpr Int kLeastRunOfLongRow = 256;  // in blocks, so that storing the sums takes little time
constexpr Int kRowOverheadBytes = 64;    // of values that take as long as starting a block row
constexpr double kPerPackedElement = 1.5, kPerConversion = 0.7, kPerFloat16Conversion = 4;
constexpr double kPerPackedBlock = 30;  // to compare: the dense micro-kernels pack block by block
// Scattered columns pick rows of a dense operand. If that has so many bytes, its rows are
// prefetched so many bytes ahead, and within these bounds in entries.
constexpr Int kLeastBytesToPrefetch = 4 << 20, kBytesAhead = 4096;
constexpr Int kLeastEntriesAhead = 16, kMostEntriesAhead = 32;
// In a repeated product, the processor learns where so many rows end. Beyond that, rows that have
// fewer entries than this on average gain from kernels with fewer branches.
constexpr Int kMostPredictedRows = 16000, kShortRow[] = {24, 10};  // in a gather, and in a scatter

// Sharing a scatter among threads. A cut is a boundary between two ranges of block columns.
constexpr Int kMostColumnRanges = 256, kMostScatterSplits = 64;
// The cuts are placed by a sample of the blocks. A borrowed index is sampled in each product, and
// gets one sample for so many cycles.
constexpr Int kRangeSamples = 16 * kMostColumnRanges, kLeastRangeSamples = 64;
constexpr double kCyclesPerRangeSample = 10000;
// The rows are cut into parts of so many cycles, each with the span of its columns: for an own
// index, and for a borrowed one.
constexpr double kScatterPartCycles[] = {4000, 16000};
constexpr Int kMostScatterParts = 2048, kScannedPartsPerThread = 32;
constexpr double kScannedIndexBytesPerCycle = 16;
constexpr Int kAddedRows = 128;           // the fewest rows of the partial sums that a task adds up
constexpr double kPerPartialByte = 0.12;  // to clear a partial sum and to add it
constexpr double kPerCutRow = 80;         // to find where a cut goes through a sorted block row
constexpr double kPerFilteredEntry = 4;   // to pick a range's entries from unsorted rows
constexpr double kPerUncachedLine = 10;   // of sums that span more than kCachedBytes
// The share that partial sums may add to the work, on any number of threads: two, or more.
constexpr double kOverheadOfTwoSplits = 0.25, kOverheadOfMoreSplits = 0.03;
// Ranges alone suffice if a cut goes through at most this share of the rows, as in a banded matrix,
// or if this many cuts take no longer than the product.
constexpr double kBandedShare = 0.125, kManyCuts = 32;

// SDDMM.
constexpr double kPerSddmmCall = 150;
constexpr Int kLeastSddmmKc = 64, kMostSddmmKc = 256;
constexpr Int kLongestUnpackedStep = 128;  // in bytes between two steps of K in A
constexpr Int kSddmmBlocksAhead = 2, kSddmmPrefetchBytes = 512;  // of the result

// SpGEMM's numeric phase, on the dense and on the small-block micro-kernels.
constexpr double kPerBlockProduct = 20, kPerResultBlock = 40, kPerResultElement = 0.25;
constexpr Int kSpgemmCallBytes = 16 << 10;  // of B, which every row of tiles reads again from L1
constexpr Int kLeastSpgemmRowsToPrefetch = 8;
constexpr double kPerSmallProduct = 8, kPerSmallResultBlock = 6, kPerSmallTerm = 0.25;
// For single elements: each product, and each row of the right factor that is looked up.
constexpr double kPerAccumulatedProduct = 5, kPerVisitedRow = 20;
constexpr Int kWidestSpareAccumulator = 1 << 16;  // in columns, for a result with fewer entries
constexpr Int kProductSamples = 256;  // of the left factor's blocks, to estimate the products

// For work in which each thread has a table with an entry for every column. It takes only as many
// threads as repay their tables, which also keeps those in proportion to the result.
inline int threads_for_width(double cycles, Int width, int threads) {
  constexpr double kCyclesPerColumn = 2;
  return int(std::clamp<double>(cycles / (kCyclesPerColumn * double(width + 1)), 1, threads));
}

// Finding and filling blocks: SpGEMM's symbolic phase, and the conversion from CSR.
constexpr double kPerInsertedColumn = 10, kPerFilledElement = 4, kPerFilledByte = 0.1;
constexpr double kColumnsPerPart = 1 << 15;  // so that a part of a pattern grows within the cache
constexpr double kMostPatternParts = 1 << 12;
constexpr Int kFilledParts = 256;  // of the rows, for threads to share
constexpr double kPerNormElement = 0.25;

// Choosing a block for a CSR matrix. Each round takes so many samples, times an effort that grows
// with the matrix, and keeps so many candidates besides those of the smallest areas.
constexpr Int kRoundSamples[] = {2, 8, 40}, kRoundSurvivors[] = {10, 3, 1}, kAlwaysKeptArea = 9;
constexpr Int kElementsPerEffort = 200000, kMostEffort = 8;
// A sample counts about so many elements at most, and finding a row costs as much as so many. For
// each sample that is wanted, one part in so many of the matrix may be read.
constexpr Int kMostPerSample = 128, kElementsPerSampledRow = 8, kSampleBudgetParts = 256;
// Padding takes memory, and the estimates are rough. So a block must gain this share for each
// multiple of the matrix's size that it stores, and far more beyond so many multiples.
constexpr double kPaddingPenalty = 0.15, kMostPadding = 10;
constexpr double kPerProductCall = 3000;  // so that a small matrix gains nothing by padding

}  // namespace tilemul::sparse_costs
