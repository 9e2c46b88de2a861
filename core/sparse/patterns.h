// Finds the stored blocks of a product, or of a matrix that comes element by element.
#pragma once

#include <memory>

#include "sparse/block_index.h"

namespace tilemul {

// A matrix or its transpose.
struct Oriented {
  std::shared_ptr<const BlockIndex> index;
  bool transposed;

  const BlockIndex::Rows& rows() const { return index->rows(transposed); }
  Side side(int axis) const { return index->side(axis ^ transposed); }
};

// Throws std::invalid_argument unless a's columns are cut as b's rows are.
void check_inner_sides(const Oriented& a, const Oriented& b);

// The blocks that any pair of blocks adds to, in parts that follow each other.
std::vector<Pattern> pattern_of_product(const Oriented& a, const Oriented& b, int threads);

// Compressed rows, whose numbers rise. Within one, columns may be in any order, and repeat. All are
// taken to lie within the shape.
template <class Column>
struct Entries {
  Int shape[2];
  Int row_count;
  const Int *rows, *starts;
  const Column* columns;

  Int count() const { return starts[row_count]; }
};

// Also writes each entry's place among the values, and says whether any two might share one.
template <class Column>
Pattern pattern_of_entries(const Entries<Column>& entries, Side rows, Side columns, Int* places,
                           bool& may_repeat);

// The block with which a product by so many vectors is expected to be fastest.
template <class Column>
std::pair<Int, Int> fastest_block(const Entries<Column>& entries, DType accumulator, Int vectors);

}  // namespace tilemul
