#include "ops/gemm/quantized.h"

#include "ops/gemm/gemm.h"
#include "ops/gemm/gradient_error.h"
#include "ops/gemm/sampled_error.h"

namespace tilemul {
namespace {

class MaybeSpoilt : public Product {
 public:
  MaybeSpoilt(const QuantizedProblem& problem, const Plan& plan, int threads)
      : problem_(problem), gemm_(plan, threads) {
    static_cast<Operation&>(*this) = gemm_;
    table_bytes += sizeof problem;
  }

  const Gemm& usual_gemm() const override { return gemm_; }
  void run_with(Runner& runner, const Gemm& gemm, const Arguments& arguments) const override {
    // A second try would find `out` changed, and the check knows only the plain sums.
    if (!is_one(arguments.alpha) || !is_zero(arguments.beta)) {
      QuantizedProblem exact = problem_;
      exact.input_bits = 32;
      return make_quantized_gemm(exact, arguments.threads)->run(arguments);
    }
    problem_.is_gradient ? run_checked<GradientError>(runner, gemm, arguments)
                         : run_checked<SampledError>(runner, gemm, arguments);
  }

  std::string describe() const override { return gemm_.describe(); }

 private:
  template <class Error>
  void run_checked(Runner& runner, const Gemm& gemm, const Arguments& arguments) const {
    Error error(gemm.plan(), arguments);
    runner.run(gemm, arguments, &error);
    std::vector<Int> spoilt;
    for (Int i = 0; i < problem_.rows; ++i) {
      if (!error.is_small(i))
        spoilt.push_back(problem_.chosen_rows.empty() ? i : problem_.chosen_rows[i]);
    }
    if (!spoilt.empty()) run_again(arguments, std::move(spoilt));
  }

  void run_again(Arguments arguments, std::vector<Int> rows) const {
    const Int first = rows[0], skipped = first * gemm_.plan().axes[kAxisM].stride[C];
    for (Int& row : rows) row -= first;
    ShortList<char*> inputs{arguments.inputs[0] + first * problem_.x_row_bytes, arguments.inputs[1],
                            arguments.inputs[2]};
    for (const PostOp& post_op : problem_.post_ops) {
      if (!post_op.has_operand()) continue;
      const bool has_rows = post_op.kind == PostOp::Kind::store;
      inputs.push_back(arguments.inputs[inputs.size()] + (has_rows ? skipped : 0));
    }
    arguments.inputs = inputs.begin(), arguments.out += skipped;

    QuantizedProblem again = problem_;
    again.rows = Int(rows.size()), again.chosen_rows = std::move(rows);
    again.input_bits = gemm_.plan().family->quantized->input_bits + 1;
    make_quantized_gemm(again, arguments.threads)->run(arguments);
  }

  QuantizedProblem problem_;
  Gemm gemm_;
};

}  // namespace

SharedOperation make_quantized_gemm(const QuantizedProblem& problem, int threads) {
  const Plan plan = plan_quantized(problem, isa(), threads);
  if (plan.family->kr == 1) return std::make_shared<Gemm>(plan, threads);
  return std::make_shared<MaybeSpoilt>(problem, plan, threads);
}

}  // namespace tilemul
