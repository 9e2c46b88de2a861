#include "operand/row_packer.h"

namespace tilemul {

RowPacker::RowPacker(const StoredKernels& kernels, const Rows& rows, Int width)
    : kernels_(kernels),
      vector_lanes_(isa().vector_bytes / size_of(accumulator_of(kernels.type))),
      is_transposed_(width == kTransposed),
      is_contiguous_(rows.stride == size_of(kernels.type)) {
  const Int lanes = is_transposed_ ? rows.most : rows.length,
            steps = is_transposed_ ? rows.length : rows.most;
  const Int vectors = std::max<Int>(ceil_div(lanes, vector_lanes_), 1),
            vector_bytes = isa().vector_bytes;
  panels_.width = width > 0 ? width : vectors;
  panels_.step = panels_.width * vector_bytes;
  panels_.apart = steps * panels_.step + 64;  // so that panels do not share sets of the cache
  bytes_ = ceil_div(vectors, panels_.width) * panels_.apart;

  for (Int v = 0, lane = 0; lane < lanes; ++v, lane += vector_lanes_) {
    const Int packed = v / panels_.width * panels_.apart + v % panels_.width * vector_bytes;
    if (is_transposed_) {
      scattered_.push_back({lane, packed});
    } else if (is_contiguous_ && lane + vector_lanes_ <= lanes) {
      whole_.push_back({lane * rows.stride, packed});
    } else {
      scattered_.push_back({lanes_.size(), packed});
      for (Int i = lane; i < lane + vector_lanes_; ++i)
        lanes_.push_back(std::min(i, lanes - 1) * rows.stride);
    }
  }
  places_.resize(is_transposed_ ? steps : 0);
  for (Int i = 0; i < places_.size(); ++i) places_[i] = {i * rows.stride, i * panels_.step};
}

void RowPacker::move(MoveKernel kernel, char* origin, const Int* indices, Int step, Int count,
                     Int length, char* packed) const {
  if (!is_transposed_) {
    ShortList<Place, 512> places;
    places.resize(count);
    const Int packed_step = panels_.step;
    for (Int i = 0; i < count; ++i) places[i] = {indices[i] * step, i * packed_step};
    kernel({whole_.begin(), scattered_.begin(), lanes_.begin(), places.begin(), whole_.size(),
            scattered_.size(), count, 1, 0},
           origin, packed);
  } else if (length > 0) {
    ShortList<Int, 32> lanes;
    lanes.resize(scattered_.size() * vector_lanes_);
    for (Int i = 0; i < count; ++i) lanes[i] = indices[i] * step;
    std::fill(lanes.begin() + count, lanes.end(), lanes[count - 1]);
    kernel({nullptr, scattered_.begin(), lanes.begin(), places_.begin(), 0, scattered_.size(),
            length, is_contiguous_ ? length : 1, 0},
           origin, packed);
  }
}

}  // namespace tilemul
