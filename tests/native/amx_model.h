// AMX's instructions in scalar code, in place of those of core/microkernels/isa/amx.h. Whatever the
// processor would answer with a fault ends the program.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>

namespace tilemul {
namespace {

struct TileRegisters {
  bool is_configured = false;
  TileShapes shapes;
  char data[8][kTileRows][64];

  ~TileRegisters() { require(!is_configured, "a thread ended without releasing its tiles"); }

  static void require(bool holds, const char* otherwise) {
    if (!holds) std::fprintf(stderr, "AMX: %s\n", otherwise), std::abort();
  }
  auto& rows_of(int tile) {
    require(is_configured && tile < 8 && shapes.rows[tile] > 0, "the tile has no shape");
    require(shapes.row_bytes[tile] % 4 == 0, "its rows are no whole words");
    return data[tile];
  }
};
thread_local TileRegisters registers;

void configure_tiles(const TileShapes& shapes) {
  static_assert(sizeof shapes == 64);
  registers.require(shapes.palette == 1 && shapes.start_row == 0, "an unknown palette");
  for (int tile = 0; tile < 16; ++tile) {
    const int rows = shapes.rows[tile], bytes = shapes.row_bytes[tile];
    registers.require(rows <= (tile < 8 ? kTileRows : 0) && bytes <= 64, "a tile is too large");
    registers.require((rows == 0) == (bytes == 0), "a tile has only one side");
  }
  registers.is_configured = true, registers.shapes = shapes;
  std::memset(registers.data, 0, sizeof registers.data);
}
void release_tiles() { registers.is_configured = false; }

template <int Tile>
void zero_tile() {
  std::memset(registers.rows_of(Tile), 0, sizeof registers.data[0]);
}
template <int Tile>
void load_tile(const char* from, Int stride) {
  zero_tile<Tile>();
  for (int i = 0; i < registers.shapes.rows[Tile]; ++i)
    std::memcpy(registers.data[Tile][i], from + i * stride, registers.shapes.row_bytes[Tile]);
}
template <int Tile>
void store_tile(char* to, Int stride) {
  const auto& rows = registers.rows_of(Tile);
  for (int i = 0; i < registers.shapes.rows[Tile]; ++i)
    std::memcpy(to + i * stride, rows[i], registers.shapes.row_bytes[Tile]);
}

// Subnormal numbers count as zero, going in and coming out.
float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

float bfloat16_at(const char* at) {
  const std::uint32_t bits = std::uint32_t{load<std::uint16_t>(at)} << 16;
  return flushed(load<float>(reinterpret_cast<const char*>(&bits)));
}

__attribute__((noinline)) void multiply_tiles(DType of_left, DType of_right, int sums, int left,
                                              int right) {
  auto &c = registers.rows_of(sums), &a = registers.rows_of(left), &b = registers.rows_of(right);
  const TileShapes& shapes = registers.shapes;
  const int steps = shapes.rows[right];
  registers.require(sums != left && sums != right && left != right, "a tile is used twice");
  registers.require(shapes.rows[sums] == shapes.rows[left] && shapes.row_bytes[left] == 4 * steps &&
                        shapes.row_bytes[sums] == shapes.row_bytes[right],
                    "the shapes do not match");
  const auto byte_of = [](DType type, char x) {
    return is_signed(type) ? std::int8_t(x) : int{std::uint8_t(x)};
  };
  for (int i = 0; i < shapes.rows[sums]; ++i) {
    for (int j = 0; j < shapes.row_bytes[sums]; j += 4) {
      if (of_left == DType::bfloat16) {
        float halves[2] = {};  // the even and the odd terms are summed apart
        for (int k = 0; k < 2 * steps; ++k) {
          float& sum = halves[k % 2];
          sum = flushed(
              std::fma(bfloat16_at(&a[i][2 * k]), bfloat16_at(&b[k / 2][j + k % 2 * 2]), sum));
        }
        store(&c[i][j], flushed(flushed(load<float>(&c[i][j])) + flushed(halves[0] + halves[1])));
      } else {
        std::uint32_t sum = load<std::uint32_t>(&c[i][j]);
        for (int k = 0; k < 4 * steps; ++k)
          sum += byte_of(of_left, a[i][k]) * byte_of(of_right, b[k / 4][j + k % 4]);
        store(&c[i][j], sum);
      }
    }
  }
}

template <DType OfLeft, DType OfRight, int Sums, int Left, int Right>
void multiply_tiles() {
  multiply_tiles(OfLeft, OfRight, Sums, Left, Right);
}

}  // namespace
}  // namespace tilemul
