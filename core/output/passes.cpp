#include "output/passes.h"

#include <cstdlib>
#include <cstring>

#include "operand/flat_axes.h"
#include "threads/work.h"

namespace tilemul {
namespace {

// A zero keeps its sign, since terms that cancel give the same zero in either order.
template <class Real>
void conjugate(char* number) {
  Real imag;
  std::memcpy(&imag, number + sizeof imag, sizeof imag);
  if (imag != 0) imag = -imag;
  std::memcpy(number + sizeof imag, &imag, sizeof imag);
}

constexpr Int kBlockSide = 32;

struct Block {
  Int rows, columns, row_stride, column_stride;
  bool is_diagonal, conjugates;
};

// Through a buffer, so that memory is both read and written along its lines.
template <int Bytes>
void mirror_block(const Block block, const char* from, char* to) {
  char buffer[kBlockSide][kBlockSide][Bytes];
  const bool by_rows = std::abs(block.column_stride) < std::abs(block.row_stride);
  const Int lines = by_rows ? block.rows : block.columns,
            length = by_rows ? block.columns : block.rows;
  const Int apart = by_rows ? block.row_stride : block.column_stride;
  const Int step = by_rows ? block.column_stride : block.row_stride;
  for (Int i = 0; i < lines; ++i) {
    for (Int j = 0; j < length; ++j) std::memcpy(buffer[j][i], from + i * apart + j * step, Bytes);
  }
  for (Int j = 0; j < length; ++j) {
    const Int first = block.is_diagonal && by_rows ? j + 1 : 0;
    const Int end = block.is_diagonal && !by_rows ? j : lines;
    if constexpr (Bytes >= 8) {
      for (Int i = first; i < end && block.conjugates; ++i)
        conjugate<std::conditional_t<Bytes == 8, float, double>>(buffer[j][i]);
    }
    for (Int i = first; i < end; ++i) std::memcpy(to + j * apart + i * step, buffer[j][i], Bytes);
  }
}

// A whole block of 4- or 8-byte reals with adjacent elements along its lines, by squares of one
// 128-bit vector a side.
template <class Word>
void mirror_by_vectors(const Block block, const char* from, char* to) {
  typedef Word Vector __attribute__((vector_size(16)));
  constexpr Int kSide = 16 / sizeof(Word), kBytes = sizeof(Word);
  const bool by_rows = block.column_stride == kBytes;
  if (block.is_diagonal || block.conjugates || std::min(block.rows, block.columns) < kBlockSide ||
      !(by_rows || block.row_stride == kBytes)) {
    return mirror_block<kBytes>(block, from, to);
  }
  const Int apart = by_rows ? block.row_stride : block.column_stride;
  Word buffer[kBlockSide][kBlockSide];
  for (Int i = 0; i < kBlockSide; i += kSide) {
    for (Int j = 0; j < kBlockSide; j += kSide) {
      Vector lines[kSide];
      for (Int k = 0; k < kSide; ++k)
        std::memcpy(&lines[k], from + (i + k) * apart + j * kBytes, 16);
      for (Int k = 0; k < kSide; ++k) {
        Vector across;
        for (Int l = 0; l < kSide; ++l) across[l] = lines[l][k];
        std::memcpy(&buffer[j + k][i], &across, 16);
      }
    }
    // What the next block reads and writes.
    for (Int k = 0; k < kSide; ++k) {
      for (Int line = 0; line < kBlockSide * kBytes; line += 64) {
        __builtin_prefetch(from + kBlockSide * block.column_stride + (i + k) * apart + line);
        __builtin_prefetch(to + kBlockSide * block.row_stride + (i + k) * apart + line, 1);
      }
    }
  }
  for (Int j = 0; j < kBlockSide; ++j) std::memcpy(to + j * apart, buffer[j], sizeof buffer[j]);
}

auto mirror_for(int bytes) {
  return bytes == 1   ? mirror_block<1>
         : bytes == 2 ? mirror_block<2>
         : bytes == 4 ? mirror_by_vectors<float>
         : bytes == 8 ? mirror_by_vectors<std::uint64_t>
                      : mirror_block<16>;
}

}  // namespace

void conjugate_result(const Problem& problem, char* c, int threads) {
  FlatAxes lines(problem, C, kEveryAxis);
  const Axis along = lines.take_fastest();
  const bool is_single = problem.types.format[C].type == DType::complex64;
  const Work work{lines.count, kPerCopiedElement * double(lines.count * along.extent)};
  work.share(threads, 0, [&](Int line, Int end, Worker&) {
    for (; line < end; ++line) {
      char* number = c + lines.offset(line);
      for (Int i = 0; i < along.extent; ++i, number += along.stride[C])
        is_single ? conjugate<float>(number) : conjugate<double>(number);
    }
  });
}

void mirror_triangle(const Problem& problem, char* c, bool conjugates, int threads) {
  const auto having = [](Role role) { return [=](const Axis& axis) { return axis.role == role; }; };
  const FlatAxes matrices(problem, C, having(Role::batch));
  const Axis rows = FlatAxes(problem, C, having(Role::m)).take_fastest();
  const Int row_stride = rows.stride[C], side = rows.extent, blocks = ceil_div(side, kBlockSide);
  const Int column_stride = FlatAxes(problem, C, having(Role::n)).take_fastest().stride[C];
  const DType type = problem.types.format[C].type;
  const auto mirror = mirror_for(size_of(type));

  const Work work{matrices.count * blocks,
                  kPerCopiedElement * double(matrices.count * side * side)};
  work.share(threads, 0, [&](Int item, Int end, Worker& worker) {
    for (; item < end && !worker.should_stop(); ++item) {
      char* const matrix = c + matrices.offset(item / blocks);
      // Short and long rows of blocks take turns, so that ranges of them are equal work.
      const Int turn = item % blocks;
      const Int row = (turn % 2 ? blocks - 1 - turn / 2 : turn / 2) * kBlockSide;
      for (Int column = 0; column <= row; column += kBlockSide) {
        mirror({std::min(kBlockSide, side - row), std::min(kBlockSide, side - column), row_stride,
                column_stride, column == row, conjugates && is_complex(type)},
               matrix + row * row_stride + column * column_stride,
               matrix + column * row_stride + row * column_stride);
      }
    }
  });
}

}  // namespace tilemul
