#include "plan/convolution.h"

#include <cmath>
#include <numeric>

#include "base/refusal.h"

namespace tilemul {
namespace {

constexpr double kMostAddressed = 0x1p60;
constexpr Int kMostPhases = 1 << 14;

// An axis of the result or of the sum, as it moves the window and the one other array that has it.
struct Slider {
  Int extent, step, stride;
};

class PartBuilder {
 public:
  PartBuilder(const Convolution& given, const Convolution::Array& windowed) {
    part_.problem.types = given.types;
    window_.border = given.border, window_.fill = given.fill;
    for (int i = 0; i < windowed.shape.size(); ++i) {
      const Int span = (windowed.shape[i] - 1) * windowed.strides[i];
      (span < 0 ? window_.lowest : window_.highest) += span;
      part_.problem.no_terms |= windowed.shape[i] == 0;
    }
  }

  // `normalise` tells the roles of the result's axes apart.
  void add_result(Int extent, Int in_a, Int in_b, Int in_c, Int in_bias = 0) {
    add({extent, {in_a, in_b, in_c, in_bias}, 1, Role::m, 0});
  }
  void add_sum(Int extent, Int in_a, Int in_b) { add({extent, {in_a, in_b, 0, 0}, 1, Role::k, 0}); }
  void shift(int operand, Int bytes) { part_.offset[operand] += bytes; }
  void leave_out_terms() { part_.problem.no_terms = true; }

  // Along an axis of the windowed array, from the position `first` on.
  void slide(Int size, Int stride, Int first, const Slider& result, const Slider& sum) {
    shift(A, first * stride);
    const Int last = first + (result.extent - 1) * result.step + (sum.extent - 1) * sum.step;
    const bool is_padded = first < 0 || last >= size;
    Axis along{result.extent, {result.step * stride, 0, result.stride, 0}, 1, Role::m, 0};
    Axis across{sum.extent, {sum.step * stride, sum.stride, 0, 0}, 1, Role::k, 0};
    if (is_padded || (result.extent > 1 && sum.extent > 1)) {
      if (window_.axes.size() == kMaxWindowRank)
        refuse("a convolution's kernel may be longer than 1 along at most ", kMaxWindowRank,
               " axes");
      window_.axes.push_back({size, stride, first, result.step, sum.step});
      window_.is_padded |= is_padded;
      along.window = across.window = static_cast<std::uint8_t>(window_.axes.size());
    }
    add(along), add(across);
  }

  ConvolutionPart finish() {
    Problem& problem = part_.problem;
    if (problem.no_output || problem.no_terms) {
      for (int i = problem.axes.size() - 1; i >= 0; --i) {
        Axis& axis = problem.axes[i];
        axis.stride[A] = axis.stride[B] = axis.window = 0;
        if (problem.no_output || axis.role == Role::k) problem.axes.erase(i);
      }
      part_.offset[A] = part_.offset[B] = 0;
    } else {
      window_.lowest -= part_.offset[A], window_.highest -= part_.offset[A];
      problem.window = std::make_shared<Window>(window_);
    }
    normalise(problem.axes);
    return part_;
  }

 private:
  void add(const Axis& axis) {
    Problem& problem = part_.problem;
    if (axis.extent == 0) (axis.role == Role::k ? problem.no_terms : problem.no_output) = true;
    if (axis.extent > 1) problem.axes.push_back(axis);
  }

  ConvolutionPart part_;
  Window window_;
};

ConvolutionPart output_part(const Convolution& given) {
  const auto &x = given.x, &w = given.w, &y = given.y;
  const Int outputs = w.shape[0] / given.groups, inputs = w.shape[1], bias = given.bias_stride;
  const auto in_w = [&](int axis) { return given.has_weights ? w.strides[axis] : 0; };
  PartBuilder part(given, x);
  part.add_result(x.shape[0], x.strides[0], 0, y.strides[0]);
  part.add_result(given.groups, inputs * x.strides[1], outputs * in_w(0), outputs * y.strides[1],
                  outputs * bias);
  part.add_result(outputs, 0, in_w(0), y.strides[1], bias);
  part.add_sum(inputs, x.strides[1], in_w(1));
  for (int d = 0, i = 2; i < x.shape.size(); ++d, ++i) {
    if (given.flips) part.shift(B, (w.shape[i] - 1) * in_w(i));
    part.slide(x.shape[i], x.strides[i], -given.padding[d],
               {y.shape[i], given.stride[d], y.strides[i]},
               {w.shape[i], given.dilation[d], given.flips ? -in_w(i) : in_w(i)});
  }
  return part.finish();
}

// The same window as the output's, with the taps as its result and the outputs as its sum.
ConvolutionPart weight_gradient_part(const Convolution& given) {
  const auto &x = given.x, &w = given.w, &y = given.y;
  const Int outputs = w.shape[0] / given.groups, inputs = w.shape[1];
  PartBuilder part(given, x);
  part.add_sum(x.shape[0], x.strides[0], y.strides[0]);
  part.add_result(given.groups, inputs * x.strides[1], outputs * y.strides[1],
                  outputs * w.strides[0]);
  part.add_result(outputs, 0, y.strides[1], w.strides[0]);
  part.add_result(inputs, x.strides[1], 0, w.strides[1]);
  for (int d = 0, i = 2; i < x.shape.size(); ++d, ++i) {
    part.slide(x.shape[i], x.strides[i], -given.padding[d],
               {w.shape[i], given.dilation[d], w.strides[i]},
               {y.shape[i], given.stride[d], y.strides[i]});
  }
  return part.finish();
}

// Extends each part along one axis of an input's gradient. Returns whether all its inputs get
// terms.
//
// The inputs that are a stride apart form a phase. They meet the same taps, and so are a
// convolution of y with those taps in reverse.
bool add_phases(const Convolution& given, int d, std::vector<PartBuilder>& parts) {
  const auto &x = given.x, &w = given.w, &y = given.y;
  const int i = d + 2;
  const Int size = x.shape[i], taps = w.shape[i], outputs = y.shape[i];
  const Int stride = given.stride[d], dilation = given.dilation[d], padding = given.padding[d];
  // If windows do not overlap, each input has one tap, which is then an axis of the result.
  const Int span = (taps - 1) * dilation + 1;
  if (padding == 0 && span <= stride && (outputs - 1) * stride + span <= size) {
    for (PartBuilder& part : parts) {
      part.add_result(outputs, y.strides[i], 0, stride * x.strides[i]);
      part.add_result(taps, 0, w.strides[i], dilation * x.strides[i]);
    }
    return outputs * taps == size;
  }

  const Int common = std::gcd(stride, dilation), period = stride / common;
  std::vector<PartBuilder> phases;
  Int covered = 0;
  for (Int tap = 0; tap < std::min(period, taps); ++tap) {
    const Int first = ((tap * dilation - padding) % stride + stride) % stride;
    if (first >= size) continue;
    const Int count = ceil_div(size - first, stride), terms = ceil_div(taps - tap, period);
    const Int last_tap = tap + (terms - 1) * period;
    covered += count;
    if (Int(phases.size() + parts.size()) > kMostPhases)
      refuse("the input's gradient takes strides with at most ", kMostPhases, " phases");
    for (PartBuilder part : parts) {
      part.shift(B, last_tap * w.strides[i]), part.shift(C, first * x.strides[i]);
      part.slide(outputs, y.strides[i], (first + padding - last_tap * dilation) / stride,
                 {count, 1, stride * x.strides[i]},
                 {terms, dilation / common, -period * w.strides[i]});
      phases.push_back(part);
    }
  }
  parts = std::move(phases);
  return covered == size;
}

// With few outputs, most taps of a phase would meet only the padding of y. The window then slides
// over the weights instead, and the sum goes over the outputs in reverse.
bool slides_over_weights(const Convolution& given) {
  double by_outputs = 1, by_taps = 1, phases = 1;
  for (int d = 0, i = 2; i < given.x.shape.size(); ++d, ++i) {
    if (given.dilation[d] > 1 && given.w.shape[i] > 1) return false;
    by_outputs *= real(given.y.shape[i]);
    by_taps *= real(given.w.shape[i]) / real(given.stride[d]);
    const bool is_tiled = given.padding[d] == 0 && given.w.shape[i] <= given.stride[d];
    phases *= is_tiled ? 1 : real(std::min(given.w.shape[i], given.stride[d]));
  }
  return by_outputs < by_taps || phases > real(kMostPhases);
}

ConvolutionPart input_gradient_by_outputs(const Convolution& given) {
  const auto &x = given.x, &w = given.w, &y = given.y;
  const Int outputs = w.shape[0] / given.groups, inputs = w.shape[1];
  PartBuilder part(given, w);
  part.add_result(x.shape[0], 0, y.strides[0], x.strides[0]);
  part.add_result(given.groups, outputs * w.strides[0], outputs * y.strides[1],
                  inputs * x.strides[1]);
  part.add_result(inputs, w.strides[1], 0, x.strides[1]);
  part.add_sum(outputs, w.strides[0], y.strides[1]);
  for (int d = 0, i = 2; i < x.shape.size(); ++d, ++i) {
    const Int last = y.shape[i] - 1;
    part.shift(B, last * y.strides[i]);
    part.slide(w.shape[i], w.strides[i], given.padding[d] - last * given.stride[d],
               {x.shape[i], 1, x.strides[i]}, {y.shape[i], given.stride[d], -y.strides[i]});
  }
  ConvolutionPart swapped = part.finish();
  Types& types = swapped.problem.types;
  std::swap(types.format[A], types.format[B]), std::swap(types.conj[A], types.conj[B]);
  return swapped.swaps_operands = true, swapped;
}

std::vector<ConvolutionPart> input_gradient_parts(const Convolution& given) {
  if (slides_over_weights(given)) return {input_gradient_by_outputs(given)};
  const auto &x = given.x, &w = given.w, &y = given.y;
  const Int outputs = w.shape[0] / given.groups, inputs = w.shape[1];
  std::vector<PartBuilder> phases{{given, y}};
  phases[0].add_result(x.shape[0], y.strides[0], 0, x.strides[0]);
  phases[0].add_result(given.groups, outputs * y.strides[1], outputs * w.strides[0],
                       inputs * x.strides[1]);
  phases[0].add_result(inputs, 0, w.strides[1], x.strides[1]);
  phases[0].add_sum(outputs, y.strides[1], w.strides[0]);
  bool is_covered = !y.shape.contains(0) && !w.shape.contains(0);
  if (!is_covered) phases.clear();
  for (int d = 0; d < given.stride.size() && !phases.empty(); ++d)
    is_covered &= add_phases(given, d, phases);

  std::vector<ConvolutionPart> parts;
  if (!is_covered || phases.empty()) {
    PartBuilder zeros(given, y);
    zeros.leave_out_terms();
    for (int i = 0; i < x.shape.size(); ++i) zeros.add_result(x.shape[i], 0, 0, x.strides[i]);
    parts.push_back(zeros.finish());
  }
  for (PartBuilder& phase : phases) parts.push_back(phase.finish());
  return parts;
}

// The part that writes only the range from `begin` to `end` of a sliding axis of the result.
ConvolutionPart narrowed(ConvolutionPart part, int index, Int begin, Int end) {
  const auto window = std::make_shared<Window>(*part.problem.window);
  part.problem.window = window;
  Axis& axis = part.problem.axes[index];
  WindowAxis& along = window->axes[axis.window - 1];
  along.first += begin * along.result_step;
  window->lowest -= begin * axis.stride[A], window->highest -= begin * axis.stride[A];
  for (int operand : {A, C}) part.offset[operand] += begin * axis.stride[operand];
  axis.extent = end - begin;
  if (axis.extent == 1) part.problem.axes.erase(index);
  return part;
}

}  // namespace

std::vector<ConvolutionPart> edges_and_interior(const ConvolutionPart& whole) {
  if (!whole.problem.window || !whole.problem.window->is_padded) return {};
  std::vector<ConvolutionPart> parts;
  ConvolutionPart rest = whole;
  for (int d = 0; d < whole.problem.window->axes.size(); ++d) {
    const WindowAxis& along = whole.problem.window->axes[d];
    Int outputs = 1, taps = 1;
    int index = -1;
    for (int i = 0; i < rest.problem.axes.size(); ++i) {
      const Axis& axis = rest.problem.axes[i];
      if (axis.window == d + 1 && axis.role == Role::k) taps = axis.extent;
      if (axis.window == d + 1 && axis.role != Role::k) outputs = axis.extent, index = i;
    }
    const Int room = along.size - along.first - (taps - 1) * along.sum_step;
    const Int begin = ceil_div(std::max<Int>(-along.first, 0), along.result_step),
              end = std::min(outputs, ceil_div(std::max<Int>(room, 0), along.result_step));
    if (begin >= end) return {};
    if (begin > 0) parts.push_back(narrowed(rest, index, 0, begin));
    if (end < outputs) parts.push_back(narrowed(rest, index, end, outputs));
    if (end - begin < outputs) rest = narrowed(rest, index, begin, end);
  }
  const auto unpadded = std::make_shared<Window>(*rest.problem.window);
  unpadded->is_padded = false, rest.problem.window = unpadded;
  return parts.push_back(rest), parts;
}

void check_shapes(const Convolution& given) {
  const auto &x = given.x.shape, &w = given.w.shape, &y = given.y.shape;
  const int rank = given.stride.size();
  for (const Convolution::Array* array : {&given.x, &given.w, &given.y}) {
    if (array->shape.size() != rank + 2 || array->strides.size() != rank + 2 ||
        given.padding.size() != rank || given.dilation.size() != rank) {
      refuse("the input, the weights, the output and the options differ in their ranks");
    }
    for (Int size : array->shape) {
      if (size < 0) refuse("the shape ", array->shape, " has a negative size");
    }
  }
  if (given.groups < 1) refuse("groups must be positive, not ", given.groups);
  if (x[1] % given.groups || x[1] / given.groups != w[1] || w[0] % given.groups || y[0] != x[0] ||
      y[1] != w[0]) {
    refuse("an input of shape ", x, " and weights of shape ", w, " in ", given.groups,
           " groups give no output of shape ", y);
  }
  double terms = real(y[0]) * real(w[0]) * real(w[1]);
  for (int d = 0; d < rank; ++d) {
    if (given.stride[d] < 1) refuse("stride must be positive, not ", given.stride);
    if (given.dilation[d] < 1) refuse("dilation must be positive, not ", given.dilation);
    if (x[d + 2] == 0 && y[d + 2] > 0 && (given.border != Border::constant || !is_zero(given.fill)))
      refuse("an input of shape ", x, " has nothing to pad");
    terms *= real(y[d + 2]) * real(w[d + 2]);
    const double reach = std::abs(real(given.padding[d])) + real(x[d + 2]) +
                         real(y[d + 2]) * real(given.stride[d]) +
                         real(w[d + 2]) * real(given.dilation[d]);
    for (const Convolution::Array* array : {&given.x, &given.w, &given.y}) {
      if (reach * std::max(std::abs(real(array->strides[d + 2])), 1.0) * rank >= kMostAddressed)
        refuse("the stride, padding or dilation is too large to address");
    }
  }
  if (terms >= 4 * kMostAddressed) refuse("the product is too large: it has 2**62 terms or more");
}

std::vector<ConvolutionPart> parts_of(const Convolution& convolution) {
  check_shapes(convolution);
  if (convolution.result == Convolution::Of::output) return {output_part(convolution)};
  if (convolution.result == Convolution::Of::input_gradient)
    return input_gradient_parts(convolution);
  return {weight_gradient_part(convolution)};
}

}  // namespace tilemul
