// Stamps out every kernel for the instruction set whose file includes this, for each type and each
// tile that fits the registers.
#pragma once

#include "kernels/dot.h"
#include "kernels/move.h"
#include "kernels/outer.h"
#include "kernels/streams.h"

namespace tilemul {
namespace {

template <class Math, class Stored, Kernel Kind, int Rows, int Width>
constexpr TileKernel tile_kernel() {
  constexpr int vectors = Width ? Width : 1;
  constexpr bool is_half = Stored::kBytes != Math::kBytes;
  // The accumulators, a row of B, and one value of A.
  if constexpr (Math::kParts * Rows * vectors + vectors + 1 > kRegisters) {
    return nullptr;
  } else if constexpr (Kind == Kernel::outer) {
    // Reading halves in place pays while B is barely reused.
    if constexpr (is_half && Rows > 4) {
      return nullptr;
    } else {
      return OuterTile<Math, Stored, false, Rows, Width>::sweep;
    }
  } else if constexpr (Kind == Kernel::lanewise) {
    // A load per multiply-add is the limit, so a larger tile gains nothing.
    if constexpr (is_half || Rows > 4 || Rows * vectors > 8) {
      return nullptr;
    } else {
      return OuterTile<Math, Stored, true, Rows, Width>::sweep;
    }
  } else if constexpr (Width == 0 || (Rows > 4 && Width > 1)) {  // a pointer per row and column
    return nullptr;
  } else {
    return DotTile<Math, Stored, Rows, Width>::sweep;
  }
}

template <class Math, class Stored, Kernel Kind, int... Shape>
constexpr TileTable tile_table(std::integer_sequence<int, Shape...>) {
  constexpr int kWidths = kMaxTileColumns + 1;
  TileTable table{};
  ((table.by_shape[Shape / kWidths][Shape % kWidths] =
        tile_kernel<Math, Stored, Kind, Shape / kWidths + 1, Shape % kWidths>()),
   ...);
  if constexpr (Kind == Kernel::dot) table.chained[1] = DotTile<Math, Stored, 1, 1, 4>::sweep;
  if constexpr (Kind == Kernel::outer && Math::kParts == 1) {
    table.chained[0] = OuterTile<Math, Stored, false, 1, 0, 4>::sweep;
    table.chained[1] = OuterTile<Math, Stored, false, 1, 1, 4>::sweep;
    table.chained[2] = OuterTile<Math, Stored, false, 1, 2, 4>::sweep;
  }
  return table;
}

template <class Math, class Stored = Plain<Math::kBytes>>
constexpr KernelSet kernel_set() {
  constexpr auto shapes = std::make_integer_sequence<int, kMaxTileRows*(kMaxTileColumns + 1)>();
  KernelSet set{};
  set.tiles[int(Kernel::outer)] = tile_table<Math, Stored, Kernel::outer>(shapes);
  set.tiles[int(Kernel::lanewise)] = tile_table<Math, Stored, Kernel::lanewise>(shapes);
  set.tiles[int(Kernel::dot)] = tile_table<Math, Stored, Kernel::dot>(shapes);
  set.pack = Mover<Stored, true>::move;
  set.unpack = Mover<Stored, false>::move;
  set.add = add<typename Math::V>;
  if constexpr (typename Math::Real(0.5) != 0) {
    set.scale = scale<Math>;
    if constexpr (Math::kParts == 1) {
      set.norms_across = Norms<Math, Stored>::across;
      set.norms_along = Norms<Math, Stored>::along;
    }
  }
  return set;
}

constexpr Isa stamp(const char* name, Int l2_bytes) {
  using Single = RealMath<float, F32>;
  return {name,
          kVectorBytes,
          l2_bytes,
          {kernel_set<Single>(), kernel_set<RealMath<double, F64>>(),
           kernel_set<ComplexMath<float, F32>>(), kernel_set<ComplexMath<double, F64>>(),
           kernel_set<RealMath<std::uint32_t, U32>>(), kernel_set<Int64Math>(),
           kernel_set<Single, Half<DType::float16>>(), kernel_set<Single, Half<DType::bfloat16>>()},
          spin,
          stream};
}

}  // namespace
}  // namespace tilemul
