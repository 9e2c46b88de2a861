// The tile of Rows x Vectors accumulators, with its lanes along an axis of C. A is broadcast
// (an outer product per step) or, if Lanewise, has lanes of its own.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/storage.h"

namespace tilemul {
namespace {

// Width 0 is the narrow tile: one vector, of which `partial_lanes` exist.
template <class Math, class StoredB, bool Lanewise, int Rows, int Width>
struct OuterTile {
  using V = typename Math::V;
  using Full = Plain<Math::kBytes>;
  static constexpr int kVectors = Width ? Width : 1;
  static constexpr int kParts = Math::kParts;

  template <class Stored>
  static TILEMUL_INLINE V read(const char* from, int vector, Int last, Int lanes) {
    if (Width == 0) return (V)Stored::read_some(from, lanes);
    const bool is_last = vector > 0 && vector == kVectors - 1;
    return (V)Stored::read(from + (is_last ? last : vector * Stored::kLanes * Stored::kBytes));
  }

  static TILEMUL_INLINE void write(const Sweep& s, const Row* rows, char* c, Int last,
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

  static TILEMUL_INLINE void tile(const Sweep& s, const char* const (&a)[Rows], const char* b,
                                  char* c, const Row* rows, const Column& column) {
    V sums[Rows][kVectors][kParts];
    TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
      TILEMUL_UNROLL for (int j = 0; j < kVectors; ++j) {
        TILEMUL_UNROLL for (int p = 0; p < kParts; ++p) sums[i][j][p] = V{};
      }
    }
    const Int a_step = s.a_step, b_step = s.b_step, lanes = s.partial_lanes;
    const Int last = column.last, last_in_b = column.last_in_b;
    const Segment* const end = s.segments + s.segment_count;
    for (const Segment* segment = s.segments; segment != end; ++segment) {
      Int in_a = segment->a + (Lanewise ? column.a : 0);
      const char* in_b = b + segment->b;
      Int steps = s.depth;
      do {
        V b_vectors[kVectors];
        TILEMUL_UNROLL for (int j = 0; j < kVectors; ++j) {
          b_vectors[j] = read<StoredB>(in_b, j, last_in_b, lanes);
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
        in_a += a_step;
        asm("" : "+r"(in_a));  // one index for all rows, not a pointer each
        in_b += b_step;
      } while (--steps);
    }
    write(s, rows, c, last, sums);
  }

  static void sweep(const Sweep& s) {
    for (const Site* site = s.sites; site != s.sites + s.site_count; ++site) {
      for (const Row* rows = s.rows; rows != s.rows + s.row_tiles * Rows; rows += Rows) {
        const char* a[Rows];
        TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) a[i] = s.a + site->a + rows[i].a;
        for (const Column* column = s.columns; column != s.columns + s.column_tiles; ++column) {
          tile(s, a, s.b + site->b + column->b, s.c + site->c + column->c, rows, *column);
        }
      }
    }
  }
};

}  // namespace
}  // namespace tilemul
