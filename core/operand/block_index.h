// The index of a BSR matrix: where its nonzero blocks are, by block row and by block column.
#pragma once

#include <mutex>
#include <vector>

#include "microkernels/sparse/args.h"
#include "plan/sparse/blocks.h"

namespace tilemul {

// Nonzero blocks in row-major order: the block rows that have any, how many, and all their columns.
template <class List>
struct PatternOf {
  List rows, lengths, columns;
};
struct Pattern : PatternOf<std::vector<std::uint32_t>> {
  void append_row(Int row, const std::uint32_t* its_columns, Int count) {
    if (count == 0) return;
    columns.insert(columns.end(), its_columns, its_columns + count);
    rows.push_back(std::uint32_t(row)), lengths.push_back(std::uint32_t(count));
  }
};
using NarrowPattern = PatternOf<NarrowInts>;

// Throws std::invalid_argument unless the blocks are in range and their rows in order.
NarrowPattern pattern_of(Side rows, Side columns, const Int* block_rows, const Int* block_columns,
                         Int count);

// The entry that stands for one of `samples` equal parts of an index. It is jittered, lest the
// samples follow a mesh's period.
inline Int sampled_entry(Int count, Int samples, Int i) {
  constexpr Int kPrime = 2654435761;
  return part_start(count, samples, i) + i * kPrime % (count / samples);
}

Int block_count(const std::vector<Pattern>& parts);
// Writes parts that follow each other as the `starts` and `columns` of an index, of any widths.
void join_parts(const std::vector<Pattern>& parts, const NarrowInts& starts,
                const NarrowInts& columns, int threads);

class BlockIndex {
 public:
  // An entry of these lists stands for one nonzero block.
  struct Rows {
    NarrowInts starts;     // each block row's first entry, and the end
    NarrowInts columns;    // each entry's block column
    NarrowInts positions;  // each entry's block among the values; empty if they are in this order

    bool is_reordered() const { return positions.size(); }
    Int position(Int entry) const { return is_reordered() ? positions[entry] : entry; }
    Int row_of(Int entry) const { return starts.first_at_least(entry + 1) - 1; }
    // Calls use(first entry, its position, count) for each run of entries with adjacent values.
    template <class Use>
    void each_run(Int first, Int end, Use use) const {
      for (Int next = first; first < end; first = next) {
        next = is_reordered() ? first + 1 : end;
        while (next < end && positions[next] == positions[next - 1] + 1) ++next;
        use(first, position(first), next - first);
      }
    }
  };

  // Blocks must be in range and in strictly row-major order, or std::invalid_argument is thrown.
  // `positions` is empty, or a permutation that gives each one's position among the values.
  BlockIndex(Side rows, Side columns, NarrowPattern pattern, NarrowInts positions = {});

  // From sorted parts that follow each other, which are taken on trust.
  BlockIndex(Side rows, Side columns, const std::vector<Pattern>& parts, int threads);

  // Reads `starts` and `columns` in place, in the order of the values. That takes no time, since
  // only the first and the last start are checked. Whoever reads more calls `check_rows` first.
  static std::shared_ptr<BlockIndex> borrow(Side rows, Side columns, NarrowInts starts,
                                            NarrowInts block_columns);
  // Throws std::invalid_argument unless these block rows lie within the index, one after another.
  void check_rows(Int first, Int end) const;
  // The block columns that these entries span, which lie in these block rows. Throws
  // std::invalid_argument if any is outside the matrix.
  Span span_of(Span entries, Span block_rows) const;
  // Both checks for the whole of a borrowed index.
  void check() const;

  // These two look at a sample of the rows. Whether most have other columns than the row before,
  // unlike those of a mesh; and the share of the columns that a few rows in succession span.
  bool is_scattered() const;
  double spanned_share() const;

  // The transposed rows are listed when they are first asked for.
  const Rows& rows(bool transposed) const;
  const SparseShape& shape() const { return shape_; }
  Side side(int axis) const { return shape_.sides[axis]; }
  Int count() const { return shape_.count; }
  Int bytes() const {
    return rows_[0].starts.bytes() + rows_[0].columns.bytes() + rows_[0].positions.bytes();
  }

 private:
  BlockIndex(const SparseShape& shape, Rows stored) : shape_(shape), rows_{std::move(stored), {}} {}
  void list_transposed() const;
  // Calls visit(first row, entries) for a sample of the runs of so many rows, unless they are
  // empty.
  template <class Visit>
  void each_sample(Int rows, Visit visit) const;

  SparseShape shape_;
  mutable Rows rows_[2];
  mutable std::once_flag lists_transposed_;
};

// Zeroes what the last block row and column hold beyond the matrix. `strides` lead to the next
// block, row and column.
void clear_overhang(const BlockIndex& index, char* values, const Int (&strides)[3],
                    Int element_bytes);

}  // namespace tilemul
