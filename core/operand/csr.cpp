#include "operand/csr.h"

#include "operand/column_set.h"
#include "plan/sparse/block_choice.h"

namespace tilemul {

// Divides an element's column by a block's width, with a multiplication.
class Divider {
 public:
  explicit Divider(Int divisor) : reciprocal_(divisor > 1 ? ~std::uint64_t{0} / divisor + 1 : 0) {}

  // This is exact, as a matrix's size times its block's fits 64 bits.
  Int operator()(Int number) const {
    __extension__ using Wide = unsigned __int128;
    return reciprocal_ ? Int(Wide{reciprocal_} * std::uint64_t(number) >> 64) : number;
  }

 private:
  std::uint64_t reciprocal_;
};

namespace {

// Appends a row whose columns never fall, which needs no set, and returns whether this was one.
template <class ColumnOf>
bool append_if_sorted(Pattern& pattern, Int row, Int first, Int end, ColumnOf column_of) {
  const std::size_t before = pattern.columns.size();
  pattern.columns.resize(before + (end - first));
  std::uint32_t* const columns = pattern.columns.data() + before;
  Int count = 0;
  bool falls = false;
  for (Int e = first, previous = -1; e < end; ++e) {
    const Int column = column_of(e);
    columns[count] = static_cast<std::uint32_t>(column);
    count += column != previous, falls |= column < previous, previous = column;
  }
  pattern.columns.resize(before + (falls ? 0 : count));
  if (!falls && count > 0) pattern.rows.push_back(row), pattern.lengths.push_back(count);
  return !falls;
}

// Estimates the blocks per stored element. It samples at most `wanted` elements, spread evenly, and
// counts the blocks in the block row of each.
template <class Column>
double sample_blocks(const Csr<Column>& csr, Int height, Int width, Int wanted, ColumnSet& set) {
  using namespace sparse_costs;
  constexpr double kGoldenRatio = 0.6180339887498949;  // never in step with a mesh's period
  const Divider block_of(width);
  const Int* const starts = csr.starts;
  double ratios = 0, samples = 0, place = 0.5;
  bool are_full = true;
  const Int budget = csr.count() * wanted / kSampleBudgetParts;
  for (Int seen = 0; samples < double(wanted) && seen <= budget;
       ++samples, place += kGoldenRatio, place -= place >= 1) {
    const Int element = Int(place * double(csr.count() - 1));
    const Int own = std::upper_bound(starts, starts + csr.row_count, element) - starts - 1;
    const Int top = csr.rows[own] / height * height;
    Int first = own, end = own;
    while (first > 0 && csr.rows[first - 1] >= top) --first;
    while (end < csr.row_count && csr.rows[end] < top + height) ++end;

    // Only some block columns of a long block row are counted.
    const bool is_long = starts[end] - starts[first] > kMostPerSample;
    const Int far = std::min(element + kMostPerSample / height, starts[own + 1] - 1);
    const Int left = block_of(csr.columns[element]) * width;
    const Int right = (block_of(csr.columns[far]) + 1) * width;
    Int count = 0;
    for (Int i = first; i < end; ++i) {
      const Column *from = csr.columns + starts[i], *to = csr.columns + starts[i + 1];
      if (is_long) from = std::lower_bound(from, to, left), to = std::lower_bound(from, to, right);
      set.insert(0, to - from, [&](Int e) { return block_of(from[e]); });
      count += to - from;
    }
    const Int blocks = set.take_count();
    ratios += count ? double(blocks) / double(count) : 1;
    are_full &= count == blocks * height * width;
    seen += count + kElementsPerSampledRow * (end - first + 2);
  }
  if (are_full) return ratios / samples;
  // Samples seldom meet the nearly empty blocks, which may be most of them. So one is assumed.
  return (ratios + 1 / double(std::max(height, width))) / (samples + 1);
}

}  // namespace

template <class Column>
std::pair<Int, Int> Csr<Column>::fastest_block(DType accumulator, Int vectors) const {
  ColumnSet set(std::min(shape[1], Side::kMaxBlocks));
  return choose_block(shape, count(), accumulator, vectors, isa(),
                      [&](Int height, Int width, Int samples) {
                        return sample_blocks(*this, height, width, samples, set);
                      });
}

template <class Column>
Int Csr<Column>::start_of_part(Int part, Int parts, Int height) const {
  if (part == 0 || part == parts) return part ? row_count : 0;
  const Int i =
      std::lower_bound(starts, starts + row_count, part_start(count(), parts, part)) - starts;
  return i == row_count ? i : std::lower_bound(rows, rows + i, rows[i] / height * height) - rows;
}

template <class Column>
std::vector<Pattern> Csr<Column>::find_blocks(Int height, Int width, int threads) const {
  const Side down{shape[0], height}, across{shape[1], width};
  down.check(), across.check();
  const auto find = [&](Int part, Int parts, ColumnSet& set, Pattern& pattern, Worker& worker) {
    const auto column_of = [given = columns, block_of = Divider(width)](Int e) {
      return block_of(given[e]);
    };
    const Int last = start_of_part(part + 1, parts, height);
    for (Int i = start_of_part(part, parts, height); i < last && !worker.should_stop();) {
      const Int row = rows[i] / height, first = starts[i];
      while (i < last && rows[i] < (row + 1) * height) ++i;
      if (height == 1 && append_if_sorted(pattern, row, first, starts[i], column_of)) continue;
      set.insert(first, starts[i], column_of);
      set.move_to_row(pattern, row);
    }
  };
  return find_in_parts<ColumnSet>(double(count()), across.blocks(), threads, find);
}

template <class Column>
template <class T, bool IsSingle>
void Csr<Column>::fill_rows(const BlockIndex& index, Int first, Int end, Int numbers, const T* data,
                            T* values, Int* origins) const {
  const BlockIndex::Rows& stored = index.rows(false);
  const Int height = index.side(0).block, width = index.side(1).block, area = height * width;
  const Divider block_of(width);
  if (IsSingle) numbers = 1;
  while (first < end) {
    const Int row = rows[first] / height, from = stored.starts[row], to = stored.starts[row + 1];
    bool is_in_order = area == 1;
    for (Int e = starts[first] + 1; is_in_order && e < starts[first + 1]; ++e) {
      is_in_order = columns[e - 1] < columns[e];
    }
    if (is_in_order) {
      std::copy_n(data + starts[first++] * numbers, (to - from) * numbers, values + from * numbers);
      continue;
    }
    std::fill(values + from * area * numbers, values + to * area * numbers, T{});
    // Where each block lies among the values, less its first column: an element's column is added.
    for (Int block = from; block < to; ++block) {
      const Int column = stored.columns[block];
      origins[column] = block * area - column * width;
    }
    for (; first < end && rows[first] < (row + 1) * height; ++first) {
      const Int line = (rows[first] - row * height) * width;
      for (Int e = starts[first], last = starts[first + 1]; e < last; ++e) {
        T* const sum = values + (origins[block_of(columns[e])] + line + columns[e]) * numbers;
        for (Int i = 0; i < numbers; ++i) sum[i] += data[e * numbers + i];
      }
    }
  }
}

template <class Column>
void Csr<Column>::fill(const BlockIndex& index, DType type, Int numbers, const char* data,
                       char* values, int threads) const {
  using namespace sparse_costs;
  const Int height = index.side(0).block;
  const double bytes = double(index.count()) * double(height * index.side(1).block) *
                       double(numbers * size_of(type));
  const Work work{kFilledParts, kPerFilledElement * double(count()) + kPerFilledByte * bytes,
                  kSetUpTasks};
  const auto fill_with = [&](auto zero) {
    using T = decltype(zero);
    const auto filler = numbers == 1 ? &Csr::fill_rows<T, true> : &Csr::fill_rows<T, false>;
    work.share(threads, index.side(1).blocks() * sizeof(Int),
               [&](Int part, Int end, Worker& worker) {
                 (this->*filler)(index, start_of_part(part, kFilledParts, height),
                                 start_of_part(end, kFilledParts, height), numbers,
                                 reinterpret_cast<const T*>(data), reinterpret_cast<T*>(values),
                                 reinterpret_cast<Int*>(worker.scratch));
               });
  };
  if (!is_integer(type)) return type == DType::float32 ? fill_with(0.0f) : fill_with(0.0);
  if (size_of(type) < 4)
    return size_of(type) == 1 ? fill_with(std::uint8_t{}) : fill_with(std::uint16_t{});
  size_of(type) == 4 ? fill_with(std::uint32_t{}) : fill_with(std::uint64_t{});
}

template struct Csr<std::int32_t>;
template struct Csr<Int>;

}  // namespace tilemul
