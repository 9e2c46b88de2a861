// The packers of the 3M method, which gets a complex product from three real ones: of the real
// parts, of the imaginary parts, and of their sums. Each of the three is a plane of a cache block.
#pragma once

#include "microkernels/arithmetic.h"
#include "microkernels/storage.h"

namespace tilemul {
namespace {

enum class PlaneMove { pack_factor, pack_result, unpack_result };

template <class Math, PlaneMove Kind>
struct PlaneMover {
  using V = typename Math::V;
  static constexpr int kLanes = kVectorBytes / Math::kBytes, kSide = 16 / Math::kBytes;
  static constexpr int kWordsEach = Math::kBytes / 4;

  // The real or the imaginary parts of two vectors of complex numbers.
  template <int Part>
  struct Split {
    static constexpr int source(int word) {
      return (2 * (word / kWordsEach) + Part) * kWordsEach + word % kWordsEach;
    }
  };
  // The first or the second vector of complex numbers, from their real and imaginary parts.
  template <int Half>
  struct Join {
    static constexpr int source(int word) {
      const int number = word / kWordsEach;
      return number % 2 * kWords + (Half * kLanes + number) / 2 * kWordsEach + word % kWordsEach;
    }
  };
  template <class Pattern>
  static TILEMUL_INLINE V pick(V a, V b) {
    return (V)shuffle_words<Pattern>((F32)a, (F32)b, std::make_integer_sequence<int, kWords>());
  }

  // C goes in as the three products that would give it.
  static TILEMUL_INLINE void to_planes(V real, V imag, char* packed, Int plane, U32 signs) {
    imag = (V)((U32)imag ^ signs);
    store(packed, real);
    store(packed + plane, Kind == PlaneMove::pack_factor ? imag : V{});
    store(packed + 2 * plane, real + imag);
  }
  static TILEMUL_INLINE void from_planes(const char* packed, Int plane, V& real, V& imag) {
    const V of_reals = load<V>(packed), of_imags = load<V>(packed + plane);
    real = of_reals - of_imags, imag = load<V>(packed + 2 * plane) - of_reals - of_imags;
  }

  static TILEMUL_INLINE void move_vector(char* operand, char* packed, Int plane, U32 signs) {
    if constexpr (Kind == PlaneMove::unpack_result) {
      V real, imag;
      from_planes(packed, plane, real, imag);
      store(operand, pick<Join<0>>(real, imag));
      store(operand + kVectorBytes, pick<Join<1>>(real, imag));
    } else {
      const V first = load<V>(operand), second = load<V>(operand + kVectorBytes);
      to_planes(pick<Split<0>>(first, second), pick<Split<1>>(first, second), packed, plane, signs);
    }
  }

  // `Count` adjacent numbers of each lane. Transposing them also separates their parts.
  template <int Count>
  static TILEMUL_INLINE void transpose(const Int* lanes, char* operand, char* packed,
                                       const Place* places, Int plane, U32 signs) {
    constexpr Int kBytes = Count * 2 * Math::kBytes;
    operand += places->operand;
    V vectors[kSide] = {};
    Vec128 parts[kSide][kVec128s];
    if constexpr (Kind == PlaneMove::unpack_result) {
      TILEMUL_UNROLL for (int i = 0; i < Count; ++i) {
        from_planes(packed + places[i].packed, plane, vectors[2 * i], vectors[2 * i + 1]);
      }
      transpose_vec128s(vectors);
      TILEMUL_UNROLL for (int i = 0; i < kSide; ++i) split((F32)vectors[i], parts[i]);
      // Backwards: a lane that only fills the vector is overwritten by the real one.
      TILEMUL_UNROLL for (int lane = kLanes - 1; lane >= 0; --lane) {
        store_vec128(operand + lanes[lane], parts[lane % kSide][lane / kSide], kBytes);
      }
    } else {
      TILEMUL_UNROLL for (int i = 0; i < kSide; ++i) {
        TILEMUL_UNROLL for (int g = 0; g < kVec128s; ++g) {
          parts[i][g] = load_vec128(operand + lanes[g * kSide + i], kBytes);
        }
        vectors[i] = (V)join(parts[i]);
      }
      transpose_vec128s(vectors);
      TILEMUL_UNROLL for (int i = 0; i < Count; ++i) {
        to_planes(vectors[2 * i], vectors[2 * i + 1], packed + places[i].packed, plane, signs);
      }
    }
  }

  static void move(const Move& given, char* operand, char* packed) {
    const Move move = given;  // no store can change a copy, so its fields stay in registers
    const U32 signs = move.conjugates ? (U32)-V{} : U32{};
    const Place* const end = move.places + move.place_count;
    for (const Place* place = move.places; place != end && move.whole_count; ++place) {
      char *const from = operand + place->operand, *const to = packed + place->packed;
      for (const Place* vector = move.whole; vector != move.whole + move.whole_count; ++vector)
        move_vector(from + vector->operand, to + vector->packed, move.plane, signs);
    }
    for (Int v = 0; v < move.scattered_count; ++v) {
      const Int* const lanes = move.lanes + move.scattered[v].operand;
      char* const to = packed + move.scattered[v].packed;
      for (const Place* run = move.places; run != end; run += move.run) {
        Int i = 0;
        for (; i + kSide / 2 <= move.run; i += kSide / 2)
          transpose<kSide / 2>(lanes, operand, to, run + i, move.plane, signs);
        if (i < move.run) transpose<1>(lanes, operand, to, run + i, move.plane, signs);
      }
    }
  }
};

template <class Math, PlaneMove Packs>
constexpr StoredKernels planes_of() {
  StoredKernels kernels{};
  kernels.type = Math::kBytes == 4 ? DType::complex64 : DType::complex128;
  kernels.pack = PlaneMover<Math, Packs>::move;
  kernels.unpack = PlaneMover<Math, PlaneMove::unpack_result>::move;
  return kernels;
}

template <class Math>
constexpr StoredKernels kPlanes[] = {planes_of<Math, PlaneMove::pack_factor>(),
                                     planes_of<Math, PlaneMove::pack_factor>(),
                                     planes_of<Math, PlaneMove::pack_result>()};

}  // namespace
}  // namespace tilemul
