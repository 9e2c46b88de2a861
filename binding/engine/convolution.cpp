// Plans convolutions, their gradients, and pooling.
#include "ops/gemm/convolution.h"

#include <nanobind/stl/complex.h>

#include "engine/call.h"

namespace tilemul {
namespace {

using namespace nb::literals;

Convolution::Array array_like(nb::handle geometry) {
  return {shape_of(geometry), strides_of(geometry)};
}

Call plan_convolution(const PyStrided& x, const PyStrided& w, const PyStrided& y,
                      const PyDType& dtype, const PyInts& stride, const PyInts& padding,
                      const PyInts& dilation, Int groups, Convolution::Of result, Border border,
                      std::complex<double> fill, bool flips, bool conjugates, bool has_weights,
                      bool takes_maximum, bool has_scale, const PyStrided& bias, bool has_residual,
                      bool keeps_input, Activation activation, Int candidate) {
  using Of = Convolution::Of;
  Convolution given{result,
                    array_like(x),
                    array_like(w),
                    array_like(y),
                    ints_of(stride),
                    ints_of(padding),
                    ints_of(dilation),
                    groups,
                    {}};
  given.flips = flips, given.has_weights = has_weights, given.border = border;
  given.fill = {fill.real(), fill.imag(), 0};
  const nb::handle out = result == Of::output ? y : result == Of::input_gradient ? x : w;
  Types& types = given.types;
  types.result = format_of(dtype).type;
  types.format[A] = element_of(result == Of::input_gradient ? y : x);
  types.format[B] =
      has_weights ? element_of(result == Of::weight_gradient ? y : w) : Format{types.accumulator()};
  types.format[C] = element_of(out);
  types.conj[B] = conjugates, types.takes_maximum = takes_maximum;
  if (is_integer(types.result) && fill != 0.0)
    throw nb::value_error("integers can only be padded with zeros");

  std::optional<DType> bias_type;
  if (!bias.is_none()) {
    const Ints shape = shape_of(bias);
    if (result != Of::output || given.w.shape.empty() || !(shape == Ints{given.w.shape[0]}))
      throw nb::value_error("a bias needs one number for each channel of the output");
    bias_type = element_of(bias).type, given.bias_stride = strides_of(bias)[0];
  }
  types.post_ops = PostOps(bias_type, activation, keeps_input, has_scale, has_residual);
  return {make_convolution(given, available_threads(), candidate), result_like(out, dtype)};
}

}  // namespace

void bind_convolution(nb::module_& module) {
  nb::enum_<Border>(module, "Border")
      .value("constant", Border::constant)
      .value("nearest", Border::nearest)
      .value("wrap", Border::wrap)
      .value("reflect", Border::reflect)
      .value("mirror", Border::mirror);
  nb::enum_<Convolution::Of>(module, "ConvolutionResult")
      .value("output", Convolution::Of::output)
      .value("input_gradient", Convolution::Of::input_gradient)
      .value("weight_gradient", Convolution::Of::weight_gradient);
  module.def("plan_convolution", plan_convolution, "x"_a, "w"_a, "y"_a, "dtype"_a, "stride"_a,
             "padding"_a, "dilation"_a, "groups"_a = 1, nb::kw_only(),
             "result"_a = Convolution::Of::output, "border"_a = Border::constant,
             "fill"_a = std::complex<double>(), "flips"_a = false, "conjugates"_a = false,
             "has_weights"_a = true, "takes_maximum"_a = false, "has_scale"_a = false,
             "bias"_a.none() = nb::none(), "has_residual"_a = false, "keeps_input"_a = false,
             "activation"_a = Activation::none, "candidate"_a = 0,
             "See core/plan/convolution.h. After the operands, the call takes any scale, bias, "
             "residual and array for the activation's input. `candidate` chooses another plan.");
}

}  // namespace tilemul
