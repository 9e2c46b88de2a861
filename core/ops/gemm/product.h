// An operation that mostly comes down to one run of a Gemm, with any checks before and after it.
#pragma once

#include "base/operation.h"

namespace tilemul {

class Gemm;
class InputError;

class Product : public Operation {
 public:
  // Runs a Gemm for a product. `error`, if not null, observes the quantized inputs and the sums.
  class Runner {
   public:
    virtual void run(const Gemm& gemm, const Arguments& arguments, InputError* error) = 0;

   protected:
    ~Runner() = default;
  };

  virtual const Gemm& usual_gemm() const = 0;
  // Like `run`, but leaves the usual Gemm to `runner`, which it calls once or not at all. `gemm`
  // stands for that one, from which it may differ in its cache blocks along M and N.
  virtual void run_with(Runner& runner, const Gemm& gemm, const Arguments& arguments) const = 0;

  void run(const Arguments& arguments) const override;
};

}  // namespace tilemul
