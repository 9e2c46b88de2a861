// SpGEMM's symbolic phase: what follows from the factors' indices, without their values.
#include "operand/column_set.h"
#include "ops/spgemm/block_products.h"
#include "ops/spgemm/right_rows.h"

namespace tilemul {
namespace {

bool are_equal(Side a, Side b) { return a.size == b.size && a.block == b.block; }

void check_inner_sides(const SparseFactor& a, const SparseFactor& b) {
  if (!are_equal(a.side(1), b.side(0))) refuse("the inner sides of two sparse factors differ");
}

// As ColumnSet, but it keeps the columns in the order in which they came, or in the reverse.
template <bool IsReversed>
class ColumnList {
 public:
  explicit ColumnList(Int width)
      : marks_(width), row_(new std::uint32_t[width]), origin_(row_.get() + IsReversed * width) {}

  template <class ColumnOf>
  void insert(Int first, Int end, ColumnOf column_of) {
    std::uint32_t *const marks = marks_.data(), *next = next_, mark = mark_;
    _Pragma("GCC unroll 2") for (Int i = first; i < end; ++i) {
      const Int column = column_of(i);
      if (marks[column] == mark) continue;
      marks[column] = mark, *(IsReversed ? --next : next++) = std::uint32_t(column);
    }
    next_ = next;
  }
  void move_to_row(Pattern& pattern, Int row) {
    pattern.append_row(row, std::min(origin_, next_), std::abs(next_ - origin_));
    next_ = origin_, ++mark_;
  }

 private:
  std::vector<std::uint32_t> marks_;  // by column: the latest row that has it, counted from 1
  std::unique_ptr<std::uint32_t[]> row_;
  std::uint32_t *const origin_, *next_ = origin_;
  std::uint32_t mark_ = 1;
};

template <class Set, class Widths>
__attribute__((noinline)) void find_row(const RightRows<Widths>& given, Int row,
                                        Set& __restrict set) {
  const RightRows<Widths> right_rows = given;  // a copy, which no store can alias
  right_rows.each(
      row, [](Int) {},
      [&](Int, Span entries) {
        set.insert(entries.first, entries.end, [&](Int entry) { return right_rows.column(entry); });
      });
}

template <class Set>
std::vector<Pattern> find_product(const SparseFactor& a, const SparseFactor& b, int threads) {
  const auto find = [&](Int part, Int count, Set& set, Pattern& pattern, Worker& worker) {
    const auto first_row = [&](Int i) {
      return a.rows().starts.first_at_least(part_start(a.index->count(), count, i));
    };
    const Span rows{first_row(part), first_row(part + 1)};
    with_widths({&a.rows(), &b.rows()}, [&](auto widths) {
      const RightRows<decltype(widths)> right_rows(a, b);
      for (Int row = rows.first; row < rows.end && !worker.should_stop(); ++row)
        find_row(right_rows, row, set), set.move_to_row(pattern, row);
    });
  };
  const double products = expected_products(a, b);
  const Int width = b.side(1).blocks();
  if (!std::is_same_v<Set, ColumnSet>)  // whose table has only a bit for each column
    threads = sparse_costs::threads_for_width(sparse_costs::kPerInsertedColumn * products, width,
                                              threads);
  return find_in_parts<Set>(products, width, threads, find);
}

}  // namespace

double expected_products(const SparseFactor& a, const SparseFactor& b) {
  const NarrowInts &inner = a.rows().columns, &starts = b.rows().starts;
  const Int count = a.index->count(), samples = std::min(count, sparse_costs::kProductSamples);
  double products = 0;
  for (Int i = 0; i < samples; ++i) {
    const Int row = inner[sampled_entry(count, samples, i)];
    products += double(starts[row + 1] - starts[row]);
  }
  return samples ? products * double(count) / double(samples) : 0;
}

std::vector<Pattern> pattern_of_product(const SparseFactor& a, const SparseFactor& b,
                                        BlockOrder order, int threads) {
  check_inner_sides(a, b);
  if (order == BlockOrder::sorted) return find_product<ColumnSet>(a, b, threads);
  return order == BlockOrder::as_met ? find_product<ColumnList<false>>(a, b, threads)
                                     : find_product<ColumnList<true>>(a, b, threads);
}

void check_sides(const SpgemmProblem& problem, const BlockIndex& result) {
  const auto& [a, b] = problem.factors;
  check_inner_sides(a, b);
  if (!are_equal(a.side(0), result.side(0)) || !are_equal(b.side(1), result.side(1)))
    refuse("the result's sides are not those of the factors");
}

ProductCounts count_products(const SpgemmProblem& problem, const BlockIndex& result) {
  const auto& [a, b] = problem.factors;
  const BlockIndex::Rows &left = a.rows(), &right = b.rows();
  const NarrowInts& starts = result.rows(false).starts;
  ProductCounts counts;
  for (Int row = 0, height = result.side(0).blocks(); row < height; ++row) {
    const Int blocks = starts[row + 1] - starts[row];
    const Int most_each = b.index->shape().is_borrowed ? INT64_MAX : blocks;  // it may repeat them
    Int products = 0;
    for (Int entry = left.starts[row]; entry < left.starts[row + 1]; ++entry) {
      const Int inner = left.columns[entry];
      products += std::min(right.starts[inner + 1] - right.starts[inner], most_each);
    }
    counts.all += products, counts.longest_row = std::max(counts.longest_row, blocks);
    counts.most_in_a_row = std::max(counts.most_in_a_row, products);
  }
  return counts;
}

}  // namespace tilemul
