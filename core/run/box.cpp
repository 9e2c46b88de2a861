#include "run/box.h"

namespace tilemul {
namespace {

// Vectors that cover `count` contiguous lanes; the last steps back if it can.
std::vector<Place> dense_vectors(Int count, Int width, Int element_bytes) {
  std::vector<Place> vectors(ceil_div(count, width));
  for (std::size_t v = 0; v < vectors.size(); ++v) {
    const Int first = std::min<Int>(v * width, std::max<Int>(count - width, 0));
    vectors[v] = {first, first * element_bytes};
  }
  return vectors;
}

template <class Entry, class Advance>
void extend_by_role(std::vector<Entry>& table, const Plan& plan, const Extents& extents, Role role,
                    Advance advance) {
  for (int i = plan.lane_axes; i < plan.axes.size(); ++i) {
    if (plan.axes[i].role != role) continue;
    extend(table, extents[i], [&](const Entry& entry) { return advance(entry, i); });
  }
}

}  // namespace

Epilogue epilogue_of(const Plan& plan, const Scalar& alpha, const Scalar& beta) {
  return {alpha, beta, !is_one(alpha), !is_zero(beta), plan.types.conj[A], plan.types.conj[B]};
}

// Sizes differ by one at most, the smaller first.
ShortList<Box::Band> Box::even_bands(Int count, int largest) {
  const Int tiles = ceil_div(count, largest), larger = count % tiles;
  const int size = static_cast<int>(count / tiles);
  ShortList<Band> bands{{size, 0, tiles - larger, 0}};
  if (larger) bands.push_back({size + 1, (tiles - larger) * size, larger, 0});
  return bands;
}

Box::Box(const Plan& plan, const Views& views, const Extents& extents)
    : sites_{{0, 0, 0}}, rows_{{0, 0}} {
  const auto &a = views.of[A].stride, &b = views.of[B].stride, &c = views.of[C].stride;
  Int lanes = 1;
  for (int i = 0; i < plan.lane_axes; ++i) lanes *= extents[i];

  extend_by_role(sites_, plan, extents, Role::batch,
                 [&](Site x, int i) { return Site{x.a + a[i], x.b + b[i], x.c + c[i]}; });
  extend_by_role(rows_, plan, extents, Role::m,
                 [&](Row x, int i) { return Row{x.a + a[i], x.c + c[i]}; });
  columns_.push_back({});
  extend_by_role(columns_, plan, extents, Role::n,
                 [&](Column x, int i) { return Column{0, x.b + b[i], x.c + c[i], 0, 0}; });
  list_segments(plan, views, extents, lanes);

  b_is_whole_ = views.of[B].panel_bytes > 0 || lanes % plan.vector_lanes() == 0;
  std::vector<Place> packed_b;
  ShortList<Band> column_bands;
  if (plan.kernel == Kernel::dot) {
    column_bands = even_bands(static_cast<Int>(columns_.size()), plan.tile_columns);
    for (Band& band : column_bands) band.partial_lanes = lanes % plan.vector_lanes();
  } else {
    column_bands = list_panels(plan, views, lanes, packed_b);
  }

  for (int operand : {A, B, C}) {
    const View& view = views.of[operand];
    if (views.prefetch[operand]) runs[operand] = Runs(plan, operand, extents);
    if (!plan.packed[operand]) continue;
    Int count = 1;
    for (int i : view.lanes) count *= extents[i];
    transfers[operand] =
        Transfer(plan, operand, view, extents,
                 view.panel_bytes ? packed_b
                                  : dense_vectors(count, plan.vector_lanes(), view.element_bytes));
  }

  list_passes(plan, even_bands(static_cast<Int>(rows_.size()), plan.tile_rows), column_bands);
}

void Box::list_segments(const Plan& plan, const Views& views, const Extents& extents, Int lanes) {
  const auto &a = views.of[A].stride, &b = views.of[B].stride;
  bool in_loop[kMaxAxes] = {};
  if (plan.kernel == Kernel::dot) {
    depth_ = lanes / plan.vector_lanes();
  } else if (int step = plan.step_axis(); step >= 0) {
    int first = step;
    for (int i = step - 1; i >= plan.lane_axes; --i) {
      if (plan.axes[i].role == Role::k && plan.axes[i].tile > 1) first = i;
    }
    if (plan.packed[A] && plan.packed[B]) step = first;
    a_step_ = a[step], b_step_ = b[step];
    // Packing can make further axes continue this one. Joining them must not reorder the sum.
    for (int i = step; i < plan.axes.size() && plan.axes[i].role == Role::k; ++i) {
      in_loop[i] = a[i] == depth_ * a_step_ && b[i] == depth_ * b_step_;
      if (in_loop[i]) depth_ *= extents[i];
      if (step != first || (!in_loop[i] && extents[i] > 1)) break;
    }
  }
  segments_.push_back({0, 0});
  for (int i = plan.lane_axes; i < plan.axes.size(); ++i) {
    if (plan.axes[i].role != Role::k || in_loop[i]) continue;
    extend(segments_, extents[i], [&](Segment x) { return Segment{x.a + a[i], x.b + b[i]}; });
  }
}

// Turns each column into a row of panels, each a tile wide, grouped by width.
ShortList<Box::Band> Box::list_panels(const Plan& plan, const Views& views, Int lanes,
                                      std::vector<Place>& packed_b) {
  const Int width = plan.vector_lanes(), element = plan.element_bytes();
  const Int vector_bytes = plan.target->vector_bytes;
  const View& b = views.of[B];
  ShortList<Band> bands = even_bands(ceil_div(lanes, width), plan.tile_columns);
  if (Band& last = bands.back(); last.size == 1 && lanes % width != 0) {
    // No neighbour in the tile to step back over.
    const Band narrow{0, last.first + --last.tiles, 1, lanes % width};
    if (last.tiles == 0) bands.erase(bands.size() - 1);
    bands.push_back(narrow);
  }

  const std::vector<Column> outer = std::move(columns_);
  columns_.clear();
  columns_.reserve(outer.size() * ceil_div(ceil_div(lanes, width), plan.tile_columns));
  Int panel = 0;
  for (Band& band : bands) {
    const Int vectors = std::max(band.size, 1), first_column = static_cast<Int>(columns_.size());
    for (const Column& column : outer) {
      for (Int t = 0; t < band.tiles; ++t) {
        const Int first = (band.first + t * vectors) * width;
        const Int last = band.size > 1 ? std::min((vectors - 1) * width, lanes - width - first) : 0;
        const Int in_b = b.panel_bytes ? (panel + t) * b.panel_bytes : first * b.element_bytes;
        const Int last_in_b = b.panel_bytes ? (vectors - 1) * vector_bytes : last * b.element_bytes;
        columns_.push_back({first * element, column.b + in_b, column.c + first * element,
                            last * element, last_in_b});
        for (Int v = 0; v < vectors && b.panel_bytes && &column == outer.data(); ++v) {
          packed_b.push_back(
              {first + (v + 1 < vectors ? v * width : last), in_b + v * vector_bytes});
        }
      }
    }
    panel += band.tiles;
    band.first = first_column;
    band.tiles *= static_cast<Int>(outer.size());
  }
  return bands;
}

void Box::list_passes(const Plan& plan, const ShortList<Band>& row_bands,
                      const ShortList<Band>& column_bands) {
  const TileTable& table = plan.tiles();
  const bool is_chained = plan.is_chained();
  for (const Band& rows : row_bands) {
    for (const Band& columns : column_bands) {
      passes_.push_back({(is_chained ? table.chained : table.by_shape[rows.size - 1])[columns.size],
                         rows.first, rows.tiles, columns.first, columns.tiles,
                         columns.partial_lanes});
      fetches_ += rows.tiles * columns.tiles;
    }
  }
  fetches_ *= static_cast<Int>(sites_.size()) * (depth_ / kStepsPerFetch);
}

void Box::multiply(const char* a, const char* b, char* c, const Segment* segments,
                   Int segment_count, const Epilogue& epilogue, Prefetcher& ahead) const {
  Sweep sweep;
  sweep.a = a, sweep.b = b, sweep.c = c;
  sweep.segments = segments, sweep.segment_count = segment_count;
  sweep.depth = depth_, sweep.a_step = a_step_, sweep.b_step = b_step_;
  sweep.b_is_whole = b_is_whole_;
  sweep.epilogue = epilogue;
  sweep.epilogue.scales &= segment_count > 0;  // an empty sum is zero, even times infinity
  sweep.sites = sites_.data(), sweep.site_count = static_cast<Int>(sites_.size());
  sweep.ahead = ahead.cursor(), sweep.fetches_pairs = ahead.lines() > fetches_ * segment_count;
  for (const Pass& pass : passes_) {
    sweep.rows = &rows_[pass.first_row], sweep.row_tiles = pass.row_tiles;
    sweep.columns = &columns_[pass.first_column], sweep.column_tiles = pass.column_tiles;
    sweep.partial_lanes = pass.partial_lanes;

    pass.kernel(sweep);
  }
  ahead.clear();
}

Int Box::table_bytes() const {
  Int bytes = static_cast<Int>(sizeof(Box)) + bytes_of(sites_) + bytes_of(rows_) +
              bytes_of(columns_) + bytes_of(segments_) + bytes_of(passes_);
  for (int operand : {A, B, C}) {
    bytes += transfers[operand].table_bytes() + bytes_of(runs[operand].starts);
  }
  return bytes;
}

}  // namespace tilemul
