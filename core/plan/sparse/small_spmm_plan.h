// Plans SpMM for the small-block micro-kernels, which pass over the matrix once for each panel:
// some of the vectors of x and of the result.
#pragma once

#include "plan/cost/spmm_model.h"
#include "plan/sparse/spmm_plan.h"

namespace tilemul {

// x or the result, as a matrix with a column for each vector.
struct DenseMatrix {
  Int rows, row_stride, vector_stride;
  bool is_packed;  // a panel at a time, to the accumulator's type and the plan's layout
};

// How the block rows are cut. Work counts as bytes of values, and so does starting a row.
struct RowCutSizes {
  Int block_bytes, cache_block_bytes;
  Int run;   // a row with more blocks is summed so many at a time
  Int part;  // one with more is cut at each multiple of so many entries, for threads to share
};

struct SmallSpmmPlan {
  const Isa* target;
  Types types;
  bool transposed, packs_values;  // the latter to convert their type
  Int value_strides[3];           // as the kernels see them
  Int bias_stride;
  DenseMatrix x, out;
  Int vectors, panel_vectors;
  VectorLayout layout;
  // By whether the panel is the last, and whether the block row is ragged.
  std::vector<SmallTile> tiles[2][2];
  RowCutSizes cuts;
  std::optional<ScatteredColumns> if_scattered;  // nothing if that would make no difference
  double cycles;

  double panel_cycles(Int count) const { return cycles * double(count) / double(vectors); }
  Int last_panel_vectors() const { return (vectors - 1) % panel_vectors + 1; }
  Int panel_bytes(const DenseMatrix& matrix) const {
    return round_up(matrix.rows * panel_vectors * size_of(types.accumulator()), 128);
  }
};

// Nothing if those kernels cannot take the problem, or if the dense ones would be faster.
std::optional<SmallSpmmPlan> plan_small_spmm(const SparseShape& shape, const SpmmProblem& problem,
                                             const Isa& target);

// How threads share a scatter. Ranges of block columns leave the order of each sum alone. Split-K
// does not, so it never depends on the thread count.
struct ScatterShares {
  Int split_k = 1;  // parts of the block rows, each with a partial sum of the whole panel
  bool has_ranges = false;
  Int parts = 1;  // of the rows, a multiple of `split_k`; a range skips those that it does not meet
  Int tasks_per_thread = 1;
};

// A row spans about this share of the columns. The product needs `scratch_bytes`
// without any partial sums.
ScatterShares share_scatter(const SmallSpmmPlan& plan, const SparseShape& shape, double spanned,
                            Int scratch_bytes, int threads);

}  // namespace tilemul
