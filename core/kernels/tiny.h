// The outer product for matrices so small that all of B stays in registers, while the rows of A
// pass by. It adds in the same order as OuterTile, whose loops would take longer than the sums.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/storage.h"

namespace tilemul {
namespace {

template <class Math, int Depth, int Lanes>
struct TinyTile {
  using V = typename Math::V;
  static constexpr int kBytes = Lanes * Math::kBytes, kParts = Math::kParts;
  static constexpr int kVectors = (kBytes + kVectorBytes - 1) / kVectorBytes;
  static constexpr bool kFits =
      kVectors <= kMaxTileColumns && (Depth + kParts) * kVectors + 1 <= kRegisters;

  // By granules: a masked vector would reach into the next line, and cost as much as reading it.
  static TILEMUL_INLINE V read(const char* from) {
    if constexpr (kBytes >= kVectorBytes) return load<V>(from);
    Granule parts[kGranules];
    TILEMUL_UNROLL for (int g = 0; g < kGranules; ++g) {
      parts[g] = 16 * g < kBytes ? load_granule(from + 16 * g, kBytes - 16 * g) : parts[0];
    }
    return (V)(kBytes <= 16 ? alone(parts[0]) : join(parts));
  }
  static TILEMUL_INLINE void write(char* to, V value) {
    if constexpr (kBytes >= kVectorBytes) return store(to, value);
    Granule parts[kGranules];
    split((F32)value, parts);
    TILEMUL_UNROLL for (int g = 0; g < kGranules; ++g) {
      if (16 * g < kBytes) store_granule(to + 16 * g, parts[g], kBytes - 16 * g);
    }
  }
  static constexpr Int place(int vector) {
    return vector > 0 && vector == kVectors - 1 ? kBytes - kVectorBytes : vector * kVectorBytes;
  }

  static TILEMUL_INLINE void multiply_row(const char* a, Int a_step, const V (&b)[Depth][kVectors],
                                          const Epilogue& epilogue, V (&values)[kVectors]) {
    V sums[kVectors][kParts];
    TILEMUL_UNROLL for (int i = 0; i < kVectors * kParts; ++i) sums[i / kParts][i % kParts] = V{};
    TILEMUL_UNROLL for (int i = 0; i < Depth * kParts * kVectors; ++i) {
      const int k = i / kVectors / kParts, p = i / kVectors % kParts, j = i % kVectors;
      sums[j][p] = Math::step(Math::broadcast(a + k * a_step, p), b[k][j], sums[j][p], p);
    }
    TILEMUL_UNROLL for (int j = 0; j < kVectors; ++j) values[j] = Math::finish(sums[j], epilogue);
  }

  static TILEMUL_INLINE void scale(const Epilogue& epilogue, const char* c, V (&values)[kVectors]) {
    TILEMUL_UNROLL for (int j = 0; j < kVectors; ++j) {
      if (epilogue.scales) values[j] = Math::times(values[j], epilogue.alpha);
      if (epilogue.reads_c) values[j] += Math::times(read(c + place(j)), epilogue.beta);
    }
  }

  static void sweep(const Sweep& s) {
    const Int a_step = s.a_step, b_step = s.b_step, last_in_b = s.columns->last_in_b;
    const bool is_scaled = s.epilogue.scales || s.epilogue.reads_c;
    const Row *const first_row = s.rows, *const rows_end = s.rows + s.row_tiles;
    const Site* const sites_end = s.sites + s.site_count;
    for (const Site* site = s.sites; site != sites_end; ++site) {
      const char *const a = s.a + site->a, *const in_b = s.b + site->b;
      char* const c = s.c + site->c;
      V b[Depth][kVectors];
      TILEMUL_UNROLL for (int i = 0; i < Depth * kVectors; ++i) {
        const int k = i / kVectors, j = i % kVectors;
        b[k][j] = read(in_b + k * b_step + (j > 0 && j == kVectors - 1 ? last_in_b : place(j)));
      }
      const Row* row = first_row;
      do {
        V values[kVectors];
        multiply_row(a + row->a, a_step, b, s.epilogue, values);
        char* const to = c + row->c;
        if (__builtin_expect(is_scaled, 0)) scale(s.epilogue, to, values);
        TILEMUL_UNROLL for (int j = 0; j < kVectors; ++j) write(to + place(j), values[j]);
      } while (++row != rows_end);
    }
  }
};

}  // namespace
}  // namespace tilemul
