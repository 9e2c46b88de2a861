// Sparse times sparse, as in pairs.h, for small blocks of one type: each pair's product is added to
// the result as it comes.
#pragma once

#include "kernels/kernels.h"
#include "run/operation.h"
#include "sparse/pair_walk.h"

namespace tilemul {

class SmallPairProduct : public Operation {
 public:
  // Null if there is none for the problem.
  static PairKernel kernel_for(const PairsProblem& problem);

  SmallPairProduct(std::shared_ptr<const BlockIndex> index, const PairsProblem& problem);

  void run(const Arguments& arguments) const override;
  std::string describe() const override;

 private:
  void sum_row(PairSweep sweep, const Scalar& beta, PairWalk& walk, Int row, Int first,
               Int end) const;

  std::shared_ptr<const BlockIndex> index_;
  PairsProblem problem_;
  PairKernel kernel_;
};

}  // namespace tilemul
