// SpMM micro-kernels for CSR times real vectors that fill several registers. Any number of vectors
// takes one pass, as the last register overlaps the one before it.
#pragma once

#include "microkernels/sparse/bsr_cursor.h"

namespace tilemul {
namespace {

template <class T, int Vectors>
struct WideCsrTile {
  using V = typename VectorOf<T, kVectorBytes / sizeof(T)>::Type;
  static constexpr bool kFits = Vectors > 1 && Vectors <= kRegisters / 2;
  static constexpr int kChains = Vectors <= 2 ? 2 : 1;  // to hide the latency of a multiply-add

  // The dense operand that the columns index.
  struct DenseRows {
    char* const data;
    const Int stride, last;  // `last` is the offset of a row's last register
    const Int lead;          // in the index, from an entry to the one whose row is prefetched
    const char* const last_column;

    TILEMUL_INLINE explicit DenseRows(const SpmmArgs& s)
        : data(s.by_column),
          stride(s.column_stride),
          last(s.vectors * Int{sizeof(T)} - kVectorBytes),
          lead(s.scattered.entries_ahead * s.columns.width),
          last_column(s.columns.data + (s.entries_left - 1) * s.columns.width) {}

    TILEMUL_INLINE Int place(int vector) const {
      return vector + 1 < Vectors ? vector * kVectorBytes : last;
    }
    template <class Cursor>
    TILEMUL_INLINE char* row(const Cursor& cursor, Int ahead) const {
      if (lead) {
        NarrowView later =
            view_from({cursor.column, cursor.columns.width, cursor.columns.mask}, ahead);
        later.data = last_column - later.data > lead ? later.data + lead : last_column;
        const char* const fetched = data + small_number_at(later, 0) * stride;
        prefetch_ahead<Vectors * kVectorBytes, 0>(fetched);
        __builtin_prefetch(fetched + last + kVectorBytes - 1);
      }
      return data + cursor.column_at(ahead) * stride;
    }
  };

  template <bool IsReordered>
  __attribute__((noinline)) static void gather(const SpmmArgs& s) {
    BsrCursor<IsReordered> cursor(s, s.block_bytes);
    const DenseRows x(s);
    char* y = s.by_row;
    for (Int rows = s.row_count; rows > 0; --rows, y += s.block_row_stride) {
      cursor.enter();
      const bool has_terms = cursor.left > 0;
      V sums[kChains][Vectors] = {};
      const auto step = [&](Int ahead) __attribute__((always_inline)) {
        const char* const row = x.row(cursor, ahead);
        const V factor = splat<V>(load<T>(cursor.block_at(ahead)));
        TILEMUL_UNROLL for (int j = 0; j < Vectors; ++j) {
          sums[ahead][j] = multiply_add(load<V>(row + x.place(j)), factor, sums[ahead][j]);
        }
      };
      for (; cursor.left >= kChains; cursor.skip(kChains)) {
        prefetch_ahead<1, 0>(cursor.upcoming());
        TILEMUL_UNROLL for (int i = 0; i < kChains; ++i) step(i);
      }
      if (kChains > 1 && cursor.left > 0) step(0), cursor.skip(1);
      TILEMUL_UNROLL for (int j = 0; j < Vectors; ++j) {
        V& sum = sums[0][j];
        if constexpr (kChains > 1) sum += sums[1][j];
        if (s.epilogue.scales && has_terms) sum *= real_part<T>(s.epilogue.alpha);
        if (s.epilogue.reads_c) sum += load<V>(y + x.place(j)) * real_part<T>(s.epilogue.beta);
      }
      TILEMUL_UNROLL for (int j = 0; j < Vectors; ++j) store(y + x.place(j), sums[0][j]);
    }
  }

  template <bool IsReordered>
  __attribute__((noinline)) static void scatter(const SpmmArgs& s) {
    BsrCursor<IsReordered> cursor(s, s.block_bytes);
    const DenseRows y(s);
    const char* x = s.by_row;
    const T alpha = real_part<T>(s.epilogue.alpha);
    for (Int rows = s.row_count; rows > 0; --rows, x += s.block_row_stride) {
      cursor.enter(s.first_column, s.end_column);
      V inputs[Vectors];
      TILEMUL_UNROLL for (int j = 0; j < Vectors; ++j) inputs[j] = load<V>(x + y.place(j)) * alpha;
      for (; cursor.left > 0; cursor.skip(1)) {
        prefetch_ahead<1, 0>(cursor.upcoming());
        char* const row = y.row(cursor, 0);
        const V factor = splat<V>(load<T>(cursor.block_at(0)));
        // The last register is read first, before the one that it overlaps is written.
        const V last = multiply_add(inputs[Vectors - 1], factor, load<V>(row + y.last));
        TILEMUL_UNROLL for (int j = 0; j + 1 < Vectors; ++j) {
          store(row + y.place(j), multiply_add(inputs[j], factor, load<V>(row + y.place(j))));
        }
        store(row + y.last, last);
      }
    }
  }
};

}  // namespace
}  // namespace tilemul
