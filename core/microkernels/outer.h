// The tile of Rows x Vectors accumulators, with its lanes along an axis of C. A is broadcast
// (an outer product per step) or, if Lanewise, has lanes of its own.
#pragma once

#include "microkernels/arithmetic.h"
#include "microkernels/prefetch.h"
#include "microkernels/storage.h"

namespace tilemul {
namespace {

// Calls visit(a, b, c, rows, column), where `a` has the start of each row.
template <int Rows, class Visit>
TILEMUL_INLINE void for_each_tile(const TileArgs& s, Visit visit) {
  for (const BatchOffset* matrix = s.batch; matrix != s.batch + s.batch_count; ++matrix) {
    const char* const b = s.b + matrix->b;
    char* const c = s.c + matrix->c;
    for (const Row* rows = s.rows; rows != s.rows + s.row_tiles * Rows; rows += Rows) {
      const char* a[Rows];
      TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) a[i] = s.a + matrix->a + rows[i].a;
      for (const Column* column = s.columns; column != s.columns + s.column_tiles; ++column)
        visit(a, b + column->b, c + column->c, rows, *column);
    }
  }
}

// Width 0 is the narrow tile: one vector, of which `partial_lanes` exist.
template <class Math, class StoredB, bool Lanewise, int Rows, int Width, int Chains = 1>
struct OuterTile {
  using V = typename Math::V;
  using Full = Plain<Math::kBytes>;
  static constexpr int kVectors = Width ? Width : 1;
  static constexpr int kParts = Math::kParts;
  static constexpr Int kPanelStep = kVectors * kVectorBytes;
  // Only tiles that can keep the multipliers busy repay the code. The tallest can with one vector:
  // it serves a layer of 16 rows, whose weights need the prefetches.
  static constexpr bool kIsUnrolled =
      !kIsPortable && !Lanewise && Width > 0 && StoredB::kBytes == Math::kBytes &&
      (2 * Rows * kVectors * kParts >= kRegisters || Rows == kMaxMr);
  static constexpr bool kHasSubtotals = std::is_same_v<typename Math::Real, float> && !Lanewise &&
                                        !Math::kHasKPacks && StoredB::kBytes == Math::kBytes &&
                                        Chains == 1;

  template <class Stored>
  static TILEMUL_INLINE V read(const char* from, int vector, Int last, Int lanes) {
    if (Width == 0) return (V)Stored::read_some(from, lanes);
    const bool is_last = vector > 0 && vector == kVectors - 1;
    return (V)Stored::read(from + (is_last ? last : vector * Stored::kLanes * Stored::kBytes));
  }

  static TILEMUL_INLINE void write(const TileArgs& s, const Row* rows, char* c, Int last,
                                   const V (&sums)[Rows][kVectors][kParts]) {
    const Epilogue& epilogue = s.epilogue;
    const Int lanes = s.partial_lanes;
    V values[Rows][kVectors];
    const auto each = [&](auto body) __attribute__((always_inline)) {
      TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
        char* row = c + rows[i].c;
        TILEMUL_UNROLL for (int j = 0; j < kVectors; ++j) body(i, j, row);
      }
    };
    each([&](int i, int j, char*) { values[i][j] = Math::finish(sums[i][j], epilogue); });
    if (epilogue.scales) {
      each([&](int i, int j, char*) { values[i][j] = Math::times(values[i][j], epilogue.alpha); });
    }
    // All of C is read before any is written, as the last vector may overlap its neighbour.
    if (epilogue.reads_c) {
      each([&](int i, int j, char* row) {
        values[i][j] += Math::times(read<Full>(row, j, last, lanes), epilogue.beta);
      });
    }
    each([&](int i, int j, char* row) {
      if (Width == 0) return store_partial(row, (F32)values[i][j], lanes * Math::kBytes);
      store(row + (j > 0 && j == kVectors - 1 ? last : j * kVectorBytes), values[i][j]);
    });
  }

  template <bool Packs = false>
  static TILEMUL_INLINE void step(const char* const (&a)[Rows], Int in_a, const char* b, Int last,
                                  Int last_in_b, Int lanes, V (&sums)[Rows][kVectors][kParts],
                                  char* copy = nullptr) {
    V b_vectors[kVectors];
    TILEMUL_UNROLL for (int j = 0; j < kVectors; ++j) {
      b_vectors[j] = read<StoredB>(b, j, last_in_b, lanes);
      // For so few rows, GCC would load it again for each.
      if (kVectorBytes == 64 && Rows * kParts > 1 && Rows * kParts <= 3)
        b_vectors[j] = pinned(b_vectors[j]);
      if (Packs) store(copy + j * kVectorBytes, b_vectors[j]);
    }
    TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
      TILEMUL_UNROLL for (int p = 0; p < kParts; ++p) {
        TILEMUL_UNROLL for (int j = 0; j < kVectors; ++j) {
          const V a_vector = Lanewise ? Math::spread(read<Full>(a[i] + in_a, j, last, lanes), p)
                                      : Math::broadcast(a[i] + in_a, p);
          sums[i][j][p] = Math::step(a_vector, b_vectors[j], sums[i][j][p], p);
        }
      }
    }
  }

  // Vectors as wide as a line take B from L2 faster than the hardware fetches it ahead.
  static constexpr bool kFetchesPanel = kVectorBytes == 64 && Rows * kParts >= 6;
  static constexpr Int kStepsAhead = 6, kFarStepsAhead = 4;
  static TILEMUL_INLINE void fetch_panel(const char* b) {
    TILEMUL_UNROLL for (int j = 0; j < kVectors; ++j) { __builtin_prefetch(b + j * kVectorBytes); }
  }

  // Steps that are constants cost no instructions, which counts when a core's other hardware thread
  // is busy too: a tenth of the time of a large product.
  template <bool FixedA, bool FixedB, bool Packs, class Prefetch>
  static TILEMUL_INLINE void tile(const TileArgs& s, const char* const (&a)[Rows], const char* b,
                                  char* c, const Row* rows, const Column& column,
                                  Prefetch& prefetcher) {
    V sums[Chains][Rows][kVectors][kParts];
    const auto each_sum = [&](auto body) __attribute__((always_inline)) {
      TILEMUL_UNROLL for (int i = 0; i < Rows * kVectors * kParts; ++i) {
        body(i / kParts / kVectors, i / kParts % kVectors, i % kParts);
      }
    };
    TILEMUL_UNROLL for (int chain = 0; chain < Chains; ++chain) {
      each_sum([&](int i, int j, int p) { sums[chain][i][j][p] = V{}; });
    }
    const Int a_step = FixedA ? Math::kBytes : s.a_step;
    const Int b_step = FixedB ? kPanelStep : Packs ? s.unpacked_b_step : s.b_step;
    const Int lanes = s.partial_lanes, last = column.last;
    const Int last_in_b = FixedB ? kPanelStep - kVectorBytes : Packs ? last : column.last_in_b;
    constexpr int kUnroll = FixedA || FixedB || Chains > 1 ? kStepsPerFetch : 1;
    char* copy = const_cast<char*>(b);
    const Int copy_step = s.b_step;
    Int in_a = 0;
    const char* in_b = Packs ? s.unpacked_b + column.a : b;
    const auto steps = [&](auto constant) __attribute__((always_inline)) {
      constexpr int count = decltype(constant)::value;
      TILEMUL_UNROLL for (int u = 0; u < count; ++u) {
        if (FixedB && kFetchesPanel) fetch_panel(in_b + u * b_step + kStepsAhead * kPanelStep);
        // In place, a vector mostly straddles two lines, of which its neighbour has had the first.
        if (FixedA && !FixedB && kFetchesPanel) fetch_panel(in_b + kFarStepsAhead * b_step + 63);
        step<Packs>(a, in_a + (FixedA ? u * a_step : 0), in_b + (FixedB ? u * b_step : 0), last,
                    last_in_b, lanes, sums[u % Chains], copy);
        // One index for all rows, not a pointer each; and no loads hoisted into spills.
        if (!FixedA || u + 1 == count) in_a += FixedA ? count * a_step : a_step;
        if (!FixedB || u + 1 == count) in_b += FixedB ? count * b_step : b_step;
        asm volatile("" : "+r"(in_a), "+r"(in_b));
        if (Packs) copy += copy_step;
        if (Packs) asm volatile("" : "+r"(copy));
      }
    };

    V totals[Rows][kVectors][kParts];
    const Segment *segment = s.segments, *end = segment + s.segment_count;
    Int depth = s.depth;
    for (const Subtotal* next = s.later_subtotals;; ++next) {
      for (; segment != end; ++segment) {
        in_a = segment->a + (Lanewise ? column.a : 0);
        if (!Packs) in_b = b + segment->b;
        Int rounds = depth >> (kUnroll / 2);
        if (kUnroll == 1 || rounds > 0) {
          do {
            if (FixedA || FixedB) prefetcher.fetch();
            steps(std::integral_constant<int, kUnroll>());
          } while (--rounds);
        }
        for (Int left = depth & (kUnroll - 1); left; --left)
          steps(std::integral_constant<int, 1>());
      }
      if (!kHasSubtotals || __builtin_expect(!next, 1)) break;
      if (next != s.later_subtotals)
        each_sum([&](int i, int j, int p) { sums[0][i][j][p] += totals[i][j][p]; });
      if (next->segment_count == 0) break;
      each_sum(
          [&](int i, int j, int p) { totals[i][j][p] = sums[0][i][j][p], sums[0][i][j][p] = V{}; });
      asm volatile("" : "+m"(totals));  // they are to stay in memory
      end += next->segment_count, depth = next->depth;
    }
    TILEMUL_UNROLL for (int chain = 1; chain < Chains; ++chain) {
      each_sum([&](int i, int j, int p) { sums[0][i][j][p] += sums[chain][i][j][p]; });
    }
    write(s, rows, c, last, sums[0]);
  }

  template <bool FixedA, bool FixedB, bool Packs = false>
  static __attribute__((noinline)) void tiles(const TileArgs& s) {
    KernelPrefetch<most_lines_per_fetch(kVectorBytes, FixedB)> prefetcher(s);
    for_each_tile<Rows>(s, [&](auto&&... place) __attribute__((always_inline)) {
      tile<FixedA, FixedB, Packs>(s, place..., prefetcher);
    });
  }

  // For a sum so short that a tile would take longer to start than to run. One row at a time, which
  // also writes C in order.
  template <int Terms>
  static __attribute__((noinline)) void shallow_rows(const TileArgs& s, Int row_count) {
    static_assert(Rows == 1);
    Segment terms[Terms];
    for (int t = 0, segment = 0, k = 0; t < Terms; ++t) {
      terms[t] = {s.segments[segment].a + k * s.a_step, s.segments[segment].b + k * s.b_step};
      if (++k == s.depth) k = 0, ++segment;
    }
    // No store can change a copy, so its fields stay in registers.
    TileArgs fixed = s;
    fixed.epilogue.scales = fixed.epilogue.reads_c = false;
    const BatchOffset* const batch_end = s.batch + s.batch_count;
    const Row* const rows_end = s.rows + row_count;
    const Column* const columns_end = s.columns + s.column_tiles;
    for (const BatchOffset* matrix = s.batch; matrix != batch_end; ++matrix) {
      const char* const b = fixed.b + matrix->b;
      for (const Row* row = fixed.rows; row != rows_end; ++row) {
        const char* const a[] = {fixed.a + matrix->a + row->a};
        char* const c = fixed.c + matrix->c + row->c;
        for (const Column* column = fixed.columns; column != columns_end; ++column) {
          V sums[1][kVectors][kParts] = {};
          TILEMUL_UNROLL for (const Segment& term : terms) {
            step(a, term.a + (Lanewise ? column->a : 0), b + column->b + term.b, column->last,
                 column->last_in_b, fixed.partial_lanes, sums);
          }
          constexpr Row kHere{};
          write(fixed, &kHere, c + column->c, column->last, sums);
        }
      }
    }
  }

  static void run(const TileArgs& s) {
    if constexpr (!kIsPortable && Rows <= kMaxShallowRows && Chains == 1 &&
                  StoredB::kBytes == Math::kBytes &&
                  std::is_floating_point_v<typename Math::Real> && !Math::kHasKPacks) {
      static_assert(kMaxShallowTerms == 4);
      using OneRow = OuterTile<Math, StoredB, Lanewise, 1, Width>;
      const Int terms = s.depth * s.segment_count, rows = s.row_tiles * Rows;
      if (terms <= kMaxShallowTerms && !s.epilogue.scales && !s.epilogue.reads_c) {
        if (terms == 1) return OneRow::template shallow_rows<1>(s, rows);
        if (terms == 2) return OneRow::template shallow_rows<2>(s, rows);
        if (terms == 3) return OneRow::template shallow_rows<3>(s, rows);
        if (terms == 4) return OneRow::template shallow_rows<4>(s, rows);
      }
    }
    if constexpr (kIsUnrolled) {
      const bool fixed_a = s.a_step == Math::kBytes,
                 fixed_b = s.b_step == kPanelStep && s.b_is_whole;
      if (s.depth >= 4 && fixed_b) return fixed_a ? tiles<true, true>(s) : tiles<false, true>(s);
      if constexpr (!Math::kHasKPacks) {  // whose B is always packed
        if (s.depth >= 4 && fixed_a) return tiles<true, false>(s);
      }
    }
    tiles<false, false>(s);
  }
};

}  // namespace
}  // namespace tilemul
