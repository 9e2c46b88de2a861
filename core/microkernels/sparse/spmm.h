// SpMM micro-kernels for small blocks and a few vectors, of any type.
#pragma once

#include "microkernels/sparse/bsr_cursor.h"

namespace tilemul {
namespace {

// A tile of `Rows` rows of each block times `Width` interleaved vectors. The lanes run across the
// vectors, and each element of a block is broadcast. A complex number has two `Parts`. With
// `IsCsr`, a block is one element.
template <class T, int Parts, int Rows, int Width, bool IsCsr>
struct SpmmTile {
  using Run = Numbers<T, Width * Parts>;
  using V = typename Run::V;
  static constexpr int kSumRegisters = Rows * Parts * Run::kRegisterCount;
  static constexpr int kMostRegisters = IsCsr && Parts == 1 ? 1 : 4;  // WideCsrTile takes more
  static constexpr bool kHoldsRun = kSumRegisters + Run::kRegisterCount + 2 <= kRegisters;
  // Otherwise the factors stay in registers, and the run passes through one register at a time.
  static constexpr bool kHoldsFactors =
      !kHoldsRun && Parts == 1 && kSumRegisters + Rows + 1 <= kRegisters;
  static constexpr bool kFits =
      Run::kRegisterCount <= kMostRegisters && (kHoldsRun || kHoldsFactors);
  static constexpr int kChains = IsCsr && kSumRegisters <= 2 ? 2 : 1;

  template <bool IsReordered>
  __attribute__((noinline)) static void gather(const SpmmArgs& s) {
    BsrCursor<IsReordered> cursor(s, s.block_bytes);
    const char* const x = s.by_column;
    char* y = s.by_row;
    const Int row_step = s.row_step, column_step = s.column_step, x_step = s.column_stride;
    const Int fetch_step = IsCsr ? 0 : s.block_rows * column_step;
    const Int depth = IsCsr ? 1 : s.block_columns, x_block = depth * x_step;
    for (Int row = s.row_count; row > 0; --row, y += s.block_row_stride) {
      cursor.enter();
      const bool has_terms = cursor.left > 0;
      Run sums[kChains][Rows][Parts];
      TILEMUL_UNROLL for (int i = 0; i < kChains * Rows * Parts; ++i) {
        sums[i / Parts / Rows][i / Parts % Rows][i % Parts] = Run::zero();
      }
      const auto step = [&](const char* w, const char* at,
                            int chain) __attribute__((always_inline)) {
        if constexpr (kHoldsFactors) {
          V factors[Rows];
          TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) factors[i] =
              splat<V>(load<T>(w + i * row_step));
          TILEMUL_UNROLL for (int j = 0; j < Run::kVectors; ++j) {
            const V x_part = load<V>(at + j * sizeof(V));
            TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
              V& sum = sums[chain][i][0].vectors[j];
              sum = plus_product(sum, x_part, factors[i]);
            }
          }
          return;
        }
        const Run x_part = Run::read(at);
        TILEMUL_UNROLL for (int i = 0; i < Rows * Parts; ++i) {
          sums[chain][i / Parts][i % Parts].add_scaled(
              x_part, load<T>(w + i / Parts * row_step + i % Parts * sizeof(T)));
        }
      };
      for (; kChains > 1 && cursor.left >= 2; cursor.skip(2)) {
        prefetch_ahead<1, 0>(cursor.upcoming());
        step(cursor.block_at(0), x + cursor.column_at(0) * x_block, 0);
        step(cursor.block_at(1), x + cursor.column_at(1) * x_block, kChains - 1);
      }
      for (; cursor.left > 0; cursor.skip(1)) {
        const Int column = cursor.column_at(0);
        const char *w = cursor.block_at(0), *at = x + column * x_block;
        const char* fetched = cursor.upcoming();
        Int steps = IsCsr || column != s.ragged_column ? depth : s.ragged_width;
        do {
          prefetch_ahead<1, 0>(fetched), fetched += fetch_step;
          step(w, at, 0);
          w += column_step, at += x_step;
        } while (--steps);
      }
      TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
        TILEMUL_UNROLL for (int p = 0; p < Parts * (kChains - 1); ++p) {
          sums[0][i][p].add(sums[kChains - 1][i][p]);
        }
        Run sum = finished(sums[0][i], s.epilogue.conj_a);
        char* const to = y + i * s.row_stride;
        if (s.epilogue.scales && has_terms) sum = times<Parts>(sum, s.epilogue.alpha);
        if (s.epilogue.reads_c) sum.add(times<Parts>(Run::read(to), s.epilogue.beta));
        sum.write(to);
      }
    }
  }

  template <bool IsReordered>
  __attribute__((noinline)) static void scatter(const SpmmArgs& s) {
    BsrCursor<IsReordered> cursor(s, s.block_bytes);
    const char* x = s.by_row;
    char* const y = s.by_column;
    const Int row_step = s.row_step, column_step = s.column_step, y_step = s.column_stride;
    const Int fetch_step = IsCsr ? 0 : s.block_rows * column_step;
    const Int depth = IsCsr ? 1 : s.block_columns, y_block = depth * y_step;
    const Int ragged_column = s.ragged_column;
    for (Int row = s.row_count; row > 0; --row, x += s.block_row_stride) {
      cursor.enter(s.first_column, s.end_column);
      Run x_rows[Rows][Parts];
      TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
        x_rows[i][0] = Run::read(x + i * s.row_stride);
        if (s.epilogue.scales) x_rows[i][0] = times<Parts>(x_rows[i][0], s.epilogue.alpha);
        if constexpr (Parts == 2) {
          x_rows[i][1] = x_rows[i][0].times_i();
          x_rows[i][1].scale(s.epilogue.conj_a ? -1 : 1);
        }
      }
      for (; cursor.left > 0; cursor.skip(1)) {
        const Int column = cursor.column_at(0);
        const char* w = cursor.block_at(0);
        char* to = y + column * y_block;
        const char* fetched = cursor.upcoming();
        Int steps = IsCsr || column != ragged_column ? depth : s.ragged_width;
        do {
          prefetch_ahead<1, 0>(fetched), fetched += fetch_step;
          if constexpr (kHoldsFactors) {
            V factors[Rows];
            TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) factors[i] =
                splat<V>(load<T>(w + i * row_step));
            TILEMUL_UNROLL for (int j = 0; j < Run::kVectors; ++j) {
              V sum = load<V>(to + j * sizeof(V));
              TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) sum =
                  plus_product(sum, x_rows[i][0].vectors[j], factors[i]);
              store(to + j * sizeof(V), sum);
            }
          } else {
            Run sum = Run::read(to);
            TILEMUL_UNROLL for (int i = 0; i < Rows * Parts; ++i) {
              sum.add_scaled(x_rows[i / Parts][i % Parts],
                             load<T>(w + i / Parts * row_step + i % Parts * sizeof(T)));
            }
            sum.write(to);
          }
          w += column_step, to += y_step;
        } while (--steps);
      }
    }
  }
};

}  // namespace
}  // namespace tilemul
