#include "engine/gemm.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ops/gemm/gemm.h"
#include "ops/gemm/joint.h"
#include "ops/gemm/quantized.h"
#include "ops/gemm/special_cases.h"
#include "ops/rowwise/rowwise.h"
#include "plan/gaps.h"
#include "plan/planner.h"
#include "threads/pool.h"

namespace tilemul {
namespace {

using namespace nb::literals;

void check_rank(const LabelledArray& array) {
  if (array.shape.size() != array.labels.size() || array.strides.size() != array.labels.size()) {
    throw nb::value_error("an array's rank differs from its number of labels");
  }
}

// From an array, or anything else with its shape, strides and dtype.
Format read_geometry(nb::handle object, LabelledArray& array) {
  array.shape = shape_of(object), array.strides = strides_of(object);
  check_rank(array);
  return element_of(object);
}

void init_problem(GemmProblem* self, const PyAxisLabels& labels, const PyStrided& a,
                  const PyStrided& b, const PyStrided& out, const PyDType& dtype,
                  const PyInts& order, const PyStrided& bias, Activation activation,
                  bool keeps_input, bool unwraps_scalar, const PyDTypes& read_as) {
  GemmProblem gemm{b.is_none() ? 1 : 2, {}, {}, {}, {}};
  auto& [arrays, types, bias_array] = gemm.contraction;
  arrays[A].labels = ints_of(labels.attr("a")), arrays[B].labels = ints_of(labels.attr("b"));
  arrays[C].labels = ints_of(labels.attr("out"));
  types.result = format_of(dtype).type;
  types.conj[A] = nb::cast<bool>(labels.attr("conj_a"));
  types.conj[B] = nb::cast<bool>(labels.attr("conj_b"));
  types.format[A] = read_geometry(a, arrays[A]);
  types.format[B] = b.is_none() ? Format{types.accumulator()} : read_geometry(b, arrays[B]);
  for (int operand = 0; operand < gemm.factors; ++operand) {
    const DType type = read_as.is_none() ? types.result : format_of(read_as[operand]).type;
    types.format[operand] = as_operand_of(type, types.format[operand]);
  }
  std::optional<DType> bias_type;
  if (!bias.is_none()) {
    bias_array.labels = ints_of(labels.attr("bias"));
    bias_type = read_geometry(bias, bias_array).type;
  }
  types.post_ops = PostOps(bias_type, activation, keeps_input);
  if (out.is_none()) {
    types.format[C] = {types.result};
    gemm.contraction.infer_result_shape();
    if (!order.is_none()) gemm.order = ints_of(order);
    gemm.order ? gemm.contraction.lay_out_result(*gemm.order)
               : lay_out_fastest(gemm.contraction, isa());
  } else {
    types.format[C] = read_geometry(out, arrays[C]);
  }
  gemm.problem = gemm.contraction.problem();
  const nb::object stored = out.is_none() ? nb::object(dtype) : nb::object(out.attr("dtype"));
  gemm.result = {arrays[C].shape, arrays[C].strides, stored, types.format[C].type,
                 dtype,           unwraps_scalar};
  new (self) GemmProblem(std::move(gemm));
}

std::vector<std::string> candidates(const GemmProblem& gemm) {
  std::vector<std::string> names;
  for (const Plan& plan : candidate_plans(gemm.problem, isa())) names.push_back(plan.name());
  return names;
}

Plan plan_of(const GemmProblem& gemm, std::size_t candidate) {
  return candidate == 0 ? best_plan(gemm.problem, isa())
                        : candidate_plans(gemm.problem, isa()).at(candidate);
}

Call plan_candidate(const GemmProblem& gemm, std::size_t candidate) {
  return {make_gemm(gemm.problem, plan_of(gemm, candidate), available_threads(), gemm.factors),
          gemm.result};
}

std::optional<Call> plan_streaming(const GemmProblem& gemm) {
  const std::optional<Plan> plan = streaming_plan(gemm.problem, isa());
  if (!plan) return std::nullopt;
  return Call{make_gemm(gemm.problem, *plan, available_threads(), gemm.factors), gemm.result};
}

// For timing: shortens the strides of arrays that span far more memory than they hold. Returns the
// memory that a, b and the result then need.
std::vector<Room> close_all_gaps(Plan& plan) {
  std::vector<Room> rooms;
  const int first = plan.swapped_operands ? B : A;
  for (int operand : {first, 1 - first, C}) rooms.push_back(close_gaps(plan, operand));
  return rooms;
}

std::vector<Room> trial_rooms(const GemmProblem& gemm) {
  Plan plan = plan_of(gemm, 0);
  return close_all_gaps(plan);
}

Call plan_trial(const GemmProblem& gemm, std::size_t candidate) {
  Plan plan = plan_of(gemm, candidate);
  close_all_gaps(plan);
  return {std::make_shared<Gemm>(plan, available_threads(), gemm.factors), gemm.result};
}

Call quantized_call(nb::handle out, Int rows, Int x_row_bytes, std::array<Int, 2> weights_shape,
                    const std::string& format, bool has_bias, bool is_transposed,
                    Activation activation, bool keeps_input, int input_bits) {
  const Result result = result_like(out, out.attr("dtype"));
  const std::optional<DType> bias = has_bias ? std::optional(result.type) : std::nullopt;
  const QuantizedProblem problem{
      format,        result.type,      rows,
      x_row_bytes,   weights_shape[0], weights_shape[1],
      is_transposed, input_bits,       PostOps(bias, activation, keeps_input)};
  return {make_quantized_gemm(problem, available_threads()), result};
}

Call joint_call(const std::vector<const Call*>& calls) {
  std::vector<SharedOperation> parts;
  for (const Call* call : calls) {
    if (!call || !call->result.dtype.is_valid())
      throw nb::value_error("each part of a joint operation must be a call with a result");
    parts.push_back(call->operation);
  }
  SharedOperation operation = make_joint(std::move(parts), available_threads());
  Call joint{std::move(operation), calls[0]->result};
  for (std::size_t i = 1; i < calls.size(); ++i) joint.extra_results.push_back(calls[i]->result);
  return joint;
}

// The merged axes of a contraction, for a planner other than the core's. Each argument has an entry
// for a, b and the result.
std::vector<Axis> problem_axes(const std::array<PyInts, 3>& labels,
                               const std::array<PyInts, 3>& shapes,
                               const std::array<PyInts, 3>& strides) {
  Contraction contraction;
  for (int i : {A, B, C}) {
    check_rank(
        contraction.arrays[i] = {ints_of(labels[i]), ints_of(shapes[i]), ints_of(strides[i])});
  }
  const Problem problem = contraction.problem();
  std::vector<Axis> axes(problem.axes.begin(), problem.axes.end());
  if (problem.no_output || problem.no_terms)  // the problem has dropped the empty axis
    axes.emplace_back(Axis{}).role = problem.no_output ? Role::n : Role::k;
  return axes;
}

}  // namespace

GemmReplanner::GemmReplanner(const GemmProblem& gemm, const PyInts& exact, bool stretches_out,
                             nb::object tuned)
    : factors_(gemm.factors),
      labelling_(gemm.contraction.labelling(ints_of(exact))),
      types_(gemm.problem.types),
      order_(gemm.order),
      like_(gemm.result),
      stretches_out_(stretches_out),
      tuned_(std::move(tuned)) {
  if (!PyFrozenSet_Check(tuned_.ptr())) throw nb::type_error("tuned must be a frozenset");
}

bool GemmReplanner::make_problem(const Passed& passed, Problem& problem, Result& result) const {
  Geometry arrays[4] = {};
  for (int i = 0; i < factors_ + types_.post_ops.bias_type().has_value(); ++i) {
    arrays[i < factors_ ? i : kBias] = {passed.inputs[i].shape.begin(),
                                        passed.inputs[i].strides.begin()};
  }
  labelling_.infer_result_shape(arrays[A].shape, arrays[B].shape, result.shape);
  try {
    if (!passed.out) {
      lay_out(result.shape, order_.value(), like_.type, result.strides);
    } else if (stretches_out_ || result.shape == passed.out->shape) {
      result.shape = passed.out->shape, result.strides = passed.out->strides;
    } else {
      return false;
    }
    arrays[C] = {result.shape.begin(), result.strides.begin()};
    problem.types = types_;
    labelling_.find_axes(arrays, problem);
  } catch (const std::invalid_argument&) {
    return false;
  }
  result.dtype = like_.dtype, result.type = like_.type;
  result.scalar_dtype = like_.scalar_dtype, result.unwraps_scalar = like_.unwraps_scalar;
  return !NB_SET_GET_SIZE(tuned_.ptr()) ||
         !PySet_Contains(tuned_.ptr(), nb::float_(problem.terms()).ptr());
}

void bind_gemm(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("silu", Activation::silu)
      .value("relu6", Activation::relu6);
  nb::class_<Room>(module, "Room", "What an array spans, and where in that its first element lies.")
      .def_ro("bytes", &Room::bytes)
      .def_ro("origin", &Room::origin);
  nb::class_<GemmProblem>(module, "GemmProblem")
      .def(
          "__init__", init_problem, "labels"_a, "a"_a, "b"_a.none(), "out"_a.none(), "dtype"_a,
          "order"_a.none(), "bias"_a.none() = nb::none(), "activation"_a = Activation::none,
          "keeps_input"_a = false, "unwraps_scalar"_a = true, "read_as"_a.none() = nb::none(),
          "Without b, it sums a. Without out, `order` has the result's axes, outermost first; None "
          "leaves them to the planner. `read_as` has the types to which a and b are rounded, in "
          "place of dtype.")
      .def_prop_ro("shape", [](const GemmProblem& gemm) { return tuple_of(gemm.result.shape); })
      .def_prop_ro("strides", [](const GemmProblem& gemm) { return tuple_of(gemm.result.strides); })
      .def_prop_ro("dtype", [](const GemmProblem& gemm) { return PyDType(gemm.result.dtype); })
      .def("rough_cycles",
           [](const GemmProblem& gemm) { return rough_cycles(gemm.problem, isa()); })
      .def("key", [](const GemmProblem& gemm) { return gemm.problem.key(); })
      .def("candidates", candidates, "The names of the plans on offer; first the planner's choice.")
      .def("plan", plan_candidate, "candidate"_a)
      .def("plan_streaming", plan_streaming,
           "For an operand that comes from memory, unless the usual plan is as good.")
      .def("trial_rooms", trial_rooms,
           "The memory in which `plan_trial` expects a, b and the result.")
      .def("plan_trial", plan_trial, "candidate"_a,
           "Like `plan`, with the gaps in the arrays closed.")
      .def("copy",
           [](const GemmProblem& gemm) { return Call{make_copy(gemm.problem), gemm.result}; });
  nb::class_<GemmReplanner>(module, "GemmReplanner")
      .def(nb::init<const GemmProblem&, const PyInts&, bool, PyFloatSet>(), "problem"_a, "exact"_a,
           "stretches_out"_a, "tuned"_a);
  nb::class_<Axis>(module, "Axis")
      .def_prop_ro("role", [](const Axis& axis) { return name_of(axis.role); })
      .def_ro("extent", &Axis::extent)
      .def_prop_ro("strides", [](const Axis& axis) {
        return tuple_of({axis.stride[A], axis.stride[B], axis.stride[C]});
      });
  module.def("plan_quantized", quantized_call, "out"_a, "rows"_a, "x_row_bytes"_a,
             "weights_shape"_a, "format"_a, nb::kw_only(), "has_bias"_a, "is_transposed"_a,
             "activation"_a, "keeps_input"_a, "input_bits"_a);
  module.def("joint", joint_call, "calls"_a,
             "Calls with the same first input as one, which takes that input and then each call's "
             "others, and has all their results.");
  module.def("problem_axes", problem_axes, "labels"_a, "shapes"_a, "strides"_a);
}

}  // namespace tilemul
