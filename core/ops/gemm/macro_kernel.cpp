#include "ops/gemm/macro_kernel.h"

namespace tilemul {

void MacroKernel::multiply(const Plan& plan, const Int* corner, const char* a, const char* b,
                           char* c, const Epilogue& epilogue, Prefetcher& prefetcher) const {
  ShortList<BatchOffset, 256> batch;
  batch.resize(batch_.size());
  std::copy(batch_.begin(), batch_.end(), batch.begin());
  constexpr Int BatchOffset::* kOffsetIn[3] = {&BatchOffset::a, &BatchOffset::b, &BatchOffset::c};
  for (int i = plan.lane_axes; i < plan.axes.size(); ++i) {
    for (int operand : {A, B, C}) {
      const Int* const table = plan.table_of(plan.axes[i], operand);
      if (plan.axes[i].role != Role::batch || !table || plan.packed[operand]) continue;
      for (Int j = 0; j < batch.size(); ++j)
        batch[j].*kOffsetIn[operand] = table[corner[i] + j] - table[corner[i]];
    }
  }
  run_passes(a, b, c, batch.begin(), segments_.begin(), segments_.size(), epilogue, prefetcher);
}

inline TileArgs MacroKernel::args_of(const char* a, const char* b, char* c,
                                     const BatchOffset* batch, const Segment* segments,
                                     Int segment_count, const Epilogue& epilogue,
                                     Prefetcher& prefetcher) const {
  TileArgs args;
  args.a = a, args.b = b, args.c = c;
  args.segments = segments, args.segment_count = segment_count;
  args.depth = depth_, args.a_step = a_step_, args.b_step = b_step_;
  if (!subtotals_.empty())
    args.segment_count = subtotals_[0].segment_count, args.later_subtotals = &subtotals_[1];
  args.b_is_whole = b_is_whole_;
  args.unpacked_b = nullptr, args.unpacked_b_step = unpacked_b_step_;
  args.epilogue = epilogue;
  args.epilogue.scales &= segment_count > 0;  // an empty sum is zero, even times infinity
  args.batch = batch, args.batch_count = batch_.size();
  args.prefetcher = prefetcher.cursor();
  args.lines_per_fetch = prefetcher.lines_per_fetch(fetches_ * segment_count);
  return args;
}

void MacroKernel::run_passes(const char* a, const char* b, char* c, const BatchOffset* batch,
                             const Segment* segments, Int segment_count, const Epilogue& epilogue,
                             Prefetcher& prefetcher, const char* unpacked_b) const {
  TileArgs args = args_of(a, b, c, batch, segments, segment_count, epilogue, prefetcher);
  args.unpacked_b = unpacked_b;
  for (const Pass& pass : passes_) {
    args.rows = &rows_[pass.first_row], args.row_tiles = pass.row_tiles;
    args.columns = &columns_[pass.first_column], args.column_tiles = pass.column_tiles;
    args.partial_lanes = pass.partial_lanes, args.mr = pass.mr;
    if (unpacked_b && pass.packing) {
      args.row_tiles = 1;
      pass.packing(args);
      args.rows += pass.mr, args.row_tiles = pass.row_tiles - 1;
    }
    pass.kernel(args);
  }
  prefetcher.clear();
}

void MacroKernel::multiply_triangle(Int below_diagonal, const char* a, const char* b, char* c,
                                    const Epilogue& epilogue, Prefetcher& prefetcher) const {
  TileArgs args =
      args_of(a, b, c, batch_.begin(), segments_.begin(), segments_.size(), epilogue, prefetcher);
  args.row_tiles = 1, args.lines_per_fetch = std::max<Int>(args.lines_per_fetch, 2);
  for (const Pass& pass : passes_) {
    args.columns = &columns_[pass.first_column], args.column_tiles = 0;
    args.partial_lanes = pass.partial_lanes, args.mr = pass.mr;
    for (Int tile = 0; tile < pass.row_tiles; ++tile) {
      const Int first_row = pass.first_row + tile * pass.mr;
      const Int end_column = below_diagonal + first_row + pass.mr;
      while (args.column_tiles < pass.column_tiles &&
             args.columns[args.column_tiles * pass.tile_entries].c / column_step_ < end_column) {
        ++args.column_tiles;
      }
      args.rows = &rows_[first_row];
      if (args.column_tiles > 0) pass.kernel(args);
    }
  }
  prefetcher.clear();
}

}  // namespace tilemul
