// Packs rows that are only chosen while a product runs, such as the keys that attention's mask
// leaves visible. It drives the same move kernels as `Packer`, whose rows a plan fixes.
#pragma once

#include "base/short_list.h"
#include "microkernels/family.h"

namespace tilemul {

// Where a packed operand's vectors lie: `width` adjacent ones in each panel.
struct Panels {
  Int width;
  Int step, apart;  // the bytes to the next step of the sum, and to the next panel
};

class RowPacker {
 public:
  struct Rows {
    Int most;            // in one packed copy
    Int length, stride;  // the elements of each, and the bytes between them
  };
  // Each row becomes a step of panels that are `width` vectors wide, or with 0 of a single panel.
  // With kTransposed, each row becomes a lane of a single panel instead.
  static constexpr Int kTransposed = -1;
  RowPacker(const StoredKernels& kernels, const Rows& rows, Int width = 0);

  const Panels& panels() const { return panels_; }
  Int bytes() const { return bytes_; }

  // Row i lies at origin + step * indices[i]. The packed copy has the accumulator's type.
  void pack(const char* origin, const Int* indices, Int step, Int count, char* packed) const {
    move(kernels_.pack, const_cast<char*>(origin), indices, step, count, places_.size(), packed);
  }
  // If transposed: only the first `length` elements of the rows at these offsets.
  void pack_front(const char* origin, const Int* offsets, Int count, Int length,
                  char* packed) const {
    move(kernels_.pack, const_cast<char*>(origin), offsets, 1, count, length, packed);
  }
  void unpack(char* origin, const Int* indices, Int step, Int count, char* packed) const {
    move(kernels_.unpack, origin, indices, step, count, places_.size(), packed);
  }

 private:
  void move(MoveKernel kernel, char* origin, const Int* indices, Int step, Int count, Int length,
            char* packed) const;

  const StoredKernels& kernels_;
  const Int vector_lanes_;
  const bool is_transposed_, is_contiguous_;
  Panels panels_;
  Int bytes_;
  // The parts of a `Move` that do not depend on the rows: its lanes, or if transposed its places.
  ShortList<Place, 16> whole_, scattered_;
  Ints lanes_;
  ShortList<Place, 1> places_;
};

}  // namespace tilemul
