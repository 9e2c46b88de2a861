// Packs one operand's box, or unpacks C's, converting the type on the way.
#pragma once

#include "plan/packed_layout.h"
#include "run/offsets.h"

namespace tilemul {

class Transfer {
 public:
  Transfer() = default;
  // `vectors` gives each vector's first lane (as `operand`) and its place in the packed box.
  Transfer(const Plan& plan, int operand, const View& view, const Extents& extents,
           std::vector<Place> vectors);

  void pack(const char* operand, char* packed) const;

  // Whether C can be packed without loss, so that the kernel applies beta. If not, `unpack` does.
  bool is_lossless() const { return kernels_ != nullptr; }
  void unpack(char* operand, char* packed, const Scalar& beta) const;

  Int table_bytes() const;

 private:
  Move move() const;
  void gather(const char* operand, Int first, Int count, char* raw) const;
  void pack_converting(const char* operand, char* packed) const;
  void unpack_converting(char* operand, const char* packed, const Scalar& beta) const;

  const KernelSet* kernels_ = nullptr;  // null for types that only `convert` knows
  Format format_;
  DType result_ = DType::float32;
  Int lane_count_ = 0, width_ = 0, run_ = 1;
  bool contiguous_ = false, is_dense_ = false;  // all the lanes: in the operand, and once packed
  std::vector<Int> lanes_;
  std::vector<Place> whole_, scattered_, places_;
};

}  // namespace tilemul
