// SpMV micro-kernels: small contiguous blocks times one contiguous real vector.
#pragma once

#include "microkernels/sparse/bsr_cursor.h"

namespace tilemul {
namespace {

template <class T>
TILEMUL_INLINE void store_total(const Epilogue& epilogue, T total, bool has_terms, char* to) {
  // An empty sum is zero, even times infinity.
  if (epilogue.scales && has_terms) total *= real_part<T>(epilogue.alpha);
  if (epilogue.reads_c) total += load<T>(to) * real_part<T>(epilogue.beta);
  store(to, total);
}

// The lanes run along a block's rows, or down a block of one column.
template <class T, int Rows, int Columns>
struct Spmv {
  static constexpr int kSize = sizeof(T), kBytes = Rows * Columns * kSize;
  static constexpr bool kIsColumn = Columns == 1;
  static constexpr int kLines = kIsColumn ? 1 : Rows, kLength = kIsColumn ? Rows : Columns;
  // How many blocks one round of the loop takes, and how many accumulators take turns to hide the
  // latency of an addition.
  static constexpr int kRound = kBytes <= 16 ? 4 : kLines <= 2 ? 2 : 1;
  static constexpr int kChains = kLines <= 2 ? 2 : 1;
  using Run = Numbers<T, kLength>;
  using Sum = std::conditional_t<kIsColumn, Run, typename Run::Folded>;

  template <class Cursor, class Step>
  static TILEMUL_INLINE void each_block(Cursor& cursor, Step step) {
    for (; cursor.left >= kRound; cursor.skip(kRound)) {
      prefetch_ahead<kRound * kBytes, 0>(cursor.upcoming());
      TILEMUL_UNROLL for (int i = 0; i < kRound; ++i) {
        step(cursor.block_at(i), cursor.column_at(i) * Columns * kSize, i % kChains);
      }
    }
    for (; kRound > 1 && cursor.left > 0; cursor.skip(1)) {
      step(cursor.block_at(0), cursor.column_at(0) * Columns * kSize, 0);
    }
  }

  template <bool IsReordered>
  __attribute__((noinline)) static void gather(const SpmmArgs& s) {
    BsrCursor<IsReordered> cursor(s, kBytes);
    const char* const x = s.by_column;
    char* y = s.by_row;
    const Int ragged_column = kIsColumn ? -1 : s.ragged_column;
    const bool has_epilogue = s.epilogue.scales || s.epilogue.reads_c;
    for (Int row = s.row_count; row > 0; --row, y += Rows * kSize) {
      cursor.enter();
      const bool has_terms = cursor.left > 0, is_ragged = cursor.sets_aside(ragged_column);
      Sum sums[kChains][kLines];
      TILEMUL_UNROLL for (int i = 0; i < kChains * kLines; ++i) {
        sums[i / kLines][i % kLines] = Sum::zero();
      }
      each_block(cursor, [&](const char* block, Int at, int chain) __attribute__((always_inline)) {
        if constexpr (kIsColumn) {
          sums[chain][0].add_scaled(Run::read(block), load<T>(x + at));
        } else {
          const Run x_part = Run::read(x + at);
          TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
            Run::read(block + i * Columns * kSize).add_terms_to(sums[chain][i], x_part);
          }
        }
      });
      const auto write = [&](char* to) __attribute__((always_inline)) {
        TILEMUL_UNROLL for (int i = 0; i < kLines; ++i) {
          if constexpr (kChains > 1) sums[0][i].add(sums[1][i]);
          if constexpr (kIsColumn) sums[0][i].write(to);
          if constexpr (!kIsColumn) store(to + i * kSize, sums[0][i].total());
        }
      };
      T totals[Rows];
      write(has_epilogue || is_ragged ? reinterpret_cast<char*>(totals) : y);
      if (has_epilogue || is_ragged)
        finish(s, totals, is_ragged ? cursor.block_at(0) : nullptr, has_terms, y);
    }
  }

  static TILEMUL_INLINE void finish(const SpmmArgs& s, const T* totals, const char* ragged,
                                    bool has_terms, char* y) {
    for (int i = 0; i < Rows; ++i) {
      T total = totals[i];
      for (Int k = 0; ragged && k < s.ragged_width; ++k) {
        total += load<T>(ragged + (i * Columns + k) * kSize) *
                 load<T>(s.by_column + (s.ragged_column * Columns + k) * kSize);
      }
      store_total(s.epilogue, total, has_terms, y + i * kSize);
    }
  }

  template <bool IsReordered>
  __attribute__((noinline)) static void scatter(const SpmmArgs& s) {
    BsrCursor<IsReordered> cursor(s, kBytes);
    const char* x = s.by_row;
    char* const y = s.by_column;
    const Int ragged_column = kIsColumn ? -1 : s.ragged_column;
    const Int first_column = s.first_column, end_column = s.end_column;
    const T alpha = real_part<T>(s.epilogue.alpha);
    for (Int row = s.row_count; row > 0; --row, x += Rows * kSize) {
      cursor.enter(first_column, end_column);
      const bool is_ragged = cursor.sets_aside(ragged_column);
      if constexpr (kIsColumn) {
        Run x_part = Run::read(x);
        x_part.scale(alpha);
        each_block(cursor, [&](const char* block, Int at, int) __attribute__((always_inline)) {
          auto terms = Run::Folded::zero();
          Run::read(block).add_terms_to(terms, x_part);
          store(y + at, load<T>(y + at) + terms.total());
        });
      } else {
        T factors[Rows];
        TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) factors[i] = load<T>(x + i * kSize) * alpha;
        each_block(cursor, [&](const char* block, Int at, int) __attribute__((always_inline)) {
          Run sum = Run::read(y + at);
          TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
            sum.add_scaled(Run::read(block + i * Columns * kSize), factors[i]);
          }
          sum.write(y + at);
        });
        for (Int k = 0; is_ragged && k < s.ragged_width; ++k) {
          char* const to = y + (ragged_column * Columns + k) * kSize;
          T sum = load<T>(to);
          TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
            sum += load<T>(cursor.block_at(0) + (i * Columns + k) * kSize) * factors[i];
          }
          store(to, sum);
        }
      }
    }
  }
};

// For blocks whose rows take `Vectors` registers. The last register of a row overlaps the one
// before it, so that no load is masked.
template <class T, int Vectors>
struct WideSpmv {
  static constexpr int kSize = sizeof(T), kLanes = kVectorBytes / kSize;
  using V = typename VectorOf<T, kLanes>::Type;

  static TILEMUL_INLINE Int place(int vector, Int row_bytes) {
    return vector + 1 < Vectors ? vector * kVectorBytes : row_bytes - kVectorBytes;
  }
  static TILEMUL_INLINE Int ragged_bytes(const SpmmArgs& s, Int at) {
    return s.ragged_width * kSize - at < kVectorBytes ? s.ragged_width * kSize - at : kVectorBytes;
  }

  template <bool IsReordered>
  __attribute__((noinline)) static void gather(const SpmmArgs& s) {
    BsrCursor<IsReordered> cursor(s, s.block_bytes);
    const Int rows = s.block_rows, row_bytes = s.block_columns * kSize;
    U32 is_new;  // the lanes of the last register that the one before it lacks
    for (int i = 0; i < kWords; ++i)
      is_new[i] = 4 * i >= Vectors * kVectorBytes - row_bytes ? ~0u : 0;
    const auto read = [&](const char* line, int j) __attribute__((always_inline)) {
      const V vector = load<V>(line + place(j, row_bytes));
      return j + 1 < Vectors ? vector : (V)((U32)vector & is_new);
    };
    char* y = s.by_row;
    for (Int row = s.row_count; row > 0; --row, y += rows * kSize) {
      cursor.enter();
      const bool has_terms = cursor.left > 0, is_ragged = cursor.sets_aside(s.ragged_column);
      V sums[kMaxWideRows];
      for (Int i = 0; i < rows; ++i) sums[i] = pinned(V{});
      for (; cursor.left > 0; cursor.skip(1)) {
        V x_part[Vectors];
        const char* const x = s.by_column + cursor.column_at(0) * row_bytes;
        TILEMUL_UNROLL for (int j = 0; j < Vectors; ++j) x_part[j] = read(x, j);
        const char* line = cursor.block_at(0);
        const Int lead = IsReordered ? cursor.upcoming() - line : kValuesAhead;
        for (V *sum = sums, *end = sums + rows; sum != end; ++sum, line += row_bytes) {
          prefetch_ahead<Vectors * kVectorBytes, 0>(line + lead);
          V terms = *sum;
          TILEMUL_UNROLL for (int j = 0; j < Vectors; ++j) terms =
              multiply_add(read(line, j), x_part[j], terms);
          *sum = terms;
        }
      }
      for (Int at = 0; is_ragged && at < s.ragged_width * kSize; at += kVectorBytes) {
        const Int bytes = ragged_bytes(s, at);
        const V x_part = (V)load_partial(s.by_column + s.ragged_column * row_bytes + at, bytes);
        for (Int i = 0; i < rows; ++i) {
          sums[i] = multiply_add((V)load_partial(cursor.block_at(0) + i * row_bytes + at, bytes),
                                 x_part, sums[i]);
        }
      }
      for (Int i = 0; i < rows; ++i) {
        store_total(s.epilogue, total_of<T, kLanes>(sums[i]), has_terms, y + i * kSize);
      }
    }
  }

  template <bool IsReordered>
  __attribute__((noinline)) static void scatter(const SpmmArgs& s) {
    BsrCursor<IsReordered> cursor(s, s.block_bytes);
    const Int rows = s.block_rows, row_bytes = s.block_columns * kSize;
    const T alpha = real_part<T>(s.epilogue.alpha);
    const char* x = s.by_row;
    for (Int row = s.row_count; row > 0; --row, x += rows * kSize) {
      cursor.enter(s.first_column, s.end_column);
      const bool is_ragged = cursor.sets_aside(s.ragged_column);
      T factors[kMaxWideRows];
      for (Int i = 0; i < rows; ++i) factors[i] = load<T>(x + i * kSize) * alpha;
      for (; cursor.left > 0; cursor.skip(1)) {
        char* const y = s.by_column + cursor.column_at(0) * row_bytes;
        // The sums start from zero and not from y, so that the next block's need not wait for them.
        V sums[Vectors];
        TILEMUL_UNROLL for (int j = 0; j < Vectors; ++j) sums[j] = V{};
        const char* line = cursor.block_at(0);
        const Int lead = IsReordered ? cursor.upcoming() - line : kValuesAhead;
        for (Int i = 0; i < rows; ++i, line += row_bytes) {
          prefetch_ahead<Vectors * kVectorBytes, 0>(line + lead);
          TILEMUL_UNROLL for (int j = 0; j < Vectors; ++j) {
            sums[j] =
                multiply_add(load<V>(line + place(j, row_bytes)), splat<V>(factors[i]), sums[j]);
          }
        }
        TILEMUL_UNROLL for (int j = 0; j < Vectors; ++j) sums[j] +=
            load<V>(y + place(j, row_bytes));
        TILEMUL_UNROLL for (int j = 0; j < Vectors; ++j) store(y + place(j, row_bytes), sums[j]);
      }
      for (Int at = 0; is_ragged && at < s.ragged_width * kSize; at += kVectorBytes) {
        const Int bytes = ragged_bytes(s, at);
        char* const y = s.by_column + s.ragged_column * row_bytes + at;
        V sum = (V)load_partial(y, bytes);
        for (Int i = 0; i < rows; ++i) {
          sum = multiply_add((V)load_partial(cursor.block_at(0) + i * row_bytes + at, bytes),
                             splat<V>(factors[i]), sum);
        }
        store_partial(y, (F32)sum, bytes);
      }
    }
  }
};

}  // namespace
}  // namespace tilemul
