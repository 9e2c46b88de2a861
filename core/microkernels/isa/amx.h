// AMX's instructions. In assembly, since compilers' intrinsics do not say that they read memory.
#pragma once

#include TILEMUL_SET_HEADER

namespace tilemul {
namespace {

// What `ldtilecfg` reads. A register without rows cannot be used.
struct alignas(64) TileShapes {
  std::uint8_t palette = 1, start_row = 0, reserved[14] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};

  void set(int tile, Int height, Int bytes) {
    rows[tile] = static_cast<std::uint8_t>(height);
    row_bytes[tile] = static_cast<std::uint16_t>(height ? bytes : 0);
  }
};
constexpr int kTileRows = 16;  // the most, each of at most 16 words

}  // namespace
}  // namespace tilemul

#ifdef TILEMUL_AMX_MODEL
#include TILEMUL_AMX_MODEL
#else

namespace tilemul {
namespace {

TILEMUL_INLINE void configure_tiles(const TileShapes& shapes) {
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}
TILEMUL_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
TILEMUL_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}
template <int Tile>
TILEMUL_INLINE void load_tile(const char* from, Int stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}
template <int Tile>
TILEMUL_INLINE void store_tile(char* to, Int stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

// Sums += Left x Right, whose elements have these types. Each row of Right is a step of k-packs.
template <DType OfLeft, DType OfRight, int Sums, int Left, int Right>
TILEMUL_INLINE void multiply_tiles() {
#define TILEMUL_MULTIPLY(instruction) \
  asm volatile(#instruction " %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right))
  if constexpr (OfLeft == DType::bfloat16) {
    TILEMUL_MULTIPLY(tdpbf16ps);
  } else if constexpr (is_signed(OfLeft) && is_signed(OfRight)) {
    TILEMUL_MULTIPLY(tdpbssd);
  } else if constexpr (is_signed(OfLeft)) {
    TILEMUL_MULTIPLY(tdpbsud);
  } else if constexpr (is_signed(OfRight)) {
    TILEMUL_MULTIPLY(tdpbusd);
  } else {
    TILEMUL_MULTIPLY(tdpbuud);
  }
}

}  // namespace
}  // namespace tilemul

#endif
