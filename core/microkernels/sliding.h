// The kernels of filters, depthwise layers and pooling. Their lanes run along M, B is broadcast,
// and each tap reads A at its own offset. Such loads straddle cache lines, so wherever two taps
// would load the same vector, they share it.
#pragma once

#include "microkernels/outer.h"

namespace tilemul {
namespace {

// Width 0 is the narrow tile. With several rows, each lies one step of K after the one before, and
// a segment has at least Rows - 1 steps. With Maximum, it takes the largest element or a NaN.
template <class Math, int Rows, int Width, bool Maximum>
struct SlidingTile {
  using V = typename Math::V;
  using Full = Plain<Math::kBytes>;
  using Outer = OuterTile<Math, Full, true, Rows, Width>;
  static constexpr int kVectors = Outer::kVectors;
  using Sums = V[Rows][kVectors][1];
  struct Ragged {
    Int last, lanes;  // see Column::last and TileArgs::partial_lanes
  };

  static TILEMUL_INLINE V weight_at(const char* b) { return Maximum ? V{} : Math::broadcast(b, 0); }
  static TILEMUL_INLINE V read(const char* a, int vector, Ragged ragged) {
    return pinned(Outer::template read<Full>(a, vector, ragged.last, ragged.lanes));
  }
  static TILEMUL_INLINE void add(V x, V weight, V& sum) {
    sum = Maximum ? (V)((U32)(x > sum ? x : sum) | (U32)(x != x)) : multiply_add(x, weight, sum);
  }

  // One row of A, for the rows of the tile from `first` to `last`. Row i gets weights[i].
  static TILEMUL_INLINE void step(const char* a, const V (&weights)[Rows], int first, int last,
                                  Ragged ragged, Sums& sums) {
    TILEMUL_UNROLL for (int j = 0; j < kVectors; ++j) {
      const V x = read(a, j, ragged);
      TILEMUL_UNROLL for (int i = first; i <= last; ++i) add(x, weights[i], sums[i][j][0]);
    }
  }

  // The rows join the sum one after another, and leave it in the same order.
  static TILEMUL_INLINE void steps(const char* a, const char* b, Int depth, Int a_step, Int b_step,
                                   Ragged ragged, Sums& sums) {
    V weights[Rows] = {};
    const auto next = [&](int first, int last) __attribute__((always_inline)) {
      TILEMUL_UNROLL for (int i = Rows - 1; i > 0; --i) weights[i] = weights[i - 1];
      if (first == 0) weights[0] = weight_at(b), b += b_step;
      step(a, weights, first, last, ragged, sums);
      a += a_step;
    };
    TILEMUL_UNROLL for (int i = 0; i < Rows - 1; ++i) next(0, i);
    for (Int left = depth - (Rows - 1); left > 0; --left) next(0, Rows - 1);
    TILEMUL_UNROLL for (int i = 1; i < Rows; ++i) next(i, Rows - 1);
  }

  // Where the taps run along the lanes: so many of them that are a vector apart, for each lane.
  static constexpr int kTapsAtOnce = 3, kStepsAtOnce = kTapsAtOnce * Full::kLanes;
  static TILEMUL_INLINE void steps_along_lanes(const char* a, const char* b, Int b_step,
                                               Ragged ragged, Sums& sums) {
    for (int lane = 0; lane < Full::kLanes; ++lane, a += Math::kBytes, b += b_step) {
      V weights[kTapsAtOnce];
      TILEMUL_UNROLL for (int t = 0; t < kTapsAtOnce; ++t) weights[t] =
          weight_at(b + t * Full::kLanes * b_step);
      // The last vector may step back, and so shares nothing.
      constexpr int kEven = kVectors - 1;
      TILEMUL_UNROLL for (int v = 0; kEven > 0 && v < kEven + kTapsAtOnce - 1; ++v) {
        const V x = read(a + v * kVectorBytes, 0, ragged);
        TILEMUL_UNROLL for (int t = 0; t < kTapsAtOnce; ++t) {
          if (v >= t && v - t < kEven) add(x, weights[t], sums[0][v - t][0]);
        }
      }
      TILEMUL_UNROLL for (int t = 0; t < kTapsAtOnce; ++t)
          add(read(a + t * kVectorBytes, kEven, ragged), weights[t], sums[0][kEven][0]);
    }
  }

  template <bool HasSteps>
  static __attribute__((noinline)) void tiles(const TileArgs& s) {
    const Segment *const first = s.segments, *const end = first + s.segment_count;
    const Int depth = HasSteps ? s.depth : 1, a_step = s.a_step, b_step = s.b_step;
    const Int groups =
        !kIsPortable && Rows == 1 && !Maximum && a_step == Math::kBytes ? depth / kStepsAtOnce : 0;
    KernelPrefetch<kVectorBytes / 8> prefetcher(s);
    for (const BatchOffset* matrix = s.batch; matrix != s.batch + s.batch_count; ++matrix) {
      for (const Row* rows = s.rows; rows != s.rows + s.row_tiles * Rows; rows += Rows) {
        for (const Column* column = s.columns; column != s.columns + s.column_tiles; ++column) {
          const char *const a = s.a + matrix->a + rows->a + column->a, *const b = s.b + matrix->b +
                                                                                  column->b;
          const Ragged ragged{column->last, s.partial_lanes};
          Sums sums;
          TILEMUL_UNROLL for (int i = 0; i < Rows * kVectors; ++i)
              sums[i / kVectors][i % kVectors][0] = Maximum ? V{} - __builtin_inff() : V{};
          const Segment* segment = first;
          do {
            if (HasSteps) prefetcher.fetch();
            const char *in_a = a + segment->a, *in_b = b + segment->b;
            for (Int left = groups; left > 0; --left) {
              steps_along_lanes(in_a, in_b, b_step, ragged, sums);
              in_a += kStepsAtOnce * a_step, in_b += kStepsAtOnce * b_step;
            }
            steps(in_a, in_b, depth - groups * kStepsAtOnce, a_step, b_step, ragged, sums);
          } while (++segment != end);
          Outer::write(s, rows, s.c + matrix->c + column->c, ragged.last, sums);
        }
      }
    }
  }

  static void run(const TileArgs& s) {
    if constexpr (Rows == 1) {
      if (s.depth == 1) return tiles<false>(s);
    }
    tiles<true>(s);
  }
};

template <class Math, int Rows, int Width, bool Maximum>
constexpr MicroKernel sliding_kernel() {
  if constexpr (Rows == 1 || (!kIsPortable && !Maximum && Width <= kMaxNr))
    return SlidingTile<Math, Rows, Width, Maximum>::run;
  return nullptr;
}

template <class Math, bool Maximum, int... Shape>
constexpr SlidingTable sliding_table(std::integer_sequence<int, Shape...>) {
  constexpr int kWidths = kMaxSlidingNr + 1;
  SlidingTable table{};
  ((table.by_shape[Shape / kWidths][Shape % kWidths] =
        sliding_kernel<Math, Shape / kWidths + 1, Shape % kWidths, Maximum>()),
   ...);
  return table;
}

template <class Math, bool Maximum>
constexpr SlidingTable kSlidingTable = sliding_table<Math, Maximum>(
    std::make_integer_sequence<int, kMaxSlidingMr*(kMaxSlidingNr + 1)>());

}  // namespace
}  // namespace tilemul
