#include "ops/gemm/convolution.h"

#include "base/refusal.h"
#include "ops/gemm/gemm.h"
#include "plan/planner.h"
#include "plan/window_plan.h"

namespace tilemul {
namespace {

constexpr double kCyclesOfPart = 5000;
constexpr Int kCandidatesPerSplit = 4;  // so that tests reach split products of every kind

Plan plan_of_part(const Problem& problem, Int candidate) {
  if (!problem.window) return plan_as_it_is(problem, isa());
  const std::vector<Plan> plans = window_plans(problem, isa());
  if (plans.empty()) refuse("there is no kernel for a window of this size and type");
  return plans[candidate % plans.size()];
}

struct PlannedPart {
  ConvolutionPart part;
  Plan plan;
};

// Lanewise tiles do so little with each element that packing it takes as long. Only windows that
// meet the padding need that, so the interior may do better as a part of its own.
std::vector<PlannedPart> plan_parts(const ConvolutionPart& part, Int candidate) {
  const PlannedPart whole{part, plan_of_part(part.problem, candidate)};
  const bool is_forced = candidate % kCandidatesPerSplit == kCandidatesPerSplit - 1;
  if (!is_forced && (candidate > 0 || whole.plan.kernel != Kernel::lanewise)) return {whole};
  std::vector<PlannedPart> pieces;
  double cycles = 0;
  for (const ConvolutionPart& piece : edges_and_interior(part)) {
    pieces.push_back({piece, plan_of_part(piece.problem, candidate / kCandidatesPerSplit)});
    cycles += pieces.back().plan.cycles + kCyclesOfPart;
  }
  if (pieces.empty()) return {whole};
  const Plan& interior = pieces.back().plan;
  const bool pays = !interior.packed[interior.window_operand()] && cycles < whole.plan.cycles;
  return is_forced || pays ? pieces : std::vector{whole};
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
    for (const ConvolutionPart& whole : parts_of(convolution)) {
      for (const auto& [part, plan] : plan_parts(whole, candidate))
        add(part, std::make_shared<Gemm>(plan, threads, factors_));
    }
    int input = factors_;
    for (const PostOp& post_op : convolution.types.post_ops) {
      if (post_op.kind == PostOp::Kind::add || post_op.kind == PostOp::Kind::store)
        like_result_.push_back(input);
      input += post_op.has_operand();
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
      for (int i : like_result_) inputs[i] = arguments.inputs[i] + offset[C];
      shifted.out = arguments.out + offset[C];
      gemm->run(shifted);
    }
  }

  std::string describe() const override {
    const std::string parts = std::to_string(parts_.size()) + " parts; the last has\n";
    return (parts_.size() > 1 ? parts : "") + parts_.back().gemm->describe();
  }

 private:
  void add(const ConvolutionPart& part, std::shared_ptr<const Gemm> gemm) {
    parts_.push_back({gemm, {part.offset[A], part.offset[B], part.offset[C]}, part.swaps_operands});
    input_count = gemm->input_count;
    cycles += gemm->cycles, flops += gemm->flops, table_bytes += gemm->table_bytes;
    scratch_bytes = std::max(scratch_bytes, gemm->scratch_bytes);
  }

  struct Part {
    std::shared_ptr<const Gemm> gemm;
    Int offset[3];
    bool swaps_operands;
  };
  std::vector<Part> parts_;
  ShortList<int> like_result_;  // the inputs that are laid out as the result is
  int factors_;
  bool takes_factors_;
};

}  // namespace

SharedOperation make_convolution(const Convolution& convolution, int threads, Int candidate) {
  return std::make_shared<ConvolutionParts>(convolution, threads, candidate);
}

}  // namespace tilemul
