// One cache block of a planned result, as the output stage sees it.
#pragma once

#include "ops/gemm/grid.h"
#include "output/output.h"

namespace tilemul {

class OutputBlock final : public OutputRegion {
 public:
  // `sums` is its buffer, if the plan packs C.
  OutputBlock(const MacroKernel& macro_kernel, const Position& position, char* sums)
      : OutputRegion(position.offset[C], position.offset[kBias], sums),
        macro_kernel_(macro_kernel),
        corner_(position.corner) {}

  void pack(const char* first, char* to) const override {
    macro_kernel_.source(C)->pack({const_cast<char*>(first), corner_}, to);
  }
  void unpack(char* first, const Scalar& beta) const override {
    macro_kernel_.source(C)->unpack({first, corner_}, buffer, beta);
  }
  PostOpArgs lines(Lines&) const override { return macro_kernel_.lines().args(); }

 private:
  const MacroKernel& macro_kernel_;
  const Int* corner_;
};

}  // namespace tilemul
