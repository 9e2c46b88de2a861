#include "ops/gemm/convolution.h"

#include "base/refusal.h"
#include "ops/gemm/gemm.h"
#include "plan/planner.h"
#include "plan/window_plan.h"

namespace tilemul {
namespace {

Plan plan_of_part(const Problem& problem, Int candidate) {
  if (!problem.window) return plan_as_it_is(problem, isa());
  const std::vector<Plan> plans = window_plans(problem, isa());
  if (plans.empty()) refuse("there is no kernel for a window of this size and type");
  return plans[candidate % plans.size()];
}

class ConvolutionParts : public Operation {
 public:
  ConvolutionParts(const Convolution& convolution, int threads, Int candidate)
      : factors_(convolution.has_weights ? 2 : 1),
        takes_factors_(convolution.result == Convolution::Of::output &&
                       !convolution.types.takes_maximum) {
    for (const Format& format : convolution.types.format) {
      if (format.byte_swapped || format.rounded_to)
        refuse("a convolution takes arrays in the machine's byte order, and rounds none");
    }
    for (const auto& [problem, offset, swaps] : parts_of(convolution)) {
      const auto gemm = std::make_shared<Gemm>(plan_of_part(problem, candidate), threads, factors_);
      parts_.push_back({gemm, {offset[A], offset[B], offset[C]}, swaps});
      input_count = gemm->input_count;
      cycles += gemm->cycles, flops += gemm->flops, table_bytes += gemm->table_bytes;
      scratch_bytes = std::max(scratch_bytes, gemm->scratch_bytes);
    }
  }

  void run(const Arguments& arguments) const override {
    if (!takes_factors_ && !(is_one(arguments.alpha) && is_zero(arguments.beta)))
      refuse("only a convolution's output takes alpha or beta");
    ShortList<char*> inputs;
    for (int i = 0; i < input_count; ++i) inputs.push_back(arguments.inputs[i]);
    Arguments shifted = arguments;
    shifted.inputs = inputs.begin();
    for (const auto& [gemm, offset, swaps] : parts_) {
      for (int i = 0; i < factors_; ++i)
        inputs[i] = arguments.inputs[swaps ? 1 - i : i] + offset[i];
      shifted.out = arguments.out + offset[C];
      gemm->run(shifted);
    }
  }

  std::string describe() const override {
    const std::string parts = std::to_string(parts_.size()) + " parts; the last has\n";
    return (parts_.size() > 1 ? parts : "") + parts_.back().gemm->describe();
  }

 private:
  struct Part {
    std::shared_ptr<const Gemm> gemm;
    Int offset[3];
    bool swaps_operands;
  };
  std::vector<Part> parts_;
  int factors_;
  bool takes_factors_;
};

}  // namespace

SharedOperation make_convolution(const Convolution& convolution, int threads, Int candidate) {
  return std::make_shared<ConvolutionParts>(convolution, threads, candidate);
}

}  // namespace tilemul
