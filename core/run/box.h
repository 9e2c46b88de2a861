// Everything needed to multiply boxes of one shape: offset tables and the kernel calls.
#pragma once

#include "run/prefetch.h"
#include "run/transfer.h"

namespace tilemul {

// How a plan's boxes are seen and fetched, whatever their shape.
struct Views {
  View of[3];
  bool prefetch[3] = {false, false, false};
  explicit Views(const Plan& plan) : of{view_of(plan, A), view_of(plan, B), view_of(plan, C)} {}
};

Epilogue epilogue_of(const Plan& plan, const Scalar& alpha, const Scalar& beta);

class Box {
 public:
  Box(const Plan& plan, const Views& views, const Extents& extents);

  // c = alpha * a * b + beta * c, each as its view sees it.
  void multiply(const char* a, const char* b, char* c, const Epilogue& epilogue,
                Prefetcher& ahead) const {
    multiply(a, b, c, segments_.data(), static_cast<Int>(segments_.size()), epilogue, ahead);
  }
  // The same over other segments of K, for a box with one K axis.
  void multiply(const char* a, const char* b, char* c, const Segment* segments, Int segment_count,
                const Epilogue& epilogue, Prefetcher& ahead) const;

  // Where C's box is summed, `buffer` or else C itself, before the first multiplication and after
  // the last. `begin` returns whether the kernel still has to apply beta.
  bool begin(const char* out, char* buffer, const Scalar& beta) const {
    if (!buffer || is_zero(beta)) return true;
    if (transfers[C].is_lossless()) transfers[C].pack(out, buffer);
    return transfers[C].is_lossless();
  }
  void end(char* out, char* buffer, const Scalar& beta) const {
    if (buffer) transfers[C].unpack(out, buffer, beta);
  }

  Int table_bytes() const;

  Transfer transfers[3];
  Runs runs[3];

 private:
  // Tiles of one size, `tiles` of them from entry `first` of a table on.
  struct Band {
    int size;
    Int first, tiles;
    Int partial_lanes;
  };
  struct Pass {
    TileKernel kernel;
    Int first_row, row_tiles, first_column, column_tiles, partial_lanes;
  };

  void list_segments(const Plan& plan, const Views& views, const Extents& extents, Int lanes);
  ShortList<Band> list_panels(const Plan& plan, const Views& views, Int lanes,
                              std::vector<Place>& packed_b);
  void list_passes(const Plan& plan, const ShortList<Band>& row_bands,
                   const ShortList<Band>& column_bands);
  static ShortList<Band> even_bands(Int count, int largest);

  std::vector<Site> sites_;
  std::vector<Row> rows_;
  std::vector<Column> columns_;
  std::vector<Segment> segments_;
  std::vector<Pass> passes_;
  Int depth_ = 1, a_step_ = 0, b_step_ = 0;
  Int fetches_ = 0;  // the chances to prefetch, for each segment
  bool b_is_whole_ = false;
};

}  // namespace tilemul
