// SpMV micro-kernels for CSR: single elements times one contiguous real vector.
//
// Loads bound them, at three for each element. So two neighbours share the load of their values,
// and of their columns too where the width of those is a constant.
#pragma once

#include "microkernels/sparse/spmv.h"

namespace tilemul {
namespace {

// `Width` is the bytes of each column, or 0 for any. Entries count from the first of the call.
template <class T, int Width, bool IsReordered>
struct CsrEntries {
  using Two = typename VectorOf<T, 2>::Type;
  struct Columns {
    Int first, second;
  };

  const NarrowView columns, positions;
  const char* const values;

  TILEMUL_INLINE explicit CsrEntries(const SpmmArgs& s)
      : columns(s.columns), positions(s.positions), values(s.values) {}

  TILEMUL_INLINE Int column(Int entry) const { return column_at<Width>(columns, entry); }
  TILEMUL_INLINE Columns two_columns(Int entry) const {
    const char* const at = columns.data + entry * Width;
    if constexpr (Width == 1) {
      return {load<std::uint8_t>(at), load<std::uint8_t>(at + 1)};
    } else if constexpr (Width == 2) {
      const auto both = load<std::uint32_t>(at);
      return {both & 0xffff, both >> 16};
    } else if constexpr (Width == 4) {
      const auto both = load<Int>(at);
      return {static_cast<std::int32_t>(both), both >> 32};
    }
    return {column(entry), column(entry + 1)};
  }
  TILEMUL_INLINE const char* address(Int entry) const {
    return values + (IsReordered ? position_at(positions, entry) : entry) * Int{sizeof(T)};
  }
  TILEMUL_INLINE T value(Int entry) const { return load<T>(address(entry)); }
  TILEMUL_INLINE Two two_values(Int entry) const {
    return IsReordered ? Two{value(entry), value(entry + 1)} : load<Two>(address(entry));
  }
  TILEMUL_INLINE void prefetch(Int entry) const { prefetch_ahead<1, kValuesAhead>(address(entry)); }

  // Scattered loads hide the index from the hardware's prefetcher.
  TILEMUL_INLINE void prefetch_columns(Int entry) const {
    prefetch_ahead<1, kValuesAhead>(columns.data + entry * (Width ? Width : columns.width));
  }

  // Calls two(entry, 0 or 1) on pairs, in rounds of so many entries while a whole one is left.
  template <int Round, class OnTwo>
  TILEMUL_INLINE void each_round(Int& entry, Int end, OnTwo two) const {
    for (; entry + Round <= end; entry += Round) {
      prefetch(entry);
      if (Round == 8) prefetch_columns(entry);
      TILEMUL_UNROLL for (int i = 0; i < Round; i += 2) two(entry + i, i / 2 % 2);
      asm("" : "+r"(entry));  // or GCC works out afresh where the loop ends
    }
  }
};

// Only long rows take rounds of eight, which would cost short ones a mispredicted branch.
constexpr Int kLongCsrRow = 16;

template <class T, int Width, bool IsReordered>
struct CsrSpmvOf {
  using Entries = CsrEntries<T, Width, IsReordered>;
  using Two = typename Entries::Two;
  static constexpr Int kSize = sizeof(T);

  static TILEMUL_INLINE Two two_inputs(const Entries& entries, Int entry, const char* x) {
    const auto [first, second] = entries.two_columns(entry);
    return Two{load<T>(x + first * kSize), load<T>(x + second * kSize)};
  }

  // The last 0 to 3 entries of a row, with no branch on their number. It reads on into the next row
  // and masks that out, except at the end of the call.
  static TILEMUL_INLINE void add_masked(Two (&sums)[2], const Entries& entries, Int entry,
                                        Int count, Int readable, const char* x) {
    using Mask = decltype(Two{} == Two{});
    static constexpr Mask kMasks[4][2] = {{}, {{-1, 0}}, {{-1, -1}}, {{-1, -1}, {-1, 0}}};
    TILEMUL_UNROLL for (int i = 0; i < 2; ++i) {
      Two values{}, inputs{};
      if (__builtin_expect(entry + 4 <= readable, 1)) {
        values = Two(Mask(entries.two_values(entry + 2 * i)) & kMasks[count][i]);
        inputs = Two(Mask(two_inputs(entries, entry + 2 * i, x)) & kMasks[count][i]);
      } else {
        const auto read = [&](int at, T& value, T& input) {
          if (at < count)
            value = entries.value(entry + at),
            input = load<T>(x + entries.column(entry + at) * kSize);
        };
        T parts[4] = {};
        read(2 * i, parts[0], parts[2]), read(2 * i + 1, parts[1], parts[3]);
        values = Two{parts[0], parts[1]}, inputs = Two{parts[2], parts[3]};
      }
      sums[i] = plus_product(sums[i], values, inputs);
    }
  }

  __attribute__((noinline)) static void gather(const SpmmArgs& s) {
    const Entries entries(s);
    RowLengths lengths(s);
    const char* const x = s.by_column;
    const bool has_epilogue = s.epilogue.scales || s.epilogue.reads_c;
    const Int readable = s.scattered.has_short_rows ? s.entry_count : -1;
    Int entry = 0;
    for (char *y = s.by_row, *const last = y + s.row_count * kSize; y != last; y += kSize) {
      const Int length = lengths.next(), end = entry + length;
      Two sums[2] = {};
      const auto two = [&](Int at, int chain) __attribute__((always_inline)) {
        sums[chain] = plus_product(sums[chain], entries.two_values(at), two_inputs(entries, at, x));
      };
      if (length >= kLongCsrRow) entries.template each_round<8>(entry, end, two);
      entries.template each_round<4>(entry, end, two);
      if (readable >= 0) {
        entries.prefetch(entry), entries.prefetch_columns(entry);
        add_masked(sums, entries, entry, end - entry, readable, x);
      } else {
        if (length & 2) two(entry, 0);
        if (length & 1) {
          const Two input{load<T>(x + entries.column(end - 1) * kSize), 0};
          sums[1] = plus_product(sums[1], Two{entries.value(end - 1), 0}, input);
        }
      }
      entry = end;
      const T total = total_of<T, 2>(sums[0] + sums[1]);
      __builtin_expect(has_epilogue, 0) ? store_total(s.epilogue, total, length > 0, y)
                                        : store(y, total);
    }
  }

  static TILEMUL_INLINE void add(char* y, Int column, T term) {
    store(y + column * kSize, load<T>(y + column * kSize) + term);
  }

  __attribute__((noinline)) static void scatter(const SpmmArgs& s) {
    if (s.scattered.has_short_rows && s.end_column < 0) return scatter_flat(s);
    const Entries entries(s);
    RowLengths lengths(s);
    char* const y = s.by_column;
    const T alpha = real_part<T>(s.epilogue.alpha);
    const Int first_column = s.first_column, end_column = s.end_column;
    Int row_end = 0;
    for (const char *x = s.by_row, *const last = x + s.row_count * kSize; x != last; x += kSize) {
      Int entry = row_end, end = row_end += lengths.next();
      if (__builtin_expect(end_column >= 0, 0) && entry < end) {
        const auto first_from = [&](Int bound) {
          return entry + count_below(bound, end - entry,
                                     [&](Int ahead) { return entries.column(entry + ahead); });
        };
        if (entries.column(end - 1) >= end_column) end = first_from(end_column);
        if (entries.column(entry) < first_column) entry = first_from(first_column);
      }
      const T factor = load<T>(x) * alpha;
      if (end - entry >= kLongCsrRow) {
        entries.template each_round<8>(entry, end, [&](Int at, int) __attribute__((always_inline)) {
          const auto [first, second] = entries.two_columns(at);
          const Two terms = entries.two_values(at) * factor;
          add(y, first, terms[0]), add(y, second, terms[1]);
        });
      }
      for (; entry < end; ++entry) add(y, entries.column(entry), entries.value(entry) * factor);
    }
  }

  // Lists the element of x for each entry, and then adds the entries without regard to their rows.
  __attribute__((noinline)) static void scatter_flat(const SpmmArgs& s) {
    constexpr Int kBatch = 512, kSpread = 16;
    const Entries entries(s);
    RowLengths lengths(s);
    char* const y = s.by_column;
    const T alpha = real_part<T>(s.epilogue.alpha);
    T factors[kBatch + kSpread];
    Int first = 0, count = 0;
    const auto add_listed = [&]() __attribute__((always_inline)) {
      Int entry = first;
      entries.template each_round<8>(
          entry, first + count, [&](Int at, int) __attribute__((always_inline)) {
            const auto [left, right] = entries.two_columns(at);
            const Two terms =
                entries.two_values(at) * load<Two>(reinterpret_cast<char*>(factors + (at - first)));
            add(y, left, terms[0]), add(y, right, terms[1]);
          });
      for (; entry < first + count; ++entry)
        add(y, entries.column(entry), entries.value(entry) * factors[entry - first]);
      first += count, count = 0;
    };
    for (Int row = 0; row < s.row_count; ++row) {
      const auto spread =
          splat<typename Numbers<T, kSpread>::V>(load<T>(s.by_row + row * kSize) * alpha);
      Int left = lengths.next();
      do {
        TILEMUL_UNROLL for (Int at = 0; at < kSpread * kSize; at += sizeof spread)
            store(reinterpret_cast<char*>(factors + count) + at, spread);
        count += left < kSpread ? left : kSpread, left -= kSpread;
        if (count >= kBatch || (left <= 0 && row + 1 == s.row_count)) add_listed();
      } while (left > 0);
    }
  }
};

template <class T>
struct CsrSpmv {
  template <bool IsReordered, class Run>
  static TILEMUL_INLINE void with_kernels(const SpmmArgs& s, Run run) {
    if constexpr (!IsReordered && kRegisters >= 16) {  // the portable set keeps its build short
      if (s.columns.width == 1) return run(CsrSpmvOf<T, 1, false>{});
      if (s.columns.width == 2) return run(CsrSpmvOf<T, 2, false>{});
      if (s.columns.width == 3) return run(CsrSpmvOf<T, 3, false>{});
      if (s.columns.width == 4) return run(CsrSpmvOf<T, 4, false>{});
      run(CsrSpmvOf<T, 8, false>{});
    } else {
      run(CsrSpmvOf<T, 0, IsReordered>{});
    }
  }
  template <bool IsReordered>
  static void gather(const SpmmArgs& s) {
    with_kernels<IsReordered>(s, [&](auto kernels) { kernels.gather(s); });
  }
  template <bool IsReordered>
  static void scatter(const SpmmArgs& s) {
    with_kernels<IsReordered>(s, [&](auto kernels) { kernels.scatter(s); });
  }
};

}  // namespace
}  // namespace tilemul
