// Packs one cache block of an operand, or unpacks one of C, converting the type on the way.
#pragma once

#include "operand/source.h"

namespace tilemul {

class Packer {
 public:
  // `corner` is where the cache block starts in the operand's tables, if it has any.
  Packer(const Plan& plan, int operand, const View& view, const Extents& extents,
         const Vectors& vectors, const Int* corner);

  void pack(const char* operand, char* packed) const;
  // Reads no element outside these offsets, and packs anything in the place of such.
  struct Span {
    Int lowest, highest;
  };
  void pack_within(const Span& array, const char* operand, char* packed) const;
  void unpack(char* operand, char* packed, const Scalar& beta) const;
  Int heap_bytes() const;

  // The first so many lanes, at the first so many places, of a cache block that is not in panels.
  struct Part {
    Int lanes, places;
  };
  // Packs or unpacks it, and touches no byte beyond it, in the operand or in its packed copy.
  void move_part(bool packs, char* operand, char* packed, Part part) const;

 private:
  void classify_vectors(const Vectors& vectors, bool may_read_gaps);
  void measure_run();
  Move move() const;
  void gather(const char* operand, Int first, Int count, char* raw) const;
  void pack_places(const char* operand, char* packed, Int first, Int end) const;
  void pack_converting(const char* operand, char* packed, Part first, Part end,
                       const Span* array = nullptr) const;
  void unpack_converting(char* operand, const char* packed, const Scalar& beta, Int first_lane,
                         Part part) const;

  const StoredKernels* kernels_;  // null for formats that only `convert` knows
  Format format_;
  DType packed_type_, result_;
  Int element_;                     // the bytes of one in the operand
  std::optional<Int> step_stride_;  // if the steps of a k-pack lie apart
  Int lane_count_ = 1, width_, run_ = 1;
  bool contiguous_ = true, is_dense_;  // all the lanes: in the operand, and once packed
  bool conjugates_;
  Int plane_ = 0;
  Ints lanes_;  // this and the lists below are those of a `Move`
  Vectors whole_, alternate_, scattered_;
  Vectors in_panels_;  // as they were given, if `pack_converting` may need them
  ShortList<Place, 4> places_;
};

}  // namespace tilemul
