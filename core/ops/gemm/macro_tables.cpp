// Makes a macro-kernel: its tables, and its list of calls.
#include <cstdlib>

#include "ops/gemm/macro_kernel.h"
#include "plan/quantized.h"

namespace tilemul {
namespace {

// `moved(entry, i, j)` is the entry at index j of axis i.
template <class Table, class Moved>
void extend_by_role(Table& table, const Plan& plan, const Extents& extents, Role role,
                    Moved moved) {
  for (int i = plan.lane_axes; i < plan.axes.size(); ++i) {
    if (plan.axes[i].role != role) continue;
    extend(table, extents[i], [&](const auto& entry, Int j) { return moved(entry, i, j); });
  }
}

}  // namespace

MacroKernel::MacroKernel(const Plan& plan, const Views& views, const Extents& extents)
    : batch_{{0, 0, 0}}, rows_{{0, 0}} {
  const auto &a = views.of[A].stride, &b = views.of[B].stride, &c = views.of[C].stride;
  Int lanes = 1;
  for (int i = 0; i < plan.lane_axes; ++i) lanes *= extents[i];

  extend_by_role(batch_, plan, extents, Role::batch, [&](BatchOffset x, int i, Int j) {
    return BatchOffset{x.a + j * a[i], x.b + j * b[i], x.c + j * c[i]};
  });
  extend_by_role(rows_, plan, extents, Role::m,
                 [&](Row x, int i, Int j) { return Row{x.a + j * a[i], x.c + j * c[i]}; });
  columns_.push_back({});
  extend_by_role(columns_, plan, extents, Role::n, [&](Column x, int i, Int j) {
    return Column{0, x.b + j * b[i], x.c + j * c[i], 0, 0};
  });

  Vectors in_panels;
  if (plan.quantizes_a()) {
    list_quantized_pass(plan, extents);
  } else if (plan.kernel == Kernel::sliding) {
    list_segments(plan, views, extents, lanes);
    list_sliding_passes(plan, extents, list_panels(plan, views, lanes, in_panels));
  } else {
    list_sum(plan, views, extents, lanes);
    b_is_whole_ = views.of[B].panel_bytes > 0 || plan.partial_lanes(lanes) == 0;
    TileRanges column_ranges;
    if (plan.kernel == Kernel::dot) {
      column_ranges = even_tiles(columns_.size(), plan.nr);
      for (TileRange& range : column_ranges) range.partial_lanes = plan.partial_lanes(lanes);
    } else {
      column_ranges = list_panels(plan, views, lanes, in_panels);
    }
    list_passes(plan, column_ranges, lanes);
    if (plan.packs_b_in_tiles() && a_step_ == plan.element_bytes() && depth_ >= kStepsPerFetch)
      list_packing(plan);
  }

  for (int operand : {A, B, C}) {
    const View& view = views.of[operand];
    if (views.prefetch[operand]) runs_[operand] = Runs(plan, operand, extents);
    if (!plan.packed[operand]) continue;
    Int count = 1;
    for (int i : view.lanes) count *= extents[i];
    sources_[operand] =
        source_of(plan, operand, view, extents,
                  view.panel_bytes ? in_panels
                                   : dense_vectors(count, plan.vector_lanes(), view.element_bytes));
  }

  for (int i = 0; i < plan.axes.size() && plan.is_triangle; ++i) {
    if (plan.axes[i].role == Role::n) triangle_columns_ = extents[i], column_step_ = c[i];
  }
  if (!plan.types.post_ops.empty()) lines_ = CacheBlockLines(plan, views.of[C], extents, in_panels);
}

// Subtotals depend only on the extents along K, so the bits do not depend on the threads' shares.
void MacroKernel::list_sum(const Plan& plan, const Views& views, const Extents& extents,
                           Int lanes) {
  if (plan.cache_block().depth <= kMostTermsInARow || !plan.sums_by_subtotals())
    return list_segments(plan, views, extents, lanes);
  AxisList order;  // of the sum, fastest first
  for (int i = plan.lane_axes; i < plan.axes.size(); ++i) {
    if (plan.axes[i].role == Role::k) order.push_back(i);
  }
  if (!plan.packed[A] || !plan.packed[B])
    order.sort_by([&](int i) { return i != plan.step_axis(); });

  const auto &a = views.of[A].stride, &b = views.of[B].stride;
  Extents within = extents;  // one subtotal
  Int terms = 1;
  int cut = -1;
  for (int i : order) {
    const Int room = cut < 0 ? kMostTermsInARow / terms : 1;
    if (extents[i] > room) {
      within[i] = ceil_div(extents[i], ceil_div(extents[i], room));
      if (cut < 0) cut = i;
      if (const Int even = round_up(within[i], kStepsPerFetch); even <= room) within[i] = even;
    }
    terms *= within[i];
  }
  list_segments(plan, views, within, lanes);
  if (cut < 0) return;

  const auto of_one = segments_;
  segments_.truncate(0);
  const Int piece = within[cut];
  for (Int first = 0; first < extents[cut]; first += piece) {
    Subtotal part{of_one.size(), depth_};
    // The axis that is cut is the slowest of the segments, unless the loop has it.
    Int& count = of_one.size() > 1 ? part.segment_count : part.depth;
    count = count / piece * std::min(piece, extents[cut] - first);
    subtotals_.push_back(part);
    for (Int j = 0; j < part.segment_count; ++j)
      segments_.push_back({of_one[j].a + first * a[cut], of_one[j].b + first * b[cut]});
  }
  for (int i : order) {
    if (i == cut || within[i] == extents[i]) continue;
    extend(subtotals_, extents[i], [](Subtotal x, Int) { return x; });
    extend(segments_, extents[i],
           [&](Segment x, Int j) { return Segment{x.a + j * a[i], x.b + j * b[i]}; });
  }
  subtotals_.push_back({0, 0});
}

void MacroKernel::list_segments(const Plan& plan, const Views& views, const Extents& extents,
                                Int lanes) {
  const auto &a = views.of[A].stride, &b = views.of[B].stride;
  bool in_loop[kMaxAxes] = {};
  if (plan.kernel == Kernel::dot) {
    depth_ = lanes >> plan.lane_bits();
  } else if (int step = plan.step_axis(); step >= 0 && !plan.lists_each_tap()) {
    int first = step;
    for (int i = step - 1; i >= plan.lane_axes; --i) {
      if (plan.axes[i].role == Role::k && plan.axes[i].cache_block > 1) first = i;
    }
    if (plan.packed[A] && plan.packed[B]) step = first;
    a_step_ = a[step], b_step_ = b[step];
    // Packing can make further axes continue this one. Joining them must not reorder the sum.
    for (int i = step; i < plan.axes.size() && plan.axes[i].role == Role::k; ++i) {
      in_loop[i] = a[i] == depth_ * a_step_ && b[i] == depth_ * b_step_;
      if (in_loop[i]) depth_ *= extents[i];
      if (step != first || plan.kernel == Kernel::sliding || (!in_loop[i] && extents[i] > 1)) break;
    }
  }
  segments_.push_back({0, 0});
  for (int i = plan.lane_axes; i < plan.axes.size(); ++i) {
    if (plan.axes[i].role != Role::k || in_loop[i]) continue;
    extend(segments_, extents[i],
           [&](Segment x, Int j) { return Segment{x.a + j * a[i], x.b + j * b[i]}; });
  }
}

// Turns each column into a row of panels, each a tile wide, grouped by width. `in_panels` gets the
// vectors of the operand that is packed so, if one is.
TileRanges MacroKernel::list_panels(const Plan& plan, const Views& views, Int lanes,
                                    Vectors& in_panels) {
  const Int width = plan.vector_lanes(), element = plan.element_bytes();
  const Int vector_bytes = plan.target->vector_bytes;
  const View &b = views.of[B], &c = views.of[C];
  const Int panel_bytes = b.panel_bytes + c.panel_bytes;
  const Int lane_in_b = has(B, plan.lane_role()) ? b.element_bytes : 0;
  TileRanges ranges = even_tiles(ceil_div(lanes, width), plan.nr);
  if (TileRange& last = ranges.back(); last.size == 1 && lanes % width != 0) {
    // No neighbour in the tile to step back over.
    const TileRange narrow{0, last.first + --last.tiles, 1, lanes % width};
    if (last.tiles == 0) ranges.erase(ranges.size() - 1);
    ranges.push_back(narrow);
  }

  const auto outer = columns_;
  columns_.truncate(0);
  columns_.reserve(outer.size() * ceil_div(ceil_div(lanes, width), plan.nr));
  Int panel = 0;
  for (TileRange& range : ranges) {
    const Int vectors = std::max(range.size, 1), first_column = columns_.size();
    for (const Column& column : outer) {
      for (Int t = 0; t < range.tiles; ++t) {
        const Int first = (range.first + t * vectors) * width;
        const Int last =
            range.size > 1 ? std::min((vectors - 1) * width, lanes - width - first) : 0;
        const Int in_panel = (panel + t) * panel_bytes,
                  last_in_panel = (vectors - 1) * vector_bytes;
        columns_.push_back({first * element,
                            column.b + (b.panel_bytes ? in_panel : first * lane_in_b),
                            column.c + (c.panel_bytes ? in_panel : first * element),
                            c.panel_bytes ? last_in_panel : last * element,
                            b.panel_bytes ? last_in_panel : last * lane_in_b});
        for (Int v = 0; v < vectors && panel_bytes && &column == outer.begin(); ++v) {
          in_panels.push_back(
              {first + (v + 1 < vectors ? v * width : last), in_panel + v * vector_bytes});
        }
      }
    }
    panel += range.tiles;
    range.first = first_column;
    range.tiles *= outer.size();
  }
  return ranges;
}

// The kernel takes a whole cache block, and deals the rows to tiles itself.
void MacroKernel::list_quantized_pass(const Plan& plan, const Extents& extents) {
  depth_ = extents[kAxisK];
  segments_.push_back({0, 0});
  passes_.push_back({multiplied_format(plan).multiply, 0, rows_.size(), 0, 1, 0, 1, 1});
}

// A tile of several rows stays within the first axis of rows, which leaves some over for lower
// ones.
void MacroKernel::list_sliding_passes(const Plan& plan, const Extents& extents,
                                      const TileRanges& column_ranges) {
  const Int line = plan.mr > 1 ? extents[plan.first_row_axis()] : 1;
  const int height = static_cast<int>(std::min<Int>({plan.mr, depth_ + 1, line}));
  const Int left_over = line % height, lines = rows_.size() / line;
  const auto given = rows_;
  const Int in_whole = lines * (line - left_over);
  for (Int i = 0, whole = 0, rest = in_whole; i < given.size(); ++i)
    rows_[i % line < line - left_over ? whole++ : rest++] = given[i];
  for (const TileRange& rows : {TileRange{height, 0, in_whole / height, 0},
                                TileRange{int(left_over), in_whole, lines, 0}}) {
    for (const TileRange& columns : column_ranges) {
      if (rows.size == 0) continue;
      passes_.push_back({plan.sliding_tiles()->by_shape[rows.size - 1][columns.size], rows.first,
                         rows.tiles, columns.first, columns.tiles, columns.partial_lanes, rows.size,
                         1});
      fetches_ += batch_.size() * rows.tiles * columns.tiles;
    }
  }
}

void MacroKernel::list_passes(const Plan& plan, const TileRanges& column_ranges, Int lanes) {
  if (const MicroKernel tiny = plan.tiny_kernel(lanes, plan.nr)) {
    return passes_.push_back({tiny, 0, rows_.size(), 0, 1, 0, 1, 1});
  }
  const TileRanges row_ranges = even_tiles(rows_.size(), plan.mr);
  const bool is_dot = plan.kernel == Kernel::dot;
  if (is_dot && !plan.packed[A] && !plan.is_triangle) {
    if (decltype(rows_) dealt; deal_short_rows(rows_.begin(), row_ranges, dealt)) rows_ = dealt;
  }
  const TileTable& table = plan.tiles();
  const bool is_chained = plan.is_chained();
  const bool is_b_stationary = depth_ == table.stationary_depth && plan.is_b_stationary();
  Int stationary = 0;
  for (const TileRange& columns : column_ranges) {
    if (is_b_stationary && table.stationary[columns.size]) {
      stationary += columns.tiles;
      passes_.push_back(
          {table.stationary[columns.size], 0, rows_.size(), columns.first, columns.tiles, 0, 1, 1});
    }
  }
  const auto add = [&](const TileRange& rows, const TileRange& columns) {
    if (is_b_stationary && table.stationary[columns.size]) return;
    passes_.push_back(
        {is_chained ? table.chained[columns.size] : tile_of(table, rows.size, columns.size),
         rows.first, rows.tiles, columns.first, columns.tiles, columns.partial_lanes, rows.size,
         is_dot ? columns.size : 1});
    fetches_ += rows.tiles * columns.tiles;
  };
  for (const TileRange& rows : row_ranges) {
    for (const TileRange& columns : column_ranges) {
      if (plan.tile_rows(columns.size) == plan.mr) add(rows, columns);
    }
  }
  for (const TileRange& columns : column_ranges) {
    if (const int height = plan.tile_rows(columns.size); height != plan.mr) {
      for (const TileRange& rows : even_tiles(rows_.size(), height)) add(rows, columns);
    }
  }
  fetches_ = batch_.size() * (stationary ? stationary : fetches_ * (depth_ / kStepsPerFetch));
}

void MacroKernel::list_packing(const Plan& plan) {
  const int height = passes_[0].mr;
  for (Pass& pass : passes_) {
    const Column& column = columns_[pass.first_column];
    const Int width = pass.partial_lanes ? 0 : column.last_in_b / plan.target->vector_bytes + 1;
    if (pass.first_row == 0 && !(pass.packing = plan.tiles().packing[height - 1][width])) return;
  }
  unpacked_b_step_ = plan.axes[plan.step_axis()].stride[B];
}

Int MacroKernel::table_bytes() const {
  Int bytes = sizeof(MacroKernel) + batch_.heap_bytes() + rows_.heap_bytes() +
              columns_.heap_bytes() + segments_.heap_bytes() + passes_.heap_bytes() +
              subtotals_.heap_bytes() + lines_.heap_bytes();
  for (int operand : {A, B, C}) {
    bytes += (sources_[operand] ? sources_[operand]->table_bytes() : 0) +
             runs_[operand].starts.heap_bytes();
  }
  return bytes;
}

}  // namespace tilemul
