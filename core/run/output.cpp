#include "run/output.h"

#include <cstring>
#include <stdexcept>

namespace tilemul {
namespace {

const StoredKernels* last_pass_kernels(const Plan& plan) {
  const DType sum = plan.types.accumulator();
  return kernels_for(family_for(*plan.target, sum), {plan.types.bias.value_or(sum)});
}

Epilogue epilogue_of(const Plan& plan, const Scalar& alpha, const Scalar& beta) {
  const bool scales =
      !is_one(alpha) && !plan.no_terms;  // an empty sum is zero, even times infinity
  return {alpha, beta, scales, !is_zero(beta), plan.types.conj[A], plan.types.conj[B]};
}

}  // namespace

void check_last_pass(const Plan& plan) {
  if (!plan.types.has_last_pass()) return;
  const StoredKernels* const kernels = last_pass_kernels(plan);
  if (!kernels || !kernels->last_pass || !plan.stored[C]) {
    throw std::invalid_argument(
        "a bias or an activation needs real numbers of the product's precision");
  }
}

Output::Output(const Plan& plan, const Arguments& arguments, int first_extra)
    : plan_(plan),
      c_(arguments.out),
      bias_(plan.types.bias ? arguments.inputs[first_extra] : nullptr),
      kept_(plan.types.keeps_input ? arguments.inputs[first_extra + plan.types.bias.has_value()]
                                   : nullptr),
      on_c_(epilogue_of(plan, arguments.alpha, arguments.beta)),
      on_nothing_(epilogue_of(plan, arguments.alpha, kZero)),
      on_sums_(epilogue_of(plan, arguments.alpha, kOne)) {
  if (plan.types.has_last_pass()) last_pass_ = last_pass_kernels(plan)->last_pass;
}

const Epilogue& Output::open(const OutputBox& at, bool leads) const {
  if (!leads) return on_nothing_;
  if (!at.buffer || !on_c_.reads_c) return on_c_;
  // Packing such a C could lose some of it, so beta waits for the unpacking.
  if (!plan_.stored[C]) return on_nothing_;
  at.box.source(C)->pack(c_ + at.position.offset[C], at.position.corner, at.buffer);
  return on_c_;
}

void Output::run_last_pass(const OutputBox& at) const {
  LastSweep sweep = at.box.last_sweep();
  sweep.sums = sums(at);
  if (bias_) sweep.bias = bias_ + at.position.offset[kBias];
  if (kept_) {
    if (bias_) last_pass_(sweep), sweep.bias = nullptr;
    char* const kept = kept_ + at.position.offset[C];
    if (at.buffer) at.box.source(C)->unpack(kept, at.position.corner, at.buffer, kZero);
    for (const Line* line = sweep.lines; !at.buffer && line != sweep.lines + sweep.line_count;
         ++line) {
      std::memcpy(kept + line->sums, sweep.sums + line->sums, sweep.length * plan_.element_bytes());
    }
  }
  sweep.activation = plan_.types.activation;
  last_pass_(sweep);
}

void Output::close(const OutputBox& at) const {
  if (last_pass_) run_last_pass(at);
  if (!at.buffer) return;
  at.box.source(C)->unpack(c_ + at.position.offset[C], at.position.corner, at.buffer, on_c_.beta);
}

void Output::close(const OutputBox& at, Int count, Int bytes, Int apart) const {
  for (Int i = 1; i < count; ++i) plan_.family->add(at.buffer, at.buffer + i * apart, bytes);
  close(at);
}

}  // namespace tilemul
