// Plans the two passes of attention, as calls for the cache.
#include "ops/attention/attention.h"

#include <nanobind/stl/optional.h>

#include "base/refusal.h"
#include "engine/patterns.h"
#include "engine/replanner.h"

namespace tilemul {
namespace {

using namespace nb::literals;

StridedShape strided(const Operand& operand) { return {operand.shape, operand.strides}; }

// All that the calls of one spec have in common. The spec has checked the operands' types.
class AttentionOptions {
 public:
  // `count` counts q, k, v and any key mask.
  AttentionOptions(nb::handle spec, nb::handle q, std::size_t count) : dtype_(q.attr("dtype")) {
    problem_.type = format_of(dtype_).type;
    if (count > 3) problem_.key_mask.emplace();
    for (nb::handle layout : spec.attr("layouts"))
      problem_.layouts.push_back(nb::cast<const Index&>(layout).index);
    problem_.causal = nb::cast<bool>(spec.attr("causal"));
    problem_.window = nb::cast<std::optional<Int>>(spec.attr("window"));
    problem_.scale = nb::cast<std::optional<double>>(spec.attr("scale"));
    sums_dtype_ = numpy_dtype(problem_.type == DType::float64 ? NPY_DOUBLE : NPY_FLOAT);
  }

  AttentionProblem problem(const Operand* operands) const {
    AttentionProblem problem = problem_;
    problem.q = strided(operands[0]), problem.k = strided(operands[1]),
    problem.v = strided(operands[2]);
    if (problem.key_mask) problem.key_mask = strided(operands[3]);
    problem.check();
    return problem;
  }

  // In C order: in the operands' type, and in the accumulator's.
  Result result(const Ints& shape) const { return in_c_order(shape, dtype_, problem_.type); }
  Result sums(const Ints& shape) const {
    return in_c_order(shape, sums_dtype_, accumulator_of(problem_.type));
  }

 private:
  AttentionProblem problem_;
  nb::object dtype_, sums_dtype_;
};

Call plan_forward(nb::handle spec, const nb::tuple& operands) {
  const AttentionOptions options(spec, operands[0], operands.size());
  const bool keeps_statistics = nb::cast<bool>(spec.attr("keeps_statistics"));
  const auto planner = [=](const Operand* inputs, const Operand*) {
    AttentionProblem problem = options.problem(inputs);
    Call call{nullptr, options.result(problem.result_shape())};
    if (keeps_statistics) call.extra_results = {options.sums(problem.shape_per_query(kStatistics))};
    call.operation = attention_forward(std::move(problem), call.result.strides, keeps_statistics);
    return call;
  };
  return Replanner::first_call(planner, Replanner::Sizes::transient, operands, nb::none());
}

// The operands are the upstream gradient, the statistics, the deltas, and the forward pass's.
Call plan_backward(nb::handle spec, const nb::tuple& operands) {
  const AttentionOptions options(spec, operands[3], operands.size() - 3);
  const auto planner = [=](const Operand* inputs, const Operand*) {
    AttentionProblem problem = options.problem(inputs + 3);
    Call call{nullptr, options.sums(problem.q.shape)};
    call.extra_results = {options.sums(problem.k.shape), options.sums(problem.v.shape)};
    call.operation = attention_backward(std::move(problem), strided(inputs[0]), strided(inputs[1]),
                                        strided(inputs[2]));
    return call;
  };
  return Replanner::first_call(planner, Replanner::Sizes::transient, operands, nb::none());
}

StridedShape step_geometry(const char* name, nb::handle array) {
  const StridedShape geometry{shape_of(array), strides_of(array)};
  if (geometry.shape.size() != geometry.strides.size())
    refuse(name, " has the shape ", geometry.shape, " but the strides ", geometry.strides);
  for (Int extent : geometry.shape) {
    if (extent < 0) refuse(name, " has a negative extent: ", geometry.shape);
  }
  return geometry;
}

DType step_type(const char* name, nb::handle array) {
  const Format format = element_of(array);
  if (format.byte_swapped) refuse(name, " must have the machine's byte order");
  return format.type;
}

// The forward pass as a step of a program, from geometries alone.
Call plan_step(const PyStrided& q, const PyStrided& k, const PyStrided& v, const PyStrided& mask,
               const PyStrided& out, bool causal, std::optional<double> scale) {
  AttentionProblem problem;
  problem.type = step_type("q", q), problem.causal = causal, problem.scale = scale;
  const auto like_q = [&](const char* name, nb::handle array) {
    if (const DType type = step_type(name, array); type != problem.type)
      refuse(name, " has the type ", name_of(type), ", but q has ", name_of(problem.type));
    return step_geometry(name, array);
  };
  problem.q = step_geometry("q", q), problem.k = like_q("k", k), problem.v = like_q("v", v);
  if (!mask.is_none()) {
    const bool is_boolean = nb::object(mask.attr("dtype")).is(numpy_dtype(NPY_BOOL));
    problem.set_mask({step_geometry("mask", mask),
                      is_boolean ? std::nullopt : std::optional(step_type("mask", mask))});
  }
  problem.check();
  const StridedShape result = like_q("out", out);
  if (!(result.shape == problem.result_shape()))
    refuse("out has shape ", result.shape, ", but the result has ", problem.result_shape());
  const nb::object dtype = out.attr("dtype");
  Call call{nullptr, {result.shape, result.strides, dtype, problem.type, dtype}};
  call.operation = attention_forward(std::move(problem), result.strides, false);
  return call;
}

// For the GPU's kernels, which have the same rules.
void check_shapes(nb::handle q, nb::handle k, nb::handle v, nb::handle key_mask,
                  std::optional<double> scale) {
  const auto shaped = [](nb::handle shape) { return StridedShape{ints_of(shape), {}}; };
  AttentionProblem problem;
  problem.type = DType::float32, problem.scale = scale;
  problem.q = shaped(q), problem.k = shaped(k), problem.v = shaped(v);
  if (!key_mask.is_none()) problem.key_mask = shaped(key_mask);
  problem.check();
}

}  // namespace

void bind_attention(nb::module_& module) {
  module.def("plan_attention", plan_forward, "spec"_a, "operands"_a);
  module.def("plan_attention_gradients", plan_backward, "spec"_a, "operands"_a);
  module.def("plan_attention_step", plan_step, "q"_a, "k"_a, "v"_a, "mask"_a.none(), "out"_a,
             "causal"_a, "scale"_a.none(), "With `causal`, the last query stands at the last key.");
  module.def("check_attention", check_shapes, "q"_a, "k"_a, "v"_a, "key_mask"_a.none(),
             "scale"_a.none());
}

}  // namespace tilemul
