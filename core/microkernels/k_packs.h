// Operands of the dot-product instructions. A word holds a K-pack of two or four steps of K, and
// from then on is packed, broadcast and loaded as any 32-bit element is.
#pragma once

#include "microkernels/instantiate.h"
#include "microkernels/quantized/instantiate.h"

namespace tilemul {
namespace {

// `Instruction::step` adds the products of each word's K-pack to that word's sum.
template <class T, class Vector, class Instruction>
struct KPackMath : RealMath<T, Vector> {
  static constexpr bool kHasKPacks = true, kTransposes = Instruction::kTransposes;
  static constexpr int kSpareRegisters = Instruction::kSpareRegisters, kSteps = Instruction::kSteps;

  static TILEMUL_INLINE Vector broadcast(const char* a, int) {
    return (Vector)splat<U32>(load<std::uint32_t>(a));
  }
  static TILEMUL_INLINE Vector step(Vector a, Vector b, Vector sum, int) {
    return Instruction::step((U32)a, (U32)b, sum);
  }
  static TILEMUL_INLINE Vector step_matrices(Vector rows, Vector columns, Vector sums) {
    return Instruction::step_matrices((U32)rows, (U32)columns, sums);
  }
};

// The low byte of each half of a word, extended to the half.
template <bool Signed>
TILEMUL_INLINE U32 fill_halves(U32 words) {
  typedef std::int16_t Shorts __attribute__((vector_size(kVectorBytes)));
  return Signed ? (U32)((Shorts)(words << 8) >> 8) : words;
}

// Two adjacent bytes, read as a pair of int16.
template <bool Signed>
struct BytePair {
  static constexpr int kBytes = 2, kLanes = kWords;

  static TILEMUL_INLINE F32 read(const char* from) {
    return (F32)widen_bytes<Signed>(load<Halves>(from));
  }
  static TILEMUL_INLINE F32 read_some(const char* from, Int count) {
    return (F32)widen_bytes<Signed>(load_some_halves(from, count));
  }
  static TILEMUL_INLINE Vec128 read_raw(const char* from, int count) {
    return load_halves_as_words(from, count);
  }
  static TILEMUL_INLINE F32 decode(F32 raw) {
    return (F32)fill_halves<Signed>(((U32)raw & 0xff) | ((U32)raw & 0xff00) << 8);
  }
};

// Packs K-packs whose elements lie apart in the operand.
template <class Element, int KPack>
struct Interleaver {
  static constexpr int kBits = 32 / KPack;
  static constexpr bool kExtendsSign = std::is_signed_v<Element> && 8 * sizeof(Element) < kBits;

  static TILEMUL_INLINE U32 whole(const char* from, Int apart) {
    U32 words{};
    TILEMUL_UNROLL for (int i = 0; i < KPack; ++i, from += apart) {
      words |= (sizeof(Element) == 1 ? extend_bytes(from) : extend(load<Halves>(from)))
               << i * kBits;
    }
    return fill_halves<kExtendsSign>(words);
  }
  static TILEMUL_INLINE std::uint32_t one(const char* from, Int apart) {
    std::uint32_t word = 0;
    TILEMUL_UNROLL for (int i = 0; i < KPack; ++i, from += apart) {
      word |= (static_cast<std::uint32_t>(load<Element>(from)) & ((1u << kBits) - 1)) << i * kBits;
    }
    return word;
  }

  static void move(const Move& move, char* operand, char* packed) {
    const Int apart = move.step_stride;
    const Place* const whole_end = move.whole + move.whole_count;
    for (const Place* place = move.places; place != move.places + move.place_count; ++place) {
      const char* const from = operand + place->operand;
      char* const to = packed + place->packed;
      for (const Place* vector = move.whole; vector != whole_end; ++vector) {
        store(to + vector->packed, whole(from + vector->operand, apart));
      }
      for (Int v = 0; v < move.scattered_count; ++v) {
        const Int* const lanes = move.lanes + move.scattered[v].operand;
        for (int i = 0; i < kWords; ++i)
          store(to + move.scattered[v].packed + 4 * i, one(from + lanes[i], apart));
      }
    }
  }
};

// For an operand of `Element`s. Only the dot kernel has a use for narrow K-packs in place.
template <class Math, class Element, int KPack>
constexpr StoredKernels k_packed_from(DType type) {
  constexpr bool is_plain = sizeof(Element) * KPack == 4;
  using Stored = std::conditional_t<is_plain, Plain<4>, BytePair<std::is_signed_v<Element>>>;
  StoredKernels kernels{};
  kernels.type = type;
  if constexpr (is_plain)
    kernels.tiles[int(Kernel::outer)] = tile_table<Math, Stored, Kernel::outer>();
  kernels.tiles[int(Kernel::dot)] = tile_table<Math, Stored, Kernel::dot>();
  kernels.pack = Mover<Stored, true>::move;
  kernels.interleave = Interleaver<Element, KPack>::move;
  return kernels;
}

template <class Instruction>
using IntegerKPacks = KPackMath<std::uint32_t, U32, Instruction>;
template <class Instruction>
using FloatKPacks = KPackMath<float, F32, Instruction>;

template <class Math>
constexpr StoredKernels kInt16Pairs[] = {k_packed_from<Math, std::int16_t, 2>(DType::int16),
                                         k_packed_from<Math, std::int8_t, 2>(DType::int8),
                                         k_packed_from<Math, std::uint8_t, 2>(DType::uint8)};
template <class Math>
constexpr StoredKernels kByteQuads[] = {k_packed_from<Math, std::uint8_t, 4>(DType::uint8)};
template <class Math>
constexpr StoredKernels kBfloat16Pairs[] = {k_packed_from<Math, std::uint16_t, 2>(DType::bfloat16)};

template <class Instruction>
constexpr Family dot_product_family(DType a, DType b) {
  Family family{};
  if constexpr (Instruction::kPacked == DType::bfloat16) {
    family = family_of<FloatKPacks<Instruction>>(kBfloat16Pairs<FloatKPacks<Instruction>>);
  } else if constexpr (Instruction::kPacked == DType::int16) {
    family = family_of<IntegerKPacks<Instruction>>(kInt16Pairs<IntegerKPacks<Instruction>>);
  } else {
    family = family_of<IntegerKPacks<Instruction>>(kByteQuads<IntegerKPacks<Instruction>>);
  }
  family.instruction = Instruction::kName, family.needs = Instruction::kNeeds;
  family.packed[0] = a, family.packed[1] = b;
  family.kr = 4 / size_of(a);
  family.slots = Instruction::kSlots, family.steps = Instruction::kSteps;
  family.needs_seven_bits = Instruction::kSaturates;
  return family;
}

// What most of these instructions have in common.
template <DType Packed, Features Needs>
struct OneInstruction {
  static constexpr DType kPacked = Packed;
  static constexpr Features kNeeds = Needs;
  static constexpr int kSpareRegisters = 0, kSteps = 1;
  static constexpr double kSlots = 1;
  static constexpr bool kSaturates = false;
  static constexpr bool kTransposes = false;  // the sums of a matrix instruction
};

// An instruction whose operands differ in sign, with A and B exchanged.
template <class Instruction>
struct Exchanged : Instruction {
  static TILEMUL_INLINE U32 step(U32 a, U32 b, U32 sum) { return Instruction::step(b, a, sum); }
};

}  // namespace
}  // namespace tilemul
