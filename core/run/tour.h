// The order in which a dense product's boxes are visited, and its division into items of work.
#pragma once

#include "run/grid.h"

namespace tilemul {

// A strip is a column of boxes that share B. It finishes one box of K before it starts the next.
class Tour {
 public:
  explicit Tour(const Plan& plan);

  const Grid& grid() const { return grid_; }
  bool has_strips() const { return has_strips_; }
  Int strip_boxes() const { return strip_boxes_; }

  // An item is some boxes of the result, for one chunk of K. All are about equal work.
  Int items() const { return pieces() * chunks_; }
  Int boxes_per_item() const { return grid_.result.count() / pieces(); }

  // Whether all of a box lies above the diagonal of a triangle.
  bool omits(const Position& position) const {
    return triangle_rows_ && position.below_diagonal + triangle_rows_ <= 0;
  }

  // A stop on the way through some boxes of the result, each for its boxes of K in one chunk.
  class Stop {
   public:
    Stop(const Tour& tour, Int first_box, Int end_box, Int chunk);
    // Past the end there is a position too: a thread mostly takes the task that follows its last.
    void advance();
    bool is_past_end() const { return box >= end_; }
    bool has_position() const { return box < tour_->grid_.result.count(); }
    bool opens() const { return sum == first_sum_; }
    Int sums_left() const { return end_sum_ - sum - 1; }
    Int place_in_strip() const { return box - strip_; }

    Int chunk, box, sum;
    Position position;

   private:
    void start_strip();
    void step();
    void settle();

    const Tour* tour_;
    Int end_, first_sum_, end_sum_, strip_ = 0, strip_end_ = 0;
  };

  // Calls visit(first_stop) for each chunk that these items touch.
  template <class Visit>
  void visit_items(Int item, Int end, Visit visit) const {
    while (item < end) {
      const Int piece = item % pieces(), count = std::min(end - item, pieces() - piece);
      visit(Stop(*this, first_box(piece), first_box(piece + count), item / pieces()));
      item += count;
    }
  }

 private:
  void cut_triangle(const Plan& plan);
  Int pieces() const { return cuts_.empty() ? grid_.result.count() : Int(cuts_.size()) - 1; }
  Int first_box(Int piece) const { return cuts_.empty() ? piece : cuts_[piece]; }

  bool has_strips_;
  Grid grid_;
  Int chunks_, column_boxes_ = 1, strip_boxes_ = 1;
  Int triangle_rows_ = 0;  // of a box, if only a triangle is computed
  std::vector<Int> cuts_;  // of a triangle: the first box of each piece, and the end
};

}  // namespace tilemul
