// The macro-kernel multiplies cache blocks of one shape. It holds their tables of offsets, the
// calls of micro-kernels that cover them, and the sources that pack them.
#pragma once

#include "operand/prefetch.h"
#include "operand/source.h"
#include "output/lines.h"
#include "plan/tile_ranges.h"

namespace tilemul {

class MacroKernel {
 public:
  MacroKernel(const Plan& plan, const Views& views, const Extents& extents);

  // c = alpha * a * b + beta * c, each as its view sees it.
  void multiply(const char* a, const char* b, char* c, const Epilogue& epilogue,
                Prefetcher& prefetcher) const {
    multiply(a, b, c, segments_.begin(), segments_.size(), epilogue, prefetcher);
  }
  // The same for a B that is not packed yet, if this cache block `packs_b`.
  bool packs_b() const { return unpacked_b_step_ != 0; }
  void multiply_and_pack(const char* a, const char* unpacked_b, char* b, char* c,
                         const Epilogue& epilogue, Prefetcher& prefetcher) const {
    run_passes(a, b, c, batch_.begin(), segments_.begin(), segments_.size(), epilogue, prefetcher,
               unpacked_b);
  }
  // The same for the cache block at `corner`, in a problem with tables.
  void multiply(const Plan& plan, const Int* corner, const char* a, const char* b, char* c,
                const Epilogue& epilogue, Prefetcher& prefetcher) const;
  // The same over other segments of K, for a cache block with one K axis.
  void multiply(const char* a, const char* b, char* c, const Segment* segments, Int segment_count,
                const Epilogue& epilogue, Prefetcher& prefetcher) const {
    run_passes(a, b, c, batch_.begin(), segments, segment_count, epilogue, prefetcher);
  }

  // For a triangle's cache block, whose first row lies this far below the diagonal: whether a part
  // of it lies above, and its product without the tiles that lie wholly there.
  bool meets_diagonal(Int below_diagonal) const { return below_diagonal + 1 < triangle_columns_; }
  void multiply_triangle(Int below_diagonal, const char* a, const char* b, char* c,
                         const Epilogue& epilogue, Prefetcher& prefetcher) const;

  const CacheBlockLines& lines() const { return lines_; }  // if there are post-ops
  const Source* source(int operand) const { return sources_[operand].get(); }  // if it is packed
  // Lists what will be read of the operand's cache block, if the views ask for that.
  void prefetch(int operand, const char* first, Prefetcher& prefetcher) const {
    prefetcher.add(first, runs_[operand]);
  }
  Int table_bytes() const;

 private:
  struct Pass {
    MicroKernel kernel;
    Int first_row, row_tiles, first_column, column_tiles, partial_lanes;
    int mr, tile_entries;           // that a tile takes from each table
    MicroKernel packing = nullptr;  // for its first row of tiles, if that packs B
  };

  void list_sum(const Plan& plan, const Views& views, const Extents& extents, Int lanes);
  void list_segments(const Plan& plan, const Views& views, const Extents& extents, Int lanes);
  TileRanges list_panels(const Plan& plan, const Views& views, Int lanes, Vectors& in_panels);
  void list_quantized_pass(const Plan& plan, const Extents& extents);
  void list_sliding_passes(const Plan& plan, const Extents& extents,
                           const TileRanges& column_ranges);
  void list_passes(const Plan& plan, const TileRanges& column_ranges, Int lanes);
  void list_packing(const Plan& plan);
  TileArgs args_of(const char* a, const char* b, char* c, const BatchOffset* batch,
                   const Segment* segments, Int segment_count, const Epilogue& epilogue,
                   Prefetcher& prefetcher) const;
  void run_passes(const char* a, const char* b, char* c, const BatchOffset* batch,
                  const Segment* segments, Int segment_count, const Epilogue& epilogue,
                  Prefetcher& prefetcher, const char* unpacked_b = nullptr) const;

  std::unique_ptr<const Source> sources_[3];
  Runs runs_[3];
  ShortList<BatchOffset, 1> batch_;
  ShortList<Row, 16> rows_;
  ShortList<Column, 4> columns_;
  ShortList<Segment, 1> segments_;
  ShortList<Subtotal, 1> subtotals_;  // none if a tile takes the whole sum at once
  ShortList<Pass, 4> passes_;
  CacheBlockLines lines_;
  Int depth_ = 1, a_step_ = 0, b_step_ = 0;
  Int unpacked_b_step_ = 0;                     // if tiles pack B
  Int fetches_ = 0;                             // the chances to prefetch, for each segment
  Int triangle_columns_ = 0, column_step_ = 0;  // how many, and how far apart in the sums
  bool b_is_whole_ = false;
};

}  // namespace tilemul
