// Instantiates a family's micro-kernels for the instruction set that is being compiled: one for
// each tile shape that fits the registers.
#pragma once

#include "microkernels/dot.h"
#include "microkernels/matrix_tile.h"
#include "microkernels/move.h"
#include "microkernels/norms.h"
#include "microkernels/outer.h"
#include "microkernels/planes.h"
#include "microkernels/post_ops.h"
#include "microkernels/sliding.h"
#include "microkernels/softmax.h"
#include "microkernels/stationary.h"
#include "microkernels/streams.h"
#include "microkernels/tiny.h"

namespace tilemul {
namespace {

template <class Math, class Stored, Kernel Kind, int Rows, int Width>
constexpr bool has_tile() {
  constexpr int vectors = Width ? Width : 1;
  constexpr bool is_half = Stored::kBytes != Math::kBytes;
  constexpr bool is_small = Rows <= 4 && Rows * vectors <= 8;
  // Registers hold the accumulators, a row of B, and one value of A.
  constexpr int registers = Math::kParts * Rows * vectors + vectors + 1 + Math::kSpareRegisters;
  if (registers > kRegisters || (kIsPortable && !is_small)) return false;
  // Instructions that multiply matrices take rows in pairs, and two steps of B.
  if (Kind == Kernel::outer && Math::kSteps == 2)
    return (Rows + Rows % 2 + 2) * vectors + 2 <= kRegisters;
  // Widening 16-bit floats in the tile pays only while few rows reuse B; for more, it is packed.
  if (Kind == Kernel::outer) return !is_half || Rows <= 4;
  // A load per multiply-add is the limit, so a larger tile gains nothing.
  if (Kind == Kernel::lanewise) return !is_half && is_small;
  // A dot tile keeps a pointer for each row and column, and would run out of integer registers.
  return Width > 0 && (Rows <= 4 || Width == 1);
}

template <class Math, class Stored, int Width>
constexpr MicroKernel stationary_kernel() {
  if constexpr (StationaryTile<Math, Stored, Width>::kFits)
    return StationaryTile<Math, Stored, Width>::run;
  return nullptr;
}

template <class Math, class Stored, Kernel Kind, int Rows, int Width>
constexpr void add_tile(TileTable& table) {
  MicroKernel& kernel = table.by_shape[Rows - 1][Width];
  if constexpr (!has_tile<Math, Stored, Kind, Rows, Width>()) {
    kernel = nullptr;
  } else if constexpr (Kind == Kernel::dot) {
    kernel = DotTile<Math, Stored, Rows, Width>::run;
  } else if constexpr (Kind == Kernel::outer && Math::kSteps == 2 && Rows > 1) {
    kernel = MatrixTile<Math, Rows, Width>::run;
    table.prefetches[Rows - 1][Width] = true;
  } else {
    using Outer = OuterTile<Math, Stored, Kind == Kernel::lanewise, Rows, Width>;
    kernel = Outer::run;
    table.prefetches[Rows - 1][Width] = Outer::kIsUnrolled;
    // The other types have more arithmetic for each byte, beside which packing is cheap.
    if constexpr (Outer::kIsUnrolled && Math::kParts == 1 && !Math::kHasKPacks &&
                  std::is_floating_point_v<typename Math::Real>) {
      table.packing[Rows - 1][Width] = Outer::template tiles<true, false, true>;
    }
  }
}

template <class Math, class Stored, Kernel Kind, int... Shape>
constexpr TileTable tile_table(std::integer_sequence<int, Shape...>) {
  constexpr int kWidths = kMaxNr + 1;
  TileTable table{};
  (add_tile<Math, Stored, Kind, Shape / kWidths + 1, Shape % kWidths>(table), ...);
  if constexpr (Kind == Kernel::dot) table.chained[1] = DotTile<Math, Stored, 1, 1, 4>::run;
  if constexpr (Kind == Kernel::outer && Math::kParts == 1) {
    table.chained[0] = OuterTile<Math, Stored, false, 1, 0, 4>::run;
    table.chained[1] = OuterTile<Math, Stored, false, 1, 1, 4>::run;
    table.chained[2] = OuterTile<Math, Stored, false, 1, 2, 4>::run;
  }
  if constexpr (Kind == Kernel::outer && Math::kParts == 1 && !Math::kHasKPacks &&
                std::is_floating_point_v<typename Math::Real>) {
    table.stationary_depth = kStationaryDepth;
    table.stationary[1] = stationary_kernel<Math, Stored, 1>();
    table.stationary[2] = stationary_kernel<Math, Stored, 2>();
    table.stationary[3] = stationary_kernel<Math, Stored, 3>();
  }
  return table;
}

template <class Math, class Stored, Kernel Kind>
constexpr TileTable tile_table() {
  constexpr int kShapes = kMaxMr * (kMaxNr + 1);
  return tile_table<Math, Stored, Kind>(std::make_integer_sequence<int, kShapes>());
}

template <class Math, int Depth, int Lanes>
constexpr MicroKernel tiny_kernel() {
  if constexpr (!kIsPortable && TinyTile<Math, Depth, Lanes>::kFits)
    return TinyTile<Math, Depth, Lanes>::run;
  return nullptr;
}

template <class Math, int Side, int... Shape>
constexpr TinyTable tiny_table(std::integer_sequence<int, Shape...>) {
  TinyTable table{};
  ((table.by_shape[Shape / Side][Shape % Side] =
        tiny_kernel<Math, Shape / Side + 1, Shape % Side + 1>()),
   ...);
  return table;
}

template <class Math, int Side>
constexpr TinyTable kTinyTable =
    tiny_table<Math, Side>(std::make_integer_sequence<int, Side * Side>());

template <class Math, class Stored = Plain<Math::kBytes>>
constexpr StoredKernels stored_as(DType type) {
  StoredKernels kernels{};
  kernels.type = type;
  kernels.tiles[int(Kernel::outer)] = tile_table<Math, Stored, Kernel::outer>();
  kernels.tiles[int(Kernel::lanewise)] = tile_table<Math, Stored, Kernel::lanewise>();
  kernels.tiles[int(Kernel::dot)] = tile_table<Math, Stored, Kernel::dot>();
  kernels.pack = Mover<Stored, true>::move;
  kernels.unpack = Mover<Stored, false>::move;
  if constexpr (std::is_floating_point_v<typename Math::Real> && Math::kParts == 1) {
    kernels.post_ops = PostOps<Math, Stored>::run;
    kernels.norms_across = Norms<Math, Stored>::across;
    kernels.norms_along = Norms<Math, Stored>::along;
  }
  return kernels;
}

template <class Math, int Count>
constexpr Family family_of(const StoredKernels (&stored)[Count], const TinyTable* tiny = nullptr) {
  constexpr bool is_float = std::is_floating_point_v<typename Math::Real>;
  Family family{};
  family.packed[0] = family.packed[1] = stored[0].type;
  family.accumulator = accumulator_of(stored[0].type);
  family.parts = Math::kParts;
  family.slots = is_float ? 1 : 1.2;  // an integer's addition is an instruction of its own
  family.stored = stored, family.stored_count = Count, family.tiny = kIsPortable ? nullptr : tiny;
  family.add = add<typename Math::V>;
  if constexpr (is_float) family.scale = scale<Math>;
  if constexpr (is_float && Math::kParts == 1 && !Math::kHasKPacks) {
    family.planes = kPlanes<Math>;
    family.softmax = &Softmax<Math>::kKernels;
    family.sliding = &kSlidingTable<Math, false>;
  }
  return family;
}

template <int Count>
constexpr Families families_of(const Family (&families)[Count]) {
  return {families, Count};
}

}  // namespace
}  // namespace tilemul
