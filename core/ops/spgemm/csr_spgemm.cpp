// SpGEMM's numeric phase for single elements. A row of the result is summed in a dense accumulator,
// in the order of the factors' entries and with no fused multiply-add. SciPy does the same, so the
// same sums cancel to zero.
#include <cstring>
#include <utility>

#include "base/element.h"
#include "ops/spgemm/block_products.h"
#include "ops/spgemm/right_rows.h"
#include "threads/work.h"

namespace tilemul {
namespace {

using namespace sparse_costs;

// A complex number has two `Parts`.
template <class T, int Parts>
struct SingleElement {
  T parts[Parts];

  static SingleElement read(const char* from) {
    SingleElement x;
    std::memcpy(&x, from, sizeof x);
    return x;
  }
  SingleElement times(const SingleElement& x) const {
    if constexpr (Parts == 1) {
      return {parts[0] * x.parts[0]};
    } else {
      return {parts[0] * x.parts[0] - parts[1] * x.parts[1],
              parts[0] * x.parts[1] + parts[1] * x.parts[0]};
    }
  }
  void add(const SingleElement& x) {
    for (int i = 0; i < Parts; ++i) parts[i] += x.parts[i];
  }
  SingleElement times(const Scalar& factor) const {
    const T real = std::is_integral_v<T> ? T(factor.whole) : T(factor.real);
    SingleElement product = *this;
    for (T& part : product.parts) part *= real;
    if constexpr (Parts == 2) {  // a real factor must not turn an infinity into NaN
      if (factor.imag != 0) product.add({-parts[1] * T(factor.imag), parts[0] * T(factor.imag)});
    }
    return product;
  }
  // Zero only for a zero of either sign. That takes less time than comparing floats.
  std::uint64_t magnitude_bits() const {
    std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t> bits[Parts];
    std::memcpy(bits, parts, sizeof bits);
    return (bits[0] | bits[Parts - 1]) << std::is_floating_point_v<T>;
  }
};

template <class T, int Parts>
class CsrSpgemm : public Operation {
  using Number = SingleElement<T, Parts>;

 public:
  CsrSpgemm(std::shared_ptr<const BlockIndex> index, const SpgemmProblem& problem)
      : index_(std::move(index)), problem_(problem) {
    const double products = expected_products(problem.factors[A], problem.factors[B]);
    input_count = 2;
    flops = 2 * Parts * Parts * products;
    cycles = kPerAccumulatedProduct * std::max(products, double(index_->count())) +
             kPerVisitedRow * double(problem.factors[A].index->count());
    scratch_bytes = index_->side(1).size * sizeof(Number);
    table_bytes = sizeof(CsrSpgemm) + problem.index_bytes();
  }

  void run(const Arguments& arguments) const override {
    const BlockIndex::Rows& stored = index_->rows(false);
    const int threads = threads_for_width(cycles, index_->side(1).size, arguments.threads);
    const BlockIndex::Rows &left = problem_.factors[A].rows(), &right = problem_.factors[B].rows();
    bool is_plain = problem_.has_all_blocks && is_one(arguments.alpha) && is_zero(arguments.beta) &&
                    !left.is_reordered() && !right.is_reordered() && !stored.is_reordered();
    for (const auto& strides : problem_.value_strides) is_plain &= strides[0] == sizeof(Number);
    std::atomic<bool> has_zeros = false;
    const Work products{index_->count(), cycles, kProductTasks};
    products.share(threads, scratch_bytes, [&](Int first, Int end, Worker& worker) {
      // Each task takes the rows that start within its entries.
      const Span rows{stored.starts.first_at_least(first), stored.starts.first_at_least(end)};
      const auto sum_plain_rows = [&](auto widths) {
        return sum_rows<true, decltype(widths)>(arguments, rows, worker);
      };
      if (is_plain ? with_widths({&left, &right, &stored}, sum_plain_rows)
                   : sum_rows<false, IndexWidths<0, 0>>(arguments, rows, worker))
        has_zeros = true;
    });
    if (problem_.has_zeros) *problem_.has_zeros = has_zeros;
  }

  std::string describe() const override {
    return "kernel: dense accumulator\nwork items: " + std::to_string(index_->side(0).size);
  }

 private:
  // Returns whether any sum is zero. A plain product has all its entries, contiguous values in the
  // order of their indices, and no alpha or beta.
  template <bool IsPlain, class Widths>
  __attribute__((noinline)) bool sum_rows(const Arguments& arguments, Span rows,
                                          Worker& worker) const {
    const BlockIndex::Rows* const indices[] = {&problem_.factors[A].rows(),
                                               &problem_.factors[B].rows(), &index_->rows(false)};
    // Local copies, which no store can alias.
    char* const values[] = {arguments.inputs[A], arguments.inputs[B], arguments.out};
    const NarrowView starts = indices[C]->starts.view(), made = indices[C]->columns.view();
    const RightRows<Widths> right_rows(problem_.factors[A], problem_.factors[B]);
    Number* const sums = reinterpret_cast<Number*>(worker.scratch);
    const auto value = [&](int operand, Int entry) {
      if (IsPlain) return values[operand] + entry * sizeof(Number);
      return values[operand] +
             indices[operand]->position(entry) * problem_.value_strides[operand][0];
    };
    const auto prefetch = [&](Int entry) {
      if (IsPlain) __builtin_prefetch(value(B, entry)), __builtin_prefetch(value(B, entry) + 64);
    };
    if (IsPlain && worker.is_new) std::memset(sums, 0, scratch_bytes);
    const bool scales = !IsPlain && !is_one(arguments.alpha);
    std::uint64_t least = 1;
    for (Int row = rows.first; row < rows.end && !worker.should_stop(); ++row) {
      const Int first = number_at(starts, row), end = number_at(starts, row + 1);
      // Products outside the result's pattern leave sums that are never read, nor cleared.
      for (Int e = first; !IsPlain && e < end; ++e) sums[small_number_at(made, e)] = {};
      right_rows.each(row, prefetch, [&](Int entry, Span entries) {
        const Number factor = Number::read(value(A, entry));
        for (Int e = entries.first; e < entries.end; ++e) {
          const Number term = factor.times(Number::read(value(B, e)));
          sums[right_rows.column(e)].add(scales ? term.times(arguments.alpha) : term);
        }
      });
      for (Int e = first; e < end; ++e) {
        Number sum = std::exchange(sums[column_at<Widths::kColumns>(made, e)], {});
        if (!IsPlain && !is_zero(arguments.beta))
          sum.add(Number::read(value(C, e)).times(arguments.beta));
        std::memcpy(value(C, e), &sum, sizeof sum);
        least = std::min(least, sum.magnitude_bits());
      }
    }
    return least == 0;
  }

  std::shared_ptr<const BlockIndex> index_;
  SpgemmProblem problem_;
};

}  // namespace

SharedOperation make_csr_spgemm(std::shared_ptr<const BlockIndex> index,
                                const SpgemmProblem& problem) {
  const Types& types = problem.types;
  const DType sum = types.accumulator();
  const Int sides[] = {index->side(0).block, index->side(1).block,
                       problem.factors[A].side(1).block};
  if (sides[0] * sides[1] * sides[2] > 1 || types.conj[A] || types.conj[B] ||
      !has_plain_types(problem))
    return nullptr;
  // SciPy's products must be summed here, and SciPy's own would clear as wide an accumulator.
  const bool is_too_wide = index->side(1).size > std::max(index->count(), kWidestSpareAccumulator);
  if (is_too_wide && !index->shape().is_borrowed) return nullptr;
  return with_element(sum, [&](auto parts) -> SharedOperation {
    using Parts = decltype(parts);
    return std::make_shared<CsrSpgemm<typename Parts::value_type, std::tuple_size_v<Parts>>>(
        index, problem);
  });
}

}  // namespace tilemul
