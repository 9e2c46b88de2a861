#include "run/tour.h"

#include <cstdlib>

#include "plan/cost/plan_cost.h"

namespace tilemul {
namespace {

// Boxes follow the largest operand through memory.
AxisList result_order(const Plan& plan, bool has_strips) {
  AxisList order;
  for (int i = 0; i < plan.axes.size(); ++i) {
    if (plan.axes[i].role != Role::k && plan.axes[i].box < plan.axes[i].extent) order.push_back(i);
  }
  if (order.size() < 2) return order;
  int largest = C;
  for (int operand : {A, B}) {
    if (plan.footprint(operand).bytes > plan.footprint(largest).bytes) largest = operand;
  }
  order.sort_by([&](int i) {
    const Axis& axis = plan.axes[i];
    const bool is_reused = plan.boxes_of(Role::m) > 1 || plan.boxes_of(Role::n) > 1;
    const int rank = axis.role == Role::batch && is_reused ? 2 : has_strips && axis.role != Role::m;
    return std::pair(rank, std::abs(axis.stride[largest]));
  });
  return order;
}

}  // namespace

Tour::Tour(const Plan& plan)
    : has_strips_(plan.boxes_of(Role::m) > 1 && needs_strips(plan)),
      grid_(plan, result_order(plan, has_strips_)),
      chunks_(plan.k_chunks) {
  if (has_strips_) {
    column_boxes_ = plan.boxes_of(Role::m);
    const Int box_bytes =
        std::max(view_of(plan, C).bytes, plan.footprint(C).elements * plan.element_bytes());
    strip_boxes_ = std::clamp<Int>(kStripBytes / box_bytes, 1, column_boxes_);
    strip_boxes_ = ceil_div(column_boxes_, ceil_div(column_boxes_, strip_boxes_));
  }
  if (plan.is_triangle) cut_triangle(plan);
}

void Tour::cut_triangle(const Plan& plan) {
  constexpr Int kMostPieces = 4096;
  const BoxShape box = plan.box();
  const Int columns = box.columns * (plan.kernel == Kernel::dot ? 1 : box.lanes);
  const Int boxes = grid_.result.count();
  triangle_rows_ = box.rows;
  // The columns of its middle row that a box computes.
  const auto work_of = [&](Int index) {
    const Position position = grid_.result.at(index);
    return omits(position) ? 0
                           : std::clamp<Int>(position.below_diagonal + box.rows / 2, 1, columns);
  };
  Int total = 0, kept = 0;
  for (Int index = 0; index < boxes; ++index) total += work_of(index), kept += work_of(index) > 0;
  const Int pieces = std::min(kept, kMostPieces);
  for (Int index = 0, done = 0; index < boxes; done += work_of(index++)) {
    while (Int(cuts_.size()) < pieces && part_start(total, pieces, cuts_.size()) <= done)
      cuts_.push_back(index);
  }
  cuts_.resize(pieces + 1, boxes);
}

Tour::Stop::Stop(const Tour& tour, Int first_box, Int end_box, Int of_chunk)
    : chunk(of_chunk),
      box(first_box),
      tour_(&tour),
      end_(end_box),
      first_sum_(part_start(tour.grid_.sum.count(), tour.chunks_, chunk)),
      end_sum_(part_start(tour.grid_.sum.count(), tour.chunks_, chunk + 1)) {
  start_strip(), settle();
}

void Tour::Stop::start_strip() {
  sum = first_sum_, strip_ = box, strip_end_ = box + 1;
  const Int length = tour_->strip_boxes_, column = tour_->column_boxes_;
  if (end_sum_ - first_sum_ == 1 || length == 1) return;
  const Int in_column = box % column;
  strip_end_ = std::min(end_, box + std::min(length - in_column % length, column - in_column));
}

void Tour::Stop::step() {
  if (++box != strip_end_) return;
  if (++sum == end_sum_) return start_strip();
  box = strip_;
}

void Tour::Stop::settle() {
  for (; has_position(); step()) {
    position = tour_->grid_.result.at(box) + tour_->grid_.sum.at(sum);
    if (is_past_end() || !tour_->omits(position)) return;
  }
}

void Tour::Stop::advance() { step(), settle(); }

}  // namespace tilemul
