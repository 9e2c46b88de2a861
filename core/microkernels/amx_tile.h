// The outer kernel on AMX: up to 32 rows by two vectors, in a grid of four tile registers. B's
// panels are those of the dot-product instructions, of which a register takes 16 steps.
#pragma once

#include "microkernels/isa/amx.h"
#include "microkernels/outer.h"

namespace tilemul {
namespace {

template <class Math, DType OfA, DType OfB, int Width>
class AmxTile {
 public:
  static void run(const TileArgs& s) {
    AmxTile kernel(s);
    for (const BatchOffset* matrix = s.batch; matrix != s.batch + s.batch_count; ++matrix) {
      for (const Row* rows = s.rows; rows != s.rows + s.row_tiles * s.mr; rows += s.mr)
        kernel.row_of_tiles(s.a + matrix->a, s.b + matrix->b, s.c + matrix->c, rows);
    }
    release_tiles();
  }

 private:
  using V = typename Math::V;
  using OneRow = OuterTile<Math, Plain<4>, false, 1, Width>;
  static constexpr int kVectors = OneRow::kVectors, kSteps = kTileRows;
  // The registers. Sums are numbered by rows: 0 and 1 above, 2 and 3 below.
  static constexpr int kUpperA = 4, kLowerA = 5, kLeftB = 6, kRightB = 7;

  explicit AmxTile(const TileArgs& s)
      : s_(s),
        upper_(s.mr > kTileRows ? (s.mr + 1) / 2 : s.mr),
        lower_(s.mr - upper_),
        prefetcher_(s) {
    const Int bytes = Width ? kVectorBytes : 4 * s.partial_lanes;
    TileShapes shapes;
    shapes.set(kUpperA, upper_, 4 * kSteps), shapes.set(kLowerA, lower_, 4 * kSteps);
    for (int j = 0; j < kVectors; ++j) {
      shapes.set(j, upper_, bytes), shapes.set(2 + j, lower_, bytes);
      shapes.set(kLeftB + j, kSteps, bytes);
    }
    configure_tiles(shapes);
  }

  // 16 steps. B's second vector lies `right` bytes after its first.
  TILEMUL_INLINE void multiply(const char* a, Int a_row, const char* b, Int b_step, Int right) {
    load_tile<kUpperA>(a, a_row), load_tile<kLeftB>(b, b_step);
    multiply_tiles<OfA, OfB, 0, kUpperA, kLeftB>();
    if (Width == 2)
      load_tile<kRightB>(b + right, b_step), multiply_tiles<OfA, OfB, 1, kUpperA, kRightB>();
    if (lower_ == 0) return;
    load_tile<kLowerA>(a + upper_ * a_row, a_row), multiply_tiles<OfA, OfB, 2, kLowerA, kLeftB>();
    if (Width == 2) multiply_tiles<OfA, OfB, 3, kLowerA, kRightB>();
  }

  // Up to 16 steps, by way of copies that end in zeros: for the end of a sum, and for any A that a
  // register cannot load as it lies.
  void multiply_copies(const char* a, const Row* rows, const char* b, Int right, Int steps) {
    F32 of_a[2 * kTileRows], of_b[kSteps][kVectors];
    for (Int i = 0; i < s_.mr; ++i) {
      const char* const row = a + rows[i].a;
      of_a[i] = s_.a_step == 4 ? load_partial(row, 4 * steps) : F32{};
      for (Int k = 0; k < steps && s_.a_step != 4; ++k)
        std::memcpy(reinterpret_cast<char*>(&of_a[i]) + 4 * k, row + k * s_.a_step, 4);
    }
    for (int k = 0; k < kSteps; ++k) {
      for (int j = 0; j < kVectors; ++j) {
        of_b[k][j] = k < steps ? (F32)OneRow::template read<Plain<4>>(b + k * s_.b_step, j, right,
                                                                      s_.partial_lanes)
                               : F32{};
      }
    }
    multiply(reinterpret_cast<char*>(of_a), kVectorBytes, reinterpret_cast<char*>(of_b),
             sizeof of_b[0], kVectorBytes);
  }

  void write(const Row* rows, char* c, Int last) {
    V sums[2 * kTileRows][1][kVectors][1];
    // A narrow register leaves lanes unwritten, whose garbage would raise floating-point flags.
    if (Width == 0) std::memset(sums, 0, sizeof sums);
    char *const upper = reinterpret_cast<char*>(sums), *const lower =
                                                           upper + upper_ * sizeof sums[0];
    store_tile<0>(upper, sizeof sums[0]);
    if (Width == 2) store_tile<1>(upper + kVectorBytes, sizeof sums[0]);
    if (lower_) store_tile<2>(lower, sizeof sums[0]);
    if (lower_ && Width == 2) store_tile<3>(lower + kVectorBytes, sizeof sums[0]);
    for (Int i = 0; i < s_.mr; ++i) OneRow::write(s_, rows + i, c, last, sums[i]);
  }

  void row_of_tiles(const char* a, const char* b, char* c, const Row* rows) {
    const Int a_row = s_.mr > 1 ? rows[1].a - rows[0].a : 0, b_step = s_.b_step, depth = s_.depth;
    bool is_even = s_.a_step == 4;
    for (Int i = 2; i < s_.mr; ++i) is_even &= rows[i].a - rows[i - 1].a == a_row;
    for (const Column* column = s_.columns; column != s_.columns + s_.column_tiles; ++column) {
      zero_tile<0>();
      if (Width == 2) zero_tile<1>();
      if (lower_) zero_tile<2>();
      if (lower_ && Width == 2) zero_tile<3>();
      const Int right = column->last_in_b;
      for (const Segment* segment = s_.segments; segment != s_.segments + s_.segment_count;
           ++segment) {
        const char *in_a = a + segment->a, *in_b = b + column->b + segment->b;
        for (Int left = depth; left > 0;
             left -= kSteps, in_a += kSteps * s_.a_step, in_b += kSteps * b_step) {
          if (is_even && left >= kSteps) {
            multiply(in_a + rows[0].a, a_row, in_b, b_step, right);
          } else {
            multiply_copies(in_a, rows, in_b, right, left < kSteps ? left : kSteps);
          }
          TILEMUL_UNROLL for (int i = 0; i < kSteps / kStepsPerFetch; ++i) prefetcher_.fetch();
        }
      }
      write(rows, c + column->c, column->last);
    }
  }

  const TileArgs& s_;
  const Int upper_, lower_;  // the rows of the two halves
  KernelPrefetch<most_lines_per_fetch(kVectorBytes, true)> prefetcher_;
};

}  // namespace
}  // namespace tilemul
