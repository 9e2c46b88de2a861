// Plans pairwise contractions.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "call.h"
#include "plan/planner.h"
#include "plan/result_layout.h"
#include "run/copy.h"
#include "run/product.h"
#include "threads/pool.h"

namespace tilemul {
namespace {

using namespace nb::literals;

// From an array, or anything else with its shape, strides and dtype.
Format read_geometry(nb::handle object, Tensor& tensor) {
  Format format;
  if (PyArray_Check(object.ptr())) {
    PyArrayObject* array = as_array(object);
    tensor.shape = ints_of(PyArray_DIMS(array), PyArray_NDIM(array));
    tensor.strides = ints_of(PyArray_STRIDES(array), PyArray_NDIM(array));
    format = format_of(PyArray_DESCR(array));
  } else if (nb::isinstance<Call>(object)) {
    const Call& call = nb::cast<const Call&>(object);
    tensor.shape = call.shape, tensor.strides = call.strides;
    format = format_of(call.dtype);
  } else {
    tensor.shape = ints_of(object.attr("shape")), tensor.strides = ints_of(object.attr("strides"));
    format = format_of(object.attr("dtype"));
  }
  if (tensor.shape.size() != tensor.labels.size() ||
      tensor.strides.size() != tensor.labels.size()) {
    throw nb::value_error("an array's rank differs from its number of labels");
  }
  return format;
}

// A contraction whose result has its layout.
class Pair {
 public:
  Pair(const nb::tuple& labels, nb::handle a, nb::handle b, nb::handle out, nb::handle dtype,
       nb::handle order, bool conj_a, bool conj_b)
      : inputs_(b.is_none() ? 1 : 2) {
    Contraction contraction;
    auto& [tensors, types] = contraction;
    for (int operand : {A, B, C}) tensors[operand].labels = ints_of(labels[operand]);
    types.result = format_of(dtype).type;
    types.conj[A] = conj_a, types.conj[B] = conj_b;
    types.format[A] = read_geometry(a, tensors[A]);
    types.format[B] = b.is_none() ? Format{types.accumulator()} : read_geometry(b, tensors[B]);
    if (out.is_none()) {
      types.format[C] = {types.result};
      contraction.infer_result_shape();
      order.is_none() ? lay_out_fastest(contraction, isa())
                      : contraction.lay_out_result(ints_of(order));
    } else {
      types.format[C] = read_geometry(out, tensors[C]);
    }
    problem_ = contraction.problem();
    result_.shape = tensors[C].shape, result_.strides = tensors[C].strides;
    result_.dtype = out.is_none() ? nb::borrow(dtype) : nb::object(out.attr("dtype"));
    result_.scalar_dtype = nb::borrow(dtype);
  }

  std::string key() const { return problem_.key(); }

  std::vector<std::string> candidates() const {
    std::vector<std::string> names;
    for (const Plan& plan : candidate_plans(problem_, isa())) names.push_back(plan.name());
    return names;
  }

  Call plan(std::size_t candidate) const {
    const Plan plan = candidate == 0 ? best_plan(problem_, isa())
                                     : candidate_plans(problem_, isa()).at(candidate);
    return call_of(std::make_shared<Product>(plan, available_threads(), inputs_));
  }

  double rough_cycles() const { return tilemul::rough_cycles(problem_, isa()); }

  nb::tuple shape() const { return tuple_of(result_.shape); }
  nb::tuple strides() const { return tuple_of(result_.strides); }
  nb::object dtype() const { return result_.dtype; }

  Call copy() const { return call_of(std::make_shared<Copy>(problem_)); }

 private:
  Call call_of(SharedOperation operation) const {
    Call call = result_;
    call.operation = std::move(operation);
    return call;
  }

  int inputs_;
  Problem problem_;
  Call result_;
};

nb::list problem_axes(nb::handle labels, nb::handle shapes, nb::handle strides) {
  Contraction contraction;
  for (int i : {A, B, C}) {
    Tensor& tensor =
        contraction.tensors[i] = {ints_of(labels[i]), ints_of(shapes[i]), ints_of(strides[i])};
    if (tensor.shape.size() != tensor.labels.size() ||
        tensor.strides.size() != tensor.labels.size()) {
      throw nb::value_error("an array's rank differs from its number of labels");
    }
  }
  const Problem problem = contraction.problem();
  nb::list axes;
  for (const Axis& axis : problem.axes) {
    axes.append(nb::make_tuple(name_of(axis.role), axis.extent, axis.stride[A], axis.stride[B],
                               axis.stride[C]));
  }
  if (problem.no_output || problem.no_terms)
    axes.append(nb::make_tuple(problem.no_output ? "n" : "k", 0, 0, 0, 0));
  return axes;
}

}  // namespace

void bind_dense(nb::module_& module) {
  nb::class_<Pair>(module, "Pair")
      .def(nb::init<const nb::tuple&, nb::handle, nb::handle, nb::handle, nb::handle, nb::handle,
                    bool, bool>(),
           "labels"_a, "a"_a, "b"_a.none(), "out"_a.none(), "dtype"_a, "order"_a.none(), "conj_a"_a,
           "conj_b"_a)
      .def_prop_ro("shape", &Pair::shape)
      .def_prop_ro("strides", &Pair::strides)
      .def_prop_ro("dtype", &Pair::dtype)
      .def("rough_cycles", &Pair::rough_cycles)
      .def("key", &Pair::key)
      .def("candidates", &Pair::candidates)
      .def("plan", &Pair::plan, "candidate"_a)
      .def("copy", &Pair::copy);
  module.def("problem_axes", problem_axes, "labels"_a, "shapes"_a, "strides"_a);
}

}  // namespace tilemul
