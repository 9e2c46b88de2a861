// The outer kernel for instructions that multiply a matrix of two rows by one of two columns, each
// of two k-packs, as Arm's do. The operands are packed as for the dot-product instructions, and
// are paired in registers.
#pragma once

#include "microkernels/outer.h"

namespace tilemul {
namespace {

template <class Math, int Rows, int Width>
struct MatrixTile {
  using V = typename Math::V;
  using Outer = OuterTile<Math, Plain<4>, false, Rows, Width>;
  static constexpr int kVectors = Outer::kVectors, kPairs = (Rows + 1) / 2;
  using Sums = V[kPairs][kVectors][2];  // of the first two and the last two lanes of a vector

  // `two_of(row)` gives the two k-packs of a row, as one number. Without a second step, zeros
  // take its place in both operands.
  template <bool HasSecond, class TwoOf>
  static TILEMUL_INLINE void step(TwoOf two_of, const char* b, Int b_step, Int last, Int lanes,
                                  Sums& sums) {
    V columns[kVectors][2];
    TILEMUL_UNROLL for (int j = 0; j < kVectors; ++j) {
      const V first = Outer::template read<Plain<4>>(b, j, last, lanes);
      const V second = HasSecond ? Outer::template read<Plain<4>>(b + b_step, j, last, lanes) : V{};
      columns[j][0] = shuffle<0, 4, 1, 5>(first, second);
      columns[j][1] = shuffle<2, 6, 3, 7>(first, second);
    }
    TILEMUL_UNROLL for (int i = 0; i < kPairs; ++i) {
      const V rows = (V)U64{two_of(2 * i), two_of(2 * i + 1 < Rows ? 2 * i + 1 : 2 * i)};
      TILEMUL_UNROLL for (int j = 0; j < 2 * kVectors; ++j) {
        V& sum = sums[i][j / 2][j % 2];
        sum = Math::step_matrices(rows, columns[j / 2][j % 2], sum);
      }
    }
  }

  template <int Index>
  static TILEMUL_INLINE V row_of(const V (&halves)[2]) {
    constexpr int first = Math::kTransposes ? Index : 2 * Index;
    constexpr int second = first + (Math::kTransposes ? 2 : 1);
    return shuffle<first, second, first + 4, second + 4>(halves[0], halves[1]);
  }

  template <class Prefetch>
  static TILEMUL_INLINE void tile(const TileArgs& s, const char* const (&a)[Rows], const char* b,
                                  char* c, const Row* rows, const Column& column,
                                  Prefetch& prefetcher) {
    Sums sums = {};
    const Int a_step = s.a_step, b_step = s.b_step, last = column.last_in_b;
    const Int lanes = s.partial_lanes;
    for (const Segment* segment = s.segments; segment != s.segments + s.segment_count; ++segment) {
      Int in_a = segment->a, left = s.depth;
      const char* in_b = b + segment->b;
      const auto two_steps = [&](auto two_of) __attribute__((always_inline)) {
        step<true>(two_of, in_b, b_step, last, lanes, sums);
        in_a += 2 * a_step, in_b += 2 * b_step, left -= 2;
        asm volatile("" : "+r"(in_a), "+r"(in_b));  // or GCC hoists loads, and spills sums
      };
      const auto one = [&](int i) { return std::uint64_t{load<std::uint32_t>(a[i] + in_a)}; };
      const auto adjacent = [&](int i) { return load<std::uint64_t>(a[i] + in_a); };
      const auto apart = [&](int i) {
        return one(i) | std::uint64_t{load<std::uint32_t>(a[i] + in_a + a_step)} << 32;
      };
      static_assert(kStepsPerFetch == 4);
      while (a_step == 4 && left >= 4) prefetcher.fetch(), two_steps(adjacent), two_steps(adjacent);
      while (left >= 2) two_steps(apart);
      if (left) step<false>(one, in_b, b_step, last, lanes, sums);
    }
    V by_rows[Rows][kVectors][1];
    TILEMUL_UNROLL for (int i = 0; i < Rows * kVectors; ++i) {
      const V(&halves)[2] = sums[i / kVectors / 2][i % kVectors];
      by_rows[i / kVectors][i % kVectors][0] =
          i / kVectors % 2 ? row_of<1>(halves) : row_of<0>(halves);
    }
    Outer::write(s, rows, c, column.last, by_rows);
  }

  static void run(const TileArgs& s) {
    static_assert(sizeof(V) == 16);
    KernelPrefetch<most_lines_per_fetch(kVectorBytes, true)> prefetcher(s);
    for_each_tile<Rows>(
        s, [&](auto&&... place) __attribute__((always_inline)) { tile(s, place..., prefetcher); });
  }
};

}  // namespace
}  // namespace tilemul
