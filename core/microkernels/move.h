// The packer, and the same in reverse: by whole vectors, or by transposing 128-bit parts. A gather
// is a transposition of runs of one element.
#pragma once

#include "microkernels/storage.h"

namespace tilemul {
namespace {

template <class Stored, bool Packs>
struct Mover {
  static constexpr int kLanes = Stored::kLanes;
  static constexpr int kSide = kLanes / kVec128s;
  static constexpr bool kWidensVectors = Stored::kBytes == 2 && kVec128s > 1;
  // Lines that are a multiple of kWayBytes apart share a set of L1, which has 8 to 12 ways.
  static constexpr bool kOverfillsSets = kLanes > 12;
  static constexpr Int kWayBytes = 4096;

  static TILEMUL_INLINE void move_vector(char* operand, char* packed) {
    if constexpr (Packs) {
      store(packed, Stored::read(operand));
    } else {
      Stored::write(operand, load<F32>(packed));
    }
  }

  // Transposes `Count` contiguous elements of each lane into `Count` vectors, one for each place.
  template <int Count>
  static TILEMUL_INLINE void transpose(const Int (&lanes)[kLanes], char* operand, char* packed,
                                       const Place* places) {
    operand += places->operand;
    F32 vectors[kSide];
    Vec128 parts[kSide][kVec128s];
    if constexpr (Packs) {
      TILEMUL_UNROLL for (int i = 0; i < kSide; ++i) {
        TILEMUL_UNROLL for (int g = 0; g < kVec128s; ++g) {
          parts[i][g] = Stored::read_raw(operand + lanes[g * kSide + i], Count);
        }
        vectors[i] = join(parts[i]);
      }
      transpose_vec128s(vectors);
      TILEMUL_UNROLL for (int i = 0; i < Count; ++i) {
        store(packed + places[i].packed, Stored::decode(vectors[i]));
      }
    } else {
      TILEMUL_UNROLL for (int i = 0; i < kSide; ++i) {
        vectors[i] = i < Count ? Stored::encode(load<F32>(packed + places[i].packed)) : vectors[0];
      }
      transpose_vec128s(vectors);
      TILEMUL_UNROLL for (int i = 0; i < kSide; ++i) split(vectors[i], parts[i]);
      // Backwards: a lane that only fills the vector is overwritten by the real one.
      TILEMUL_UNROLL for (int lane = kLanes - 1; lane >= 0; --lane) {
        Stored::write_raw(operand + lanes[lane], parts[lane % kSide][lane / kSide], Count);
      }
    }
  }

  // For runs of a vector or more. Widening whole vectors is twice as fast as by 128-bit parts.
  static TILEMUL_INLINE void pack_long_run(const Int (&lanes)[kLanes], const char* operand,
                                           char* packed, const Place* places, Int run) {
    for_each_vector(places, run, [&](const Place* at) __attribute__((always_inline)) {
      F32 vectors[kLanes];
      TILEMUL_UNROLL for (int i = 0; i < kLanes; ++i) {
        vectors[i] = Stored::read(operand + at->operand + lanes[i]);
      }
      transpose_vectors(vectors);
      TILEMUL_UNROLL for (int i = 0; i < kLanes; ++i) store(packed + at[i].packed, vectors[i]);
    });
  }

  // Whole vectors, to a few lanes at a time. Where the lanes share a set of L1, all of them at once
  // would evict each other's lines before those are full.
  static TILEMUL_INLINE void unpack_long_run(const Int (&lanes)[kLanes], char* operand,
                                             const char* packed, const Place* places, Int run) {
    for (int part = kVec128s - 1; part >= 0; --part) {  // backwards, as in `transpose`
      for_each_vector(places, run, [&](const Place* at) __attribute__((always_inline)) {
        F32 vectors[kSide];
        TILEMUL_UNROLL for (int i = 0; i < kSide; ++i) {
          Vec128 parts[kVec128s];
          TILEMUL_UNROLL for (int g = 0; g < kVec128s; ++g) {
            parts[g] = load<Vec128>(packed + at[g * kSide + i].packed + part * 16);
          }
          vectors[i] = join(parts);
        }
        transpose_vec128s(vectors);
        char* const to = operand + at->operand;
        TILEMUL_UNROLL for (int i = kSide - 1; i >= 0; --i) {
          Stored::write(to + lanes[part * kSide + i], vectors[i]);
        }
      });
    }
  }

  // Visits a run's places, a vector's worth at a time. The last visit may overlap the one before.
  template <class Visit>
  static TILEMUL_INLINE void for_each_vector(const Place* places, Int run, Visit visit) {
    for (Int i = 0; i < run; i += kLanes) visit(places + (i + kLanes < run ? i : run - kLanes));
  }

  template <int Count>
  static void move_scattered(const Move& move, char* operand, char* packed) {
    const Int run = move.run;
    // A batch of places at a time, so that lines which two vectors share stay in L1 between them.
    const Int batch = run >= 64 ? run : 64 / run * run;
    for (Int first = 0; first < move.place_count; first += batch) {
      const Place* const end =
          move.places + (first + batch < move.place_count ? first + batch : move.place_count);
      for (Int v = 0; v < move.scattered_count; ++v) {
        Int lanes[kLanes];
        TILEMUL_UNROLL for (int i = 0; i < kLanes; ++i) {
          lanes[i] = move.lanes[move.scattered[v].operand + i];
        }
        char* const vector = packed + move.scattered[v].packed;
        for (const Place* places = move.places + first; places != end; places += run) {
          if constexpr (Count == kSide && Packs && kWidensVectors) {
            if (run >= kLanes) {
              pack_long_run(lanes, operand, vector, places, run);
              continue;
            }
          } else if constexpr (Count == kSide && !Packs && kOverfillsSets) {
            if (run >= kLanes && (lanes[1] - lanes[0]) % kWayBytes == 0) {
              unpack_long_run(lanes, operand, vector, places, run);
              continue;
            }
          }
          // The last elements of a run step back over those before.
          const Place* const last = places + run - Count;
          if constexpr (Count == kSide) {
            for (const Place* k_pack = places; k_pack < last; k_pack += Count) {
              transpose<Count>(lanes, operand, vector, k_pack);
            }
          }
          transpose<Count>(lanes, operand, vector, last);
        }
      }
    }
  }

  // Several places at a time: more lines are in flight, and a panel is written in longer pieces.
  template <int Count>
  static TILEMUL_INLINE void move_whole(const Move& move, const Place* places, char* operand,
                                        char* packed) {
    char *in_operand[Count], *in_packed[Count];
    TILEMUL_UNROLL for (int i = 0; i < Count; ++i) {
      in_operand[i] = operand + places[i].operand, in_packed[i] = packed + places[i].packed;
    }
    const Place* const end = move.whole + move.whole_count;
    for (const Place* vector = move.whole; vector != end; ++vector) {
      const Place at = *vector;
      TILEMUL_UNROLL for (int i = 0; i < Count; ++i) {
        move_vector(in_operand[i] + at.operand, in_packed[i] + at.packed);
      }
    }
  }

  // The second load starts one element early, so that it ends with the last that is wanted.
  struct EvenThenOdd {
    static constexpr int source(int word) { return 2 * word + (2 * word >= kWords); }
  };
  static void pack_alternate(const Move& move, const char* operand, char* packed) {
    const Place *const first = move.alternate, *const end = first + move.alternate_count;
    for (const Place* place = move.places; place != move.places + move.place_count; ++place) {
      const char* const from = operand + place->operand;
      char* const to = packed + place->packed;
      for (const Place* vector = first; vector != end; ++vector) {
        const char* const at = from + vector->operand;
        store(to + vector->packed,
              shuffle_words<EvenThenOdd>(load<F32>(at), load<F32>(at + kVectorBytes - 4),
                                         std::make_integer_sequence<int, kWords>()));
      }
    }
  }

  static void move(const Move& move, char* operand, char* packed) {
    if constexpr (Packs && Stored::kBytes == 4) {
      if (move.alternate_count) pack_alternate(move, operand, packed);
    }
    if (move.whole_count) {
      const Place *place = move.places, *const end = place + move.place_count;
      for (; end - place >= 4; place += 4) move_whole<4>(move, place, operand, packed);
      for (; place != end; ++place) move_whole<1>(move, place, operand, packed);
    }
    if (!move.scattered_count) return;
    if (move.run >= kSide) return move_scattered<kSide>(move, operand, packed);
    if constexpr (kSide == 4) {
      if (move.run == 3) return move_scattered<3>(move, operand, packed);
      if (move.run == 2) return move_scattered<2>(move, operand, packed);
    }
    move_scattered<1>(move, operand, packed);
  }
};

}  // namespace
}  // namespace tilemul
