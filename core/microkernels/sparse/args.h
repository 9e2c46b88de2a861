// The arguments and the table of the micro-kernels for small sparse blocks.
#pragma once

#include "base/narrow_ints.h"
#include "microkernels/family.h"

namespace tilemul {

// What the kernels for single elements do differently if the columns are scattered, as in a graph.
struct ScatteredColumns {
  bool has_short_rows;  // whose ends would be mispredicted
  Int entries_ahead;    // how far ahead to prefetch the rows of the dense operand, or 0
};

// One call of an SpMM micro-kernel: some rows of every block in a run of block rows of W, times
// some dense vectors. Either kind of kernel reads W in row-major order.
// - A gather computes W x. It sums terms of `by_column` into `by_row`, and applies the epilogue.
// - A scatter computes W^T x. It adds alpha times terms of `by_row` to `by_column`.
struct SpmmArgs {
  // As in BlockIndex::Rows, from the call's first row or entry on. `positions` may have no data.
  NarrowView starts, columns, positions;
  Int row_count;  // in blocks; each row has fewer than 2^32
  Int entry_count;
  Int entries_left;  // in the index, which may go on after the call's own
  ScatteredColumns scattered;
  const char* values;  // with `positions`, the start of all; else the first block
  Int vectors;
  Int block_bytes, row_step, column_step;  // of the values
  Int block_rows, block_columns;
  Int ragged_column, ragged_width;  // the block column that the matrix's edge cuts short, or -1
  Int first_column, end_column;  // the block columns that a scatter takes; an end of -1 means all
  char* by_row;                  // the dense operand that W's rows index, from the first row on
  char* by_column;               // the one that W's columns index
  Int block_row_stride, row_stride;  // of `by_row`
  Int column_stride;                 // of `by_column`
  Epilogue epilogue;
};
using SpmmKernel = void (*)(const SpmmArgs&);

// One call of an SpGEMM micro-kernel: c += alpha * a * b, for each of a list of three blocks. The
// rows of b's blocks are contiguous, and c's blocks are so as a whole.
struct SpgemmArgs {
  const char* a;
  const char* b;
  char* c;
  const BatchOffset* products;
  Int count, depth, a_row_step, a_step, b_step;
  Int next_row;  // about how far on the next block row of c lies, for prefetching
  Epilogue epilogue;
};
using SpgemmKernel = void (*)(const SpgemmArgs&);

// From `first` up to, but not including, `end`.
struct Span {
  Int first, end;
};

// For a borrowed index, whose numbers are int32 or int64.
struct IndexKernels {
  // The end is 2^31 or more if any number is negative, or that large.
  Span (*span)(const NarrowView& numbers, Int count);
  // Whether none of these numbers, which are at least one, is negative or less than the one before.
  bool (*rises_from_zero)(const NarrowView& numbers, Int count);
};

constexpr int kMaxSpmvSide = 16, kMaxWideRegisters = 8, kMaxWideRows = 128;
constexpr int kMaxSpmmRows = 4, kSpmmWidths = 7;
constexpr int kMaxSpgemmSide = 8;

// Null where there is no kernel. The last index tells a gather (0) from a scatter (1).
struct SmallBlockKernels {
  // Times one contiguous vector, by [rows - 1][columns - 1] of a block that is contiguous too.
  SpmmKernel spmv[kMaxSpmvSide][kMaxSpmvSide][2];
  // The same for a block of any height, whose rows fill one register and reach into [i + 1].
  SpmmKernel wide_spmv[kMaxWideRegisters][2];
  // For a tile of [rows - 1] of any block, times 2^[i] interleaved vectors.
  SpmmKernel spmm[kMaxSpmmRows][kSpmmWidths][2];
  // The same for blocks of one element.
  SpmmKernel csr_spmm[kSpmmWidths][2];
  // The same for any number of real vectors that fill [i] registers and reach into one more.
  SpmmKernel wide_csr_spmm[kMaxWideRegisters][2];
  SpgemmKernel spgemm[kMaxSpgemmSide];  // by [side - 1] of the result's blocks
};

}  // namespace tilemul
