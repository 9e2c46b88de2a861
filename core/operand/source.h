// Where an operand's cache blocks come from. Each kind of operand knows how to pack itself.
#pragma once

#include <memory>

#include "operand/offsets.h"
#include "plan/packed_layout.h"

namespace tilemul {

// For each vector of a packed cache block: its first lane (as `operand`), and its offset there.
using Vectors = ShortList<Place, 4>;

// Vectors that cover `count` contiguous lanes; the last steps back if it can.
Vectors dense_vectors(Int count, Int width, Int element_bytes);

// Where a cache block starts in its operand.
struct Origin {
  Origin(char* first, const Int* indices = nullptr, char* const* whole = nullptr)
      : data(first), corner(indices), arrays(whole) {}

  char* data;  // its first element
  // That element's index along each axis, if the plan has tables or quantized weights. For a
  // window, the positions that it has moved along each of its axes.
  const Int* corner;
  char* const* arrays;  // the values and the scales of quantized weights, or a window's array
};

// Packs the cache blocks of one shape.
class Source {
 public:
  virtual ~Source() = default;
  virtual void pack(const Origin& origin, char* packed) const = 0;
  // Only for C. If its format has no kernels, the micro-kernel could not apply beta, and this does.
  virtual void unpack(const Origin&, char* /*packed*/, const Scalar& /*beta*/) const {}
  virtual Int table_bytes() const = 0;
};

std::unique_ptr<const Source> source_of(const Plan& plan, int operand, const View& view,
                                        const Extents& extents, const Vectors& vectors);

}  // namespace tilemul
