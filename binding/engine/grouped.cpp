// Plans grouped products, as calls for the cache, and runs lists of products. Lists pass no cache:
// a signature of all their shapes would seldom recur, and takes longer to plan than they do to run.
#include <deque>

#include "engine/overlap.h"
#include "engine/replanner.h"
#include "ops/grouped/grouped.h"
#include "plan/cost/list_cost.h"

namespace tilemul {
namespace {

using namespace nb::literals;

Types types_of(nb::handle a, nb::handle b, nb::handle out, nb::handle dtype) {
  const DType result = format_of(dtype).type;
  return {
      {as_operand_of(result, format_of(a)), as_operand_of(result, format_of(b)), format_of(out)},
      result};
}

// The operands are a, b and the offsets. `dtype` is the result's type, and `out` may be None.
Call plan_grouped(const nb::tuple& operands, nb::handle out, const nb::object& dtype) {
  const auto dtype_of = [](nb::handle x) -> nb::object { return x.attr("dtype"); };
  const Types types = types_of(dtype_of(operands[A]), dtype_of(operands[B]),
                               out.is_none() ? dtype : dtype_of(out), dtype);
  const Format offsets_format = element_of(operands[2]);
  const auto planner = [=](const Operand* inputs, const Operand* given) {
    const Operand &a = inputs[A], &b = inputs[B], &offsets = inputs[2];
    GroupedProblem problem{
        types,          {a.shape, b.shape}, {a.strides, b.strides}, offsets.shape[0],
        offsets_format, offsets.strides[0]};
    Result result = given ? Result{given->shape, given->strides, dtype, types.result, dtype}
                          : in_c_order(problem.result_shape(), dtype, types.result);
    problem.shapes[C] = result.shape, problem.strides[C] = result.strides;
    return Call{std::make_shared<GroupedGemm>(problem), result};
  };
  return Replanner::first_call(planner, Replanner::Sizes::recurring, operands, out);
}

// The products of two lists. `rules(position, a, b, out)` checks one, and returns its type.
class Lists {
 public:
  Lists(std::size_t count, nb::handle rules) : rules_(rules) {
    products_.reserve(count), arrays_.reserve(3 * count);
  }

  // Returns the array that will hold the product.
  nb::handle add(nb::handle a, nb::handle b, nb::handle out) {
    PyArrayObject* arrays[3] = {keep(a), keep(b), nullptr};
    if (out.is_valid()) {
      Operand checked_out;
      array_front_end().read_out(out.ptr(), checked_out);
      arrays[C] = as_array(arrays_.emplace_back(nb::borrow(out)));
    }
    const auto side = [&](int operand, int axis) { return PyArray_DIM(arrays[operand], axis); };
    const bool fits =
        PyArray_NDIM(arrays[A]) == 2 && PyArray_NDIM(arrays[B]) == 2 && side(A, 1) == side(B, 0) &&
        (!arrays[C] ||
         (PyArray_NDIM(arrays[C]) == 2 && side(C, 0) == side(A, 0) && side(C, 1) == side(B, 1)));
    const KnownTypes& known = find_types(arrays, fits);
    if (!arrays[C]) {
      const npy_intp shape[2] = {side(A, 0), side(B, 1)};
      auto* const dtype = reinterpret_cast<PyArray_Descr*>(known.result.inc_ref().ptr());
      arrays[C] = as_array(arrays_.emplace_back(checked(
          PyArray_NewFromDescr(&PyArray_Type, dtype, 2, shape, nullptr, nullptr, 0, nullptr))));
    }
    MatrixProduct& product = products_.emplace_back(
        MatrixProduct{&known.types, side(A, 0), side(B, 1), side(A, 1), {}, {}});
    for (int operand : {A, B, C}) {
      product.data[operand] = PyArray_BYTES(arrays[operand]);
      std::copy_n(PyArray_STRIDES(arrays[operand]), 2, product.strides[operand]);
    }
    if (cycles_ < list_cost::kSurelyLongCycles) cycles_ += rough_cycles(product);
    return arrays_.back();
  }

  // Whether the addresses of a result reach into those of any other array, or it overlaps itself.
  bool may_overlap() const {
    std::vector<std::pair<ByteSpan, bool>> spans;
    for (std::size_t i = 0; i < arrays_.size(); ++i) {
      const Operand array = operand_of(as_array(arrays_[i]));
      const bool is_out = i % 3 == C;
      if (is_out && overlaps_itself(array)) return true;
      if (!array.shape.contains(0)) spans.emplace_back(span_of(array), is_out);
    }
    std::sort(spans.begin(), spans.end(),
              [](const auto& x, const auto& y) { return x.first.start < y.first.start; });
    Int end_of_any = 0, end_of_out = 0;
    for (const auto& [span, is_out] : spans) {
      if (span.start < (is_out ? end_of_any : end_of_out)) return true;
      end_of_any = std::max(end_of_any, span.start + span.bytes);
      if (is_out) end_of_out = span.start + span.bytes;
    }
    return false;
  }

  void multiply() const {
    compute(cycles_, [&](int threads) { multiply_each(products_, kOne, kZero, threads); });
  }

 private:
  // The types of an earlier product. One that has the same, and fitting shapes, needs no `rules`.
  struct KnownTypes {
    PyArray_Descr* given[3];
    nb::object result;
    Types types;
  };

  PyArrayObject* keep(nb::handle given) {
    nb::object converted;
    if (Operand operand; !PyArray_CheckExact(given.ptr()))
      array_front_end().read(given.ptr(), operand, converted);
    return as_array(arrays_.emplace_back(converted.is_valid() ? converted : nb::borrow(given)));
  }

  const KnownTypes& find_types(PyArrayObject* const (&arrays)[3], bool fits) {
    constexpr std::size_t kMostCompared = 16;  // so that the time stays linear in the list
    PyArray_Descr* given[3];
    for (int i : {A, B, C}) given[i] = arrays[i] ? PyArray_DESCR(arrays[i]) : nullptr;
    for (std::size_t i = 0; fits && i < std::min(known_.size(), kMostCompared); ++i) {
      if (std::equal(given, given + 3, known_[i].given)) return known_[i];
    }
    const auto object = [](auto* x) {
      return nb::handle(x ? reinterpret_cast<PyObject*>(x) : Py_None);
    };
    const nb::object result = or_sleep_at_exit([&] {
      return rules_(products_.size(), object(arrays[A]), object(arrays[B]), object(arrays[C]));
    });
    if (!fits) throw std::logic_error("the rules have passed matrices that do not fit");
    const Types types = types_of(object(given[A]), object(given[B]),
                                 given[C] ? object(given[C]) : nb::handle(result), result);
    return known_.emplace_back(KnownTypes{{given[A], given[B], given[C]}, result, types});
  }

  nb::handle rules_;
  std::vector<nb::object> arrays_;  // a, b and c of each product
  std::deque<KnownTypes> known_;
  std::vector<MatrixProduct> products_;
  double cycles_ = 0;
};

// Returns the results, or None, with nothing written, if an `out` may overlap another array.
PyAny multiply_lists(const nb::tuple& a, const nb::tuple& b, nb::handle out, nb::handle rules) {
  Lists lists(a.size(), rules);
  nb::list results;
  for (std::size_t i = 0; i < a.size(); ++i)
    results.append(lists.add(a[i], b[i], out.is_none() ? nb::object() : nb::object(out[i])));
  if (!out.is_none() && lists.may_overlap()) return nb::none();
  lists.multiply();
  return results;
}

}  // namespace

void bind_grouped(nb::module_& module) {
  module.def("plan_grouped", plan_grouped, "operands"_a, "out"_a.none(), "dtype"_a);
  module.def("multiply_lists", multiply_lists, "a"_a, "b"_a, "out"_a.none(), "rules"_a);
}

}  // namespace tilemul
