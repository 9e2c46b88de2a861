#include "plan/contraction.h"

#include <stdexcept>

namespace tilemul {
namespace {

constexpr Int kMaxTerms = Int{1} << 62;

[[noreturn]] void refuse(int operand, int axis, const std::string& why) {
  const char* const names[] = {"a", "b", "the output"};
  throw std::invalid_argument("axis " + std::to_string(axis) + " of " + names[operand] + " " + why);
}

struct Labelled {
  Int label;
  Int extent_in[3];  // -1 where the operand lacks the label
  Axis axis;
};

}  // namespace

Problem Contraction::problem() const {
  Labelled found[3 * kMaxAxes];
  Labelled* end = found;
  for (int operand : {A, B, C}) {
    const Tensor& tensor = tensors[operand];
    for (int i = 0; i < tensor.labels.size(); ++i) {
      const Int label = tensor.labels[i], extent = tensor.shape[i];
      Labelled* entry = std::find_if(found, end, [&](auto& x) { return x.label == label; });
      if (entry == end) *end++ = {label, {-1, -1, -1}, {1, {0, 0, 0}, 1, Role::k, 0}};
      Axis& axis = entry->axis;
      const Int before = entry->extent_in[operand];
      if (extent < 0) refuse(operand, i, "has a negative size");
      if (operand == C && before >= 0) refuse(operand, i, "repeats a label");
      const bool broadcasts = axis.extent == 1 || (extent == 1 && operand != C);
      if (before >= 0 ? extent != before : extent != axis.extent && !broadcasts) {
        refuse(operand, i,
               "has size " + std::to_string(extent) + ", but its label has size " +
                   std::to_string(before >= 0 ? before : axis.extent));
      }
      entry->extent_in[operand] = extent;
      if (operand == C) axis.role = Role::batch;
      if (extent == 1) continue;
      axis.extent = extent;
      axis.stride[operand] += tensor.strides[i];
    }
  }

  Problem problem;
  problem.types = types;
  for (const Labelled* entry = found; entry != end; ++entry) {
    if (entry->axis.extent != 0) continue;
    (entry->axis.role == Role::k ? problem.no_terms : problem.no_output) = true;
  }
  Int terms = 1;
  for (Labelled* entry = found; entry != end && !problem.no_output; ++entry) {
    Axis& axis = entry->axis;
    if (axis.extent <= 1 || (problem.no_terms && axis.role == Role::k)) continue;
    if (problem.no_terms) axis.stride[A] = axis.stride[B] = 0;
    if (__builtin_mul_overflow(terms, axis.extent, &terms) || terms >= kMaxTerms) {
      throw std::invalid_argument("the product is too large: it has 2**62 terms or more");
    }
    problem.axes.push_back(axis);
  }
  normalise(problem.axes);
  return problem;
}

void Contraction::infer_result_shape() {
  Tensor& result = tensors[C];
  result.shape = {};
  for (Int label : result.labels) {
    Int extent = 1;
    for (int operand : {A, B}) {
      const Tensor& tensor = tensors[operand];
      for (int i = 0; i < tensor.labels.size(); ++i) {
        if (tensor.labels[i] == label && tensor.shape[i] != 1) extent = tensor.shape[i];
      }
    }
    result.shape.push_back(extent);
  }
}

void Contraction::lay_out_result(const Ints& order) {
  Tensor& result = tensors[C];
  result.strides = result.shape;
  Int bytes = size_of(types.format[C].type);
  for (int i = order.size() - 1; i >= 0; --i) {
    const int axis = static_cast<int>(order[i]);
    result.strides[axis] = bytes;
    if (__builtin_mul_overflow(bytes, std::max<Int>(result.shape[axis], 1), &bytes)) {
      throw std::invalid_argument("the result is too large to address");
    }
  }
}

}  // namespace tilemul
