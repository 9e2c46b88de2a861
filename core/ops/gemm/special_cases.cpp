#include "ops/gemm/special_cases.h"

#include <atomic>
#include <utility>

#include "operand/scans.h"
#include "ops/gemm/gemm.h"
#include "output/passes.h"
#include "plan/cost/thresholds.h"
#include "plan/planner.h"
#include "plan/recast.h"

namespace tilemul {
namespace {

using SharedProduct = std::shared_ptr<const Product>;

// A product with a second operation, which `make_other` makes when a call first needs it.
class SpecialCase : public Product {
 public:
  SpecialCase(SharedProduct usual, const Problem& problem, int threads)
      : usual_(std::move(usual)), problem_(problem), threads_(threads) {
    static_cast<Operation&>(*this) = *usual_;
    table_bytes = 2 * table_bytes + sizeof(Plan);
  }
  ~SpecialCase() override { delete other_.load(); }
  std::string describe() const override { return usual_->describe(); }
  const Gemm& usual_gemm() const override { return usual_->usual_gemm(); }

 protected:
  virtual SharedOperation make_other() const {
    return make_gemm(problem_, best_plan(problem_, isa()), threads_);
  }
  // Without a lock, which a fork could leave taken. Of threads that race, the first has its way.
  const Operation& other() const {
    const SharedOperation* known = other_.load(std::memory_order_acquire);
    if (known) return **known;
    auto made = std::make_unique<const SharedOperation>(make_other());
    return other_.compare_exchange_strong(known, made.get()) ? **made.release() : **known;
  }

  const SharedProduct usual_;
  const Problem problem_;  // of the second operation
  const int threads_;

 private:
  mutable std::atomic<const SharedOperation*> other_{nullptr};
};

// If both operands are the same memory, half of the result is the mirror image of the other half.
// That half runs by the same plan, and so has the same bits.
struct MaybeSymmetric : SpecialCase {
  MaybeSymmetric(SharedProduct usual, const Plan& plan, int threads)
      : SpecialCase(std::move(usual), plan, threads), triangle(plan) {
    triangle.is_triangle = true, triangle.cycles /= 2;
  }

  SharedOperation make_other() const override { return std::make_shared<Gemm>(triangle, threads_); }
  void run_with(Runner& runner, const Gemm& gemm, const Arguments& arguments) const override {
    const Types& types = problem_.types;
    const bool conjugates = is_complex(types.result) && types.conj[A] != types.conj[B];
    if (arguments.inputs[0] != arguments.inputs[1] || !is_zero(arguments.beta) ||
        (conjugates && arguments.alpha.imag != 0)) {
      return usual_->run_with(runner, gemm, arguments);
    }
    other().run(arguments);
    mirror_triangle(problem_, arguments.out, conjugates, arguments.threads);
  }

  Plan triangle;
};

// Bytes from 0 to 127 are both signed and unsigned, and cannot saturate a sum of two products. That
// opens instructions with larger k-packs. Integer results are the same either way.
struct MaybeSevenBits : SpecialCase {
  using SpecialCase::SpecialCase;

  void run_with(Runner& runner, const Gemm& gemm, const Arguments& arguments) const override {
    const int operand = problem_.types.format[A].has_seven_bits ? A : B;
    const bool holds = has_seven_bits(problem_, operand, arguments.inputs[operand]);
    holds ? other().run(arguments) : usual_->run_with(runner, gemm, arguments);
  }
};

// The problem with `has_seven_bits` set for one operand, the smaller if it can be, provided that
// the larger k-packs repay a scan of it.
std::optional<Problem> with_seven_bits(const Problem& problem) {
  const Format* const formats = problem.types.format;
  if (size_of(formats[A].type) > 1 || size_of(formats[B].type) > 1 || formats[A].has_seven_bits ||
      formats[B].has_seven_bits || problem.terms() < kLeastTermsToScan) {
    return std::nullopt;
  }
  const auto kr = [](const Problem& given) {
    const std::optional<KPacked> k_packed = as_k_packs(given, isa());
    return k_packed ? k_packed->problem.k_pack.size : 1;
  };
  const Int uses[2] = {problem.extent_of(Role::n), problem.extent_of(Role::m)};
  const int smaller = uses[A] >= uses[B] ? A : B;
  for (int operand : {smaller, 1 - smaller}) {
    Problem scanned = problem;
    scanned.types.format[operand].has_seven_bits = true;
    if (uses[operand] >= kLeastUsesOfScannedByte && kr(scanned) > kr(problem)) return scanned;
  }
  return std::nullopt;
}

// The usual plan has the bfloat16 instructions, which would lose subnormal numbers.
struct MaybeSubnormal : SpecialCase {
  using SpecialCase::SpecialCase;

  void run_with(Runner& runner, const Gemm& gemm, const Arguments& arguments) const override {
    const SubnormalCheck check(problem_, arguments);
    if (check.fails_before()) return other().run(arguments);
    usual_->run_with(runner, gemm, arguments);
    if (check.fails_after()) other().run(arguments);
  }
};

std::atomic<bool> takes_three_products{false};

// The switch is read in each run, so plans and graphs that exist already follow it too.
struct MaybeThreeProducts : SpecialCase {
  using SpecialCase::SpecialCase;

  SharedOperation make_other() const override {
    const Plan plan = plan_as_it_is(problem_, isa());
    if (plan.cycles > kMostTimeOfThreeProducts * cycles) return usual_;
    return std::make_shared<Gemm>(plan, threads_);
  }
  void run_with(Runner& runner, const Gemm& gemm, const Arguments& arguments) const override {
    const bool applies = fast_complex() && arguments.alpha.imag == 0 && arguments.beta.imag == 0;
    applies ? other().run(arguments) : usual_->run_with(runner, gemm, arguments);
  }
};

// The usual plan is of a real problem, which has the two parts of a complex number as one more
// axis.
struct RealTimesComplex : SpecialCase {
  using SpecialCase::SpecialCase;

  SharedOperation make_other() const override {
    return std::make_shared<Gemm>(plan_as_it_is(problem_, isa()), threads_);
  }
  void run_with(Runner& runner, const Gemm& gemm, const Arguments& arguments) const override {
    const Types& types = problem_.types;
    const bool conjugates = types.conj[is_complex(types.format[A].type) ? A : B];
    if (arguments.alpha.imag != 0 || arguments.beta.imag != 0 ||
        (conjugates && !is_zero(arguments.beta))) {
      return other().run(arguments);
    }
    usual_->run_with(runner, gemm, arguments);
    if (conjugates) conjugate_result(problem_, arguments.out, arguments.threads);
  }
};

}  // namespace

void set_fast_complex(bool is_enabled) { takes_three_products = is_enabled; }
bool fast_complex() { return takes_three_products; }

bool may_be_symmetric(const Plan& plan) {
  const Format &a = plan.types.format[A], &b = plan.types.format[B];
  if (plan.cycles < kLeastMirroredCycles || plan.kernel == Kernel::lanewise ||
      plan.is_b_stationary() || plan.tables || plan.no_output || !plan.types.post_ops.empty() ||
      plan.types.format[C].byte_swapped || a.type != b.type || a.byte_swapped != b.byte_swapped ||
      a.rounded_to != b.rounded_to || plan.k_pack.stride[A] != plan.k_pack.stride[B]) {
    return false;
  }
  const Axis* sides[2] = {};
  for (const Axis& axis : plan.axes) {
    if (axis.role == Role::m || axis.role == Role::n) {
      if (std::exchange(sides[axis.role == Role::n], &axis)) return false;
    } else if (axis.stride[A] != axis.stride[B]) {
      return false;
    }
  }
  return sides[A] && sides[B] && sides[A]->extent == sides[B]->extent &&
         sides[A]->stride[A] == sides[B]->stride[B] && sides[A]->extent >= kLeastMirroredSide &&
         plan.extent_of(Role::k) >= kLeastMirroredVectorsOfDepth * plan.vector_lanes();
}

SharedOperation make_gemm(const Problem& problem, const Plan& plan, int threads, int factors) {
  SharedProduct product = std::make_shared<Gemm>(plan, threads, factors);
  if (plan.types.result != problem.types.result)
    return std::make_shared<RealTimesComplex>(product, problem, threads);
  if (factors == 1) return product;
  if (const std::optional<Problem> three = as_three_products(problem))
    product = std::make_shared<MaybeThreeProducts>(product, *three, threads);
  if (may_be_symmetric(plan)) product = std::make_shared<MaybeSymmetric>(product, plan, threads);
  if (plan.k_pack.size > 1 && !is_integer(plan.types.result)) {
    Problem widened = problem;
    widened.types.keeps_subnormals = true;
    product = std::make_shared<MaybeSubnormal>(product, widened, threads);
  }
  if (plan.k_pack.size == 4) return product;  // no k-packs are larger
  if (const std::optional<Problem> scanned = with_seven_bits(problem))
    product = std::make_shared<MaybeSevenBits>(product, *scanned, threads);
  return product;
}

}  // namespace tilemul
