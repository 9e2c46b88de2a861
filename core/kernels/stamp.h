// Stamps out every kernel for the instruction set whose file includes this, for each type and each
// tile that fits the registers.
#pragma once

#include <iterator>

#include "kernels/dot.h"
#include "kernels/last_pass.h"
#include "kernels/move.h"
#include "kernels/norms.h"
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
constexpr StoredKernels stored_as(DType type) {
  constexpr auto shapes = std::make_integer_sequence<int, kMaxTileRows*(kMaxTileColumns + 1)>();
  StoredKernels kernels{};
  kernels.type = type;
  kernels.tiles[int(Kernel::outer)] = tile_table<Math, Stored, Kernel::outer>(shapes);
  kernels.tiles[int(Kernel::lanewise)] = tile_table<Math, Stored, Kernel::lanewise>(shapes);
  kernels.tiles[int(Kernel::dot)] = tile_table<Math, Stored, Kernel::dot>(shapes);
  kernels.pack = Mover<Stored, true>::move;
  kernels.unpack = Mover<Stored, false>::move;
  if constexpr (std::is_floating_point_v<typename Math::Real> && Math::kParts == 1) {
    kernels.last_pass = LastPass<Math, Stored>::sweep;
    kernels.norms_across = Norms<Math, Stored>::across;
    kernels.norms_along = Norms<Math, Stored>::along;
  }
  return kernels;
}

template <class Math, int Count>
constexpr Family family_of(const StoredKernels (&stored)[Count], Features needs = 0) {
  const DType packed = stored[0].type;
  Family family{needs, accumulator_of(packed), packed, Math::kBytes / size_of(packed), stored,
                Count, add<typename Math::V>,  nullptr};
  if constexpr (std::is_floating_point_v<typename Math::Real>) family.scale = scale<Math>;
  return family;
}

using Float32Math = RealMath<float, F32>;
using Float64Math = RealMath<double, F64>;
using Complex64Math = ComplexMath<float, F32>;
using Complex128Math = ComplexMath<double, F64>;
using Int32Math = RealMath<std::uint32_t, U32>;

constexpr StoredKernels kFloat32[] = {
    stored_as<Float32Math>(DType::float32),
    stored_as<Float32Math, Half<DType::float16>>(DType::float16),
    stored_as<Float32Math, Half<DType::bfloat16>>(DType::bfloat16)};
constexpr StoredKernels kFloat64[] = {stored_as<Float64Math>(DType::float64)};
constexpr StoredKernels kComplex64[] = {stored_as<Complex64Math>(DType::complex64)};
constexpr StoredKernels kComplex128[] = {stored_as<Complex128Math>(DType::complex128)};
constexpr StoredKernels kInt32[] = {stored_as<Int32Math>(DType::int32)};
constexpr StoredKernels kInt64[] = {stored_as<Int64Math>(DType::int64)};

constexpr Family kFamilies[] = {
    family_of<Float32Math>(kFloat32),     family_of<Float64Math>(kFloat64),
    family_of<Complex64Math>(kComplex64), family_of<Complex128Math>(kComplex128),
    family_of<Int32Math>(kInt32),         family_of<Int64Math>(kInt64)};

constexpr Isa stamp(const char* name, Features needs, Int l2_bytes) {
  return {name, needs, kVectorBytes, l2_bytes, kFamilies, std::size(kFamilies), spin, stream};
}

}  // namespace
}  // namespace tilemul
