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
    if constexpr (Width == 2) {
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

  // Calls two(entry, 0 or 1) on pairs, and then one(entry) on any last entry. Ends at `end`.
  template <class OnTwo, class OnOne>
  TILEMUL_INLINE void each(Int& entry, Int end, OnTwo two, OnOne one) const {
    // Only long rows take rounds of eight, which would cost short ones a mispredicted branch.
    if (end - entry >= 16) {
      for (; entry + 8 <= end; entry += 8) {
        prefetch(entry), two(entry, 0), two(entry + 2, 1), two(entry + 4, 0), two(entry + 6, 1);
        asm("" : "+r"(entry));  // or GCC works out afresh where the loop ends
      }
    }
    for (; entry + 4 <= end; entry += 4) {
      prefetch(entry), two(entry, 0), two(entry + 2, 1);
      asm("" : "+r"(entry));
    }
    if ((end - entry) & 2) two(entry, 0), entry += 2;
    if (entry < end) one(entry), ++entry;
  }
};

template <class T, int Width, bool IsReordered>
struct CsrSpmvOf {
  using Entries = CsrEntries<T, Width, IsReordered>;
  using Two = typename Entries::Two;
  static constexpr Int kSize = sizeof(T);

  __attribute__((noinline)) static void gather(const SpmmArgs& s) {
    const Entries entries(s);
    RowLengths lengths(s);
    const char* const x = s.by_column;
    const bool has_epilogue = s.epilogue.scales || s.epilogue.reads_c;
    Int entry = 0;
    for (char *y = s.by_row, *const end = y + s.row_count * kSize; y != end; y += kSize) {
      const Int length = lengths.next();
      Two sums[2] = {};
      entries.each(
          entry, entry + length,
          [&](Int at, int chain) __attribute__((always_inline)) {
            const auto [first, second] = entries.two_columns(at);
            const Two inputs{load<T>(x + first * kSize), load<T>(x + second * kSize)};
            sums[chain] = plus_product(sums[chain], entries.two_values(at), inputs);
          },
          [&](Int at) __attribute__((always_inline)) {
            const Two input{load<T>(x + entries.column(at) * kSize), 0};
            sums[1] = plus_product(sums[1], Two{entries.value(at), 0}, input);
          });
      const T total = total_of<T, 2>(sums[0] + sums[1]);
      __builtin_expect(has_epilogue, 0) ? store_total(s.epilogue, total, length > 0, y)
                                        : store(y, total);
    }
  }

  __attribute__((noinline)) static void scatter(const SpmmArgs& s) {
    const Entries entries(s);
    RowLengths lengths(s);
    char* const y = s.by_column;
    const T alpha = real_part<T>(s.epilogue.alpha);
    const Int first_column = s.first_column, end_column = s.end_column;
    const auto add = [&](Int column, T term) __attribute__((always_inline)) {
      store(y + column * kSize, load<T>(y + column * kSize) + term);
    };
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
      entries.each(
          entry, end,
          [&](Int at, int) __attribute__((always_inline)) {
            const auto [first, second] = entries.two_columns(at);
            const Two terms = entries.two_values(at) * factor;
            add(first, terms[0]), add(second, terms[1]);
          },
          [&](Int at) __attribute__((always_inline)) {
            add(entries.column(at), entries.value(at) * factor);
          });
    }
  }
};

template <class T>
struct CsrSpmv {
  template <bool IsReordered, class Run>
  static TILEMUL_INLINE void with_kernels(const SpmmArgs& s, Run run) {
    if constexpr (!IsReordered) {
      if (s.columns.width == 2) return run(CsrSpmvOf<T, 2, false>{});
      if (s.columns.width == 3) return run(CsrSpmvOf<T, 3, false>{});
      if (s.columns.width == 4) return run(CsrSpmvOf<T, 4, false>{});
      if (s.columns.width == 8) return run(CsrSpmvOf<T, 8, false>{});
    }
    run(CsrSpmvOf<T, 0, IsReordered>{});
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
