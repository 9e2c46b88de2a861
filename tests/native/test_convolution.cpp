// Convolutions, their gradients and pooling, on many plans, against their definitions.
#include <cmath>

#include "ops/gemm/convolution.h"
#include "reference.h"

namespace {

// Two axes of positions. The second is long enough for every width of tile.
struct Layer {
  Int images = random_in(1, 2), groups = one_of({1, 1, 2, 9});
  Int inputs = one_of({1, 1, 3, 17}), outputs = one_of({1, 1, 2, 19});
  Sizes size{random_in(1, 6), one_of<Int>({random_in(1, 9), random_in(10, 150)})};
  Sizes taps{random_in(1, 4), one_in(6) ? random_in(5, 60) : random_in(1, 3)};
  Sizes stride{one_of({1, 1, 2}), one_of({1, 1, 2, 3})}, dilation{one_of({1, 1, 2}), 1};
  Sizes before{random_in(0, 2), random_in(0, 2)}, after = before, result{0, 0};

  Layer() {
    if (size[1] * taps[1] * inputs * outputs * groups > 6000) groups = inputs = images = 1;
    for (int d : {0, 1}) {
      const Int span = (taps[d] - 1) * dilation[d] + 1;
      after[d] = std::max(after[d], span - size[d] - before[d]);
      result[d] = (size[d] + before[d] + after[d] - span) / stride[d] + 1;
    }
  }
  Sizes x() const { return {images, groups * inputs, size[0], size[1]}; }
  Sizes w() const { return {groups * outputs, inputs, taps[0], taps[1]}; }
  Sizes y() const { return {images, groups * outputs, result[0], result[1]}; }

  // Calls visit with the row-major indices in x, w and y of each term that is not padding.
  void each_term(const std::function<void(Int, Int, Int)>& visit) const {
    const Int plane = result[0] * result[1], window = taps[0] * taps[1];
    for (Int at = 0; at < images * groups * outputs * plane; ++at) {
      const Int image = at / plane / (groups * outputs), output = at / plane % (groups * outputs);
      for (Int k = 0; k < inputs * window; ++k) {
        const Int i =
            at % plane / result[1] * stride[0] + k % window / taps[1] * dilation[0] - before[0];
        const Int j = at % result[1] * stride[1] + k % taps[1] * dilation[1] - before[1];
        const Int channel = (image * groups + output / outputs) * inputs + k / window;
        if (i >= 0 && i < size[0] && j >= 0 && j < size[1])
          visit((channel * size[0] + i) * size[1] + j, output * inputs * window + k, at);
      }
    }
  }

  tilemul::Convolution of(const Array& x, const Array& w, const Array& y) const {
    const auto array = [](const Array& given) {
      tilemul::Convolution::Array array;
      for (Int extent : given.extents) array.shape.push_back(extent);
      for (Int step : given.strides) array.strides.push_back(step * bytes_of(given.dtype));
      return array;
    };
    const auto type =
        x.dtype == TILEMUL_FLOAT32 ? tilemul::DType::float32 : tilemul::DType::float64;
    return {{},
            array(x),
            array(w),
            array(y),
            {stride[0], stride[1]},
            {before[0], before[1]},
            {dilation[0], dilation[1]},
            groups,
            {{{type}, {type}, {type}}, type}};
  }
};

Array array_of(tilemul_dtype dtype, const Sizes& extents) {
  return one_in(3) ? Array(dtype, extents) : Array(dtype, extents, row_major(extents));
}

void expect_plans(const tilemul::Convolution& convolution, std::vector<char*> inputs,
                  const Array& out, const Numbers& expected) {
  for (Int candidate : {Int{0}, random_in(1, 3), random_in(4, 99)}) {
    const int threads = int(random_in(1, 3));
    const auto operation = tilemul::make_convolution(convolution, threads, candidate);
    INFO(operation->describe());
    out.poison();
    operation->run({inputs.data(), out.data(), tilemul::kOne, tilemul::kZero, nullptr, threads});
    out.expect(expected);
  }
}

#ifdef TILEMUL_IS_EMULATED
constexpr int kLayers = 20;
#else
constexpr int kLayers = 60;
#endif

}  // namespace

TEST(convolutions_through_the_c_interface) {
  for (int i = 0; i < kLayers; ++i) {
    const Layer layer;
    const tilemul_dtype dtype = any_dtype();
    const Array x(operand_dtype(dtype), layer.x()), w(operand_dtype(dtype), layer.w()),
        y(dtype, layer.y());
    Numbers expected(y.values.size());
    layer.each_term([&](Int in_x, Int in_w, Int at) {
      expected[at] = expected[at] + x.values[in_x] * w.values[in_w];
    });
    const tilemul_convolution_options options{layer.stride.data(), layer.dilation.data(),
                                              layer.before.data(), layer.after.data(),
                                              layer.groups};
    tilemul_plan* plan;
    CHECK_OK(tilemul_plan_convolution(&options, x.tensor(), w.tensor(), y.tensor(), &plan));
    expect_candidates(plan, x, w, y, expected);
  }
}

TEST(a_convolution_names_what_is_wrong) {
  const Array x(TILEMUL_FLOAT32, {1, 2, 5}), w(TILEMUL_FLOAT32, {3, 2, 2}),
      y(TILEMUL_FLOAT32, {1, 3, 4});
  const auto error = [&](tilemul_convolution_options options) {
    tilemul_plan* plan;
    const std::string text =
        error_of(tilemul_plan_convolution(&options, x.tensor(), w.tensor(), y.tensor(), &plan));
    return tilemul_plan_destroy(plan), text;
  };
  const Int zero = 0, one = 1, nine = 9, huge = INT64_MAX;
  CHECK(error({}) == "");
  CHECK(error({&zero, nullptr, nullptr, nullptr, 0}).find("stride") != std::string::npos);
  CHECK(error({nullptr, &nine, nullptr, nullptr, 0}).find("spans") != std::string::npos);
  CHECK(error({nullptr, nullptr, &one, nullptr, 0}).find("needs 5") != std::string::npos);
  CHECK(error({nullptr, nullptr, &huge, nullptr, 0}).find("too large") != std::string::npos);
  CHECK(error({nullptr, nullptr, nullptr, nullptr, 2}).find("groups") != std::string::npos);
}

TEST(outputs_with_post_ops_and_both_gradients) {
  using Of = tilemul::Convolution::Of;
  for (int i = 0; i < kLayers; ++i) {
    const Layer layer;
    const tilemul_dtype dtype = one_in(3) ? TILEMUL_FLOAT64 : TILEMUL_FLOAT32;
    const Array x = array_of(dtype, layer.x()), w = array_of(dtype, layer.w()),
                y = array_of(dtype, layer.y());
    const Array scale(dtype, {layer.y()[1]}, {1}), bias(dtype, {layer.y()[1]}, {1});
    const Array residual(dtype, y.extents, y.strides);
    Numbers of_x(x.values.size()), of_w(w.values.size()), of_y(y.values.size());
    layer.each_term([&](Int in_x, Int in_w, Int at) {
      of_y[at] = of_y[at] + x.values[in_x] * w.values[in_w];
      of_x[in_x] = of_x[in_x] + y.values[at] * w.values[in_w];
      of_w[in_w] = of_w[in_w] + x.values[in_x] * y.values[at];
    });
    for (std::size_t at = 0; at < of_y.size(); ++at) {
      const Int channel = at / (layer.result[0] * layer.result[1]) % layer.y()[1];
      const Number sum =
          of_y[at] * scale.values[channel] + bias.values[channel] + residual.values[at];
      of_y[at].real = std::max<Int>(Int(sum.real), 0);
    }
    tilemul::Convolution convolution = layer.of(x, w, y);
    convolution.result = Of::input_gradient;
    expect_plans(convolution, {y.data(), w.data()}, x, of_x), x.write_values();
    convolution.result = Of::weight_gradient;
    expect_plans(convolution, {x.data(), y.data()}, w, of_w), w.write_values();
    convolution.result = Of::output, convolution.bias_stride = bytes_of(dtype);
    convolution.types.post_ops = {convolution.types.result, tilemul::Activation::relu, false, true,
                                  true};
    expect_plans(convolution, {x.data(), w.data(), scale.data(), bias.data(), residual.data()}, y,
                 of_y);
  }
}

TEST(maxima_of_windows) {
  for (int i = 0; i < kLayers; ++i) {
    Layer layer;
    layer.inputs = layer.outputs = 1;
    const Array x = array_of(TILEMUL_FLOAT32, layer.x()), w(TILEMUL_FLOAT32, layer.w());
    const Array y = array_of(TILEMUL_FLOAT32, layer.y());
    constexpr Int kBelowAll = -99;
    Numbers expected(y.values.size(), Number{std::uint64_t(kBelowAll)});
    layer.each_term([&](Int in_x, Int, Int at) {
      expected[at].real = std::max(Int(expected[at].real), Int(x.values[in_x].real));
    });
    tilemul::Convolution pooling = layer.of(x, w, y);
    pooling.has_weights = false, pooling.types.takes_maximum = true, pooling.fill.real = kBelowAll;
    expect_plans(pooling, {x.data()}, y, expected);
  }
}
