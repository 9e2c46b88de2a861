#include "plan/contraction.h"

#include <stdexcept>

namespace tilemul {
namespace {

constexpr Int kMaxTerms = Int{1} << 62;

[[noreturn]] void refuse(int operand, int axis, const std::string& why) {
  const char* const names[] = {"a", "b", "the output", "the bias"};
  throw std::invalid_argument("axis " + std::to_string(axis) + " of " + names[operand] + " " + why);
}

struct Labelled {
  Int label;
  Int extent_in[3];  // -1 where the operand lacks the label
  Axis axis;
};

}  // namespace

Problem Contraction::problem() const {
  ShortList<Labelled, 16> found;
  const auto find = [&](Int label) {
    return std::find_if(found.begin(), found.end(), [&](auto& x) { return x.label == label; });
  };
  for (int operand : {A, B, C}) {
    const LabelledArray& array = arrays[operand];
    for (int i = 0; i < array.labels.size(); ++i) {
      const Int label = array.labels[i], extent = array.shape[i];
      Labelled* entry = find(label);
      if (entry == found.end()) {
        found.push_back({label, {-1, -1, -1}, {1, {0, 0, 0, 0}, 1, Role::k, 0}});
        entry = &found.back();
      }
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
      axis.stride[operand] += array.strides[i];
    }
  }

  for (int i = 0; i < bias.labels.size(); ++i) {
    if (bias.shape[i] == 1) continue;
    Labelled* const entry = find(bias.labels[i]);
    if (entry == found.end() || entry->extent_in[C] != bias.shape[i]) {
      refuse(kBias, i, "does not match the output");
    }
    entry->axis.stride[kBias] += bias.strides[i];
  }

  Problem problem;
  problem.types = types;
  for (const Labelled& entry : found) {
    if (entry.axis.extent != 0) continue;
    (entry.axis.role == Role::k ? problem.no_terms : problem.no_output) = true;
  }
  Int terms = 1;
  for (Labelled* entry = found.begin(); entry != found.end() && !problem.no_output; ++entry) {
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
  LabelledArray& result = arrays[C];
  result.shape = {};
  for (Int label : result.labels) {
    Int extent = 1;
    for (int operand : {A, B}) {
      const LabelledArray& array = arrays[operand];
      for (int i = 0; i < array.labels.size(); ++i) {
        if (array.labels[i] == label && array.shape[i] != 1) extent = array.shape[i];
      }
    }
    result.shape.push_back(extent);
  }
}

void Contraction::lay_out_result(const Ints& order) {
  LabelledArray& result = arrays[C];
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
