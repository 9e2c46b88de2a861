// A grid of Rows x Columns dot products, with the lanes along K.
#pragma once

#include "microkernels/arithmetic.h"
#include "microkernels/storage.h"

namespace tilemul {
namespace {

// Scales and stores the sums one by one. Out of line: every tile shape shares it.
template <class Math>
__attribute__((noinline)) void write_scaled(const Epilogue& epilogue, const char* sum, char* c) {
  using V = typename Math::V;
  V value = (V)load_partial(sum, Math::kBytes);
  if (epilogue.scales) value = Math::times(value, epilogue.alpha);
  if (epilogue.reads_c) value += Math::times((V)load_partial(c, Math::kBytes), epilogue.beta);
  std::memcpy(c, &value, Math::kBytes);
}

template <class Math, class StoredA, int Rows, int Columns, int Chains = 1>
struct DotTile {
  using V = typename Math::V;
  using Full = Plain<Math::kBytes>;
  static constexpr int kParts = Math::kParts, kSums = Rows * Columns;
  static constexpr int kSide = 16 / Math::kBytes;
  static constexpr Int kStepA = StoredA::kLanes * StoredA::kBytes;

  template <bool Partial>
  static TILEMUL_INLINE void step(const char* const (&a)[Rows], Int in_a,
                                  const char* const (&b)[Columns], Int in_b, Int lanes,
                                  V (&sums)[kSums][kParts]) {
    V b_vectors[Columns];
    TILEMUL_UNROLL for (int j = 0; j < Columns; ++j) {
      b_vectors[j] = (V)(Partial ? Full::read_some(b[j] + in_b, lanes) : Full::read(b[j] + in_b));
      if (kVectorBytes == 64 && Rows * kParts > 1) b_vectors[j] = pinned(b_vectors[j]);
    }
    TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
      V a_vector =
          (V)(Partial ? StoredA::read_some(a[i] + in_a, lanes) : StoredA::read(a[i] + in_a));
#if defined(__AVX2__) && !defined(TILEMUL_EMULATE_AVX512)
      // Otherwise the compiler folds the load into every multiply-add, and the load ports are the
      // limit.
      if (Columns > 1) asm("" : "+v"(a_vector));
#endif
      TILEMUL_UNROLL for (int p = 0; p < kParts; ++p) {
        TILEMUL_UNROLL for (int j = 0; j < Columns; ++j) {
          V& sum = sums[i * Columns + j][p];
          sum = Math::step(Math::spread(a_vector, p), b_vectors[j], sum, p);
        }
      }
    }
  }

  // Adds up the lanes of kSide vectors at once; the totals come out in its first 128 bits.
  static TILEMUL_INLINE Vec128 totals(V (&vectors)[kSide]) {
    transpose_vec128s(vectors);
    V sum = vectors[0];
    if constexpr (kSide >= 2) sum += vectors[1];
    if constexpr (kSide == 4) sum += vectors[2] + vectors[3];
    typedef typename Math::Real Numbers __attribute__((vector_size(16)));
    Vec128 parts[kVec128s];
    split((F32)sum, parts);
    Numbers total = (Numbers)parts[0];
    TILEMUL_UNROLL for (int g = 1; g < kVec128s; ++g) total += (Numbers)parts[g];
    return (Vec128)total;
  }

  static TILEMUL_INLINE void tile(const TileArgs& s, const char* const (&a)[Rows],
                                  const char* const (&b)[Columns], char* c, const Row* rows,
                                  const Column* columns) {
    V sums[Chains][kSums][kParts];
    TILEMUL_UNROLL for (int i = 0; i < Chains * kSums * kParts; ++i) {
      sums[i / kParts / kSums][i / kParts % kSums][i % kParts] = V{};
    }
    const Int lanes = s.partial_lanes;
    for (const Segment* segment = s.segments; segment != s.segments + s.segment_count; ++segment) {
      Int in_a = segment->a, in_b = segment->b, steps = s.depth;
      for (; steps >= Chains; steps -= Chains) {
        TILEMUL_UNROLL for (int chain = 0; chain < Chains; ++chain) {
          // Tiles of one row read a matrix in order, so what lies ahead is its next rows.
          if (Rows * Chains == 1 && kVectorBytes == 64) prefetch_ahead<64, 4096>(a[0] + in_a);
          step<false>(a, in_a, b, in_b, 0, sums[chain]);
          in_a += kStepA, in_b += kVectorBytes;
        }
      }
      for (; Chains > 1 && steps > 0; --steps, in_a += kStepA, in_b += kVectorBytes) {
        step<false>(a, in_a, b, in_b, 0, sums[0]);
      }
      if (lanes) step<true>(a, in_a, b, in_b, lanes, sums[Chains - 1]);
    }

    const Epilogue& epilogue = s.epilogue;
    Vec128 results[(kSums + kSide - 1) / kSide];
    TILEMUL_UNROLL for (int first = 0; first < kSums; first += kSide) {
      V k_pack[kSide];
      TILEMUL_UNROLL for (int i = 0; i < kSide; ++i) {
        k_pack[i] = V{};
        if (first + i >= kSums) continue;
        k_pack[i] = Math::finish(sums[0][first + i], epilogue);
        TILEMUL_UNROLL for (int chain = 1; chain < Chains; ++chain) {
          k_pack[i] += Math::finish(sums[chain][first + i], epilogue);
        }
      }
      results[first / kSide] = totals(k_pack);
    }
    const char* result = reinterpret_cast<const char*>(results);
    if (epilogue.scales || epilogue.reads_c) {
      for (int i = 0; i < kSums; ++i) {
        char* to = c + rows[i / Columns].c + columns[i % Columns].c;
        write_scaled<Math>(epilogue, result + i * Math::kBytes, to);
      }
    } else {
      TILEMUL_UNROLL for (int i = 0; i < kSums; ++i) {
        char* to = c + rows[i / Columns].c + columns[i % Columns].c;
        std::memcpy(to, result + i * Math::kBytes, Math::kBytes);
      }
    }
  }

  static void run(const TileArgs& s) {
    const Column* const columns_end = s.columns + s.column_tiles * Columns;
    for (const BatchOffset* matrix = s.batch; matrix != s.batch + s.batch_count; ++matrix) {
      for (const Row* rows = s.rows; rows != s.rows + s.row_tiles * Rows; rows += Rows) {
        const char* a[Rows];
        TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) a[i] = s.a + matrix->a + rows[i].a;
        for (const Column* columns = s.columns; columns != columns_end; columns += Columns) {
          const char* b[Columns];
          TILEMUL_UNROLL for (int j = 0; j < Columns; ++j) b[j] = s.b + matrix->b + columns[j].b;
          tile(s, a, b, s.c + matrix->c, rows, columns);
        }
      }
    }
  }
};

}  // namespace
}  // namespace tilemul
