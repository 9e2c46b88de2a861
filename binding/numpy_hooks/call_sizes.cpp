#include "call_sizes.h"

#include <cstdlib>
#include <cstring>

namespace tilemul {
namespace {

enum class Part : char { stack, line, sum };

template <class PartOf>
Matrices by_parts(PyArrayObject* array, PartOf part_of) {
  Matrices matrices{array};
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) {
    const Part part = part_of(axis);
    const Int extent = PyArray_DIM(array, axis), stride = PyArray_STRIDE(array, axis);
    if (part == Part::stack || extent == 1) continue;
    double& size = part == Part::sum ? matrices.depth : matrices.lines;
    Int& least = part == Part::sum ? matrices.depth_stride : matrices.line_stride;
    matrices.is_scattered |= size > 1 && double(least) != double(stride) * double(extent);
    if (size == 1 || std::abs(stride) < std::abs(least)) least = stride;
    size *= double(extent);
  }
  return matrices;
}

// The leading axes broadcast, or else, as in `dot`, each matrix of A is multiplied by each of B.
ProductSizes stacked(const NumpyCall& call, int a_core, int b_core, int b_summed, bool broadcasts) {
  PyArrayObject *const a = call.array(0), *const b = call.array(1);
  ProductSizes sizes{last_axes(a, a_core, 1), last_axes(b, b_core, b_summed)};
  for (int i = PyArray_NDIM(a) - a_core, j = PyArray_NDIM(b) - b_core; i > 0 || j > 0; --i, --j) {
    const double left = i > 0 ? double(PyArray_DIM(a, i - 1)) : 1;
    const double right = j > 0 ? double(PyArray_DIM(b, j - 1)) : 1;
    sizes.stack *= broadcasts ? std::max(left, right) : left * right;
  }
  return sizes;
}

using AxisNumbers = ShortList<int>;

// Reads one axis or several, and skips whatever is no valid axis: planning will refuse that.
AxisNumbers axes_in(PyObject* given, PyArrayObject* array) {
  const bool is_simple = is_sequence(given) || PyLong_CheckExact(given);
  const nb::object value = is_simple ? nb::borrow(given) : frozen(given);
  AxisNumbers axes;
  if (!value.is_valid()) return axes;
  const int rank = PyArray_NDIM(array);
  const bool has_items = is_sequence(value.ptr());
  for (Py_ssize_t i = 0; i < (has_items ? Py_SIZE(value.ptr()) : 1); ++i) {
    PyObject* const item = has_items ? item_in(value.ptr(), i) : value.ptr();
    if (!PyLong_CheckExact(item) && !PyArray_IsScalar(item, Integer)) continue;
    const Py_ssize_t axis = PyNumber_AsSsize_t(item, nullptr);
    if (axis >= -rank && axis < rank) axes.push_back(int(axis + rank) % rank);
  }
  return axes;
}

Matrices summed_over(PyArrayObject* array, const AxisNumbers& axes, Part others) {
  return by_parts(array, [&](int axis) { return axes.contains(axis) ? Part::sum : others; });
}

Matrices summed_whole(PyArrayObject* array) {
  return by_parts(array, [](int) { return Part::sum; });
}

ProductSizes vecdot_sizes(PyArrayObject* a, PyArrayObject* b, PyObject* axis) {
  ProductSizes sizes{summed_over(a, axes_in(axis, a), Part::stack),
                     summed_over(b, axes_in(axis, b), Part::stack)};
  sizes.stack = std::max(elements_of(a), elements_of(b)) / std::max(sizes.a.depth, 1.0);
  return sizes;
}

std::optional<ProductSizes> tensordot_sizes(PyArrayObject* a, PyArrayObject* b, PyObject* given) {
  const nb::object axes = is_sequence(given) ? nb::borrow(given) : frozen(given);
  if (!axes.is_valid()) return {};
  AxisNumbers left, right;
  if (is_sequence(axes.ptr())) {
    if (Py_SIZE(axes.ptr()) != 2) return {};
    left = axes_in(item_in(axes.ptr(), 0), a);
    right = axes_in(item_in(axes.ptr(), 1), b);
  } else {
    const Py_ssize_t count = axes.is_none() ? 2 : PyNumber_AsSsize_t(axes.ptr(), nullptr);
    if (count < 0 || count > PyArray_NDIM(a)) return PyErr_Clear(), std::nullopt;
    for (int i = 0; i < count; ++i)
      left.push_back(PyArray_NDIM(a) - int(count) + i), right.push_back(i);
  }
  ProductSizes sizes{summed_over(a, left, Part::line), summed_over(b, right, Part::line)};
  for (int i = 1; i < std::min(left.size(), right.size()); ++i)  // summed in different orders
    sizes.b.is_scattered |= left[i] - left[i - 1] != right[i] - right[i - 1];
  return sizes;
}

struct Label {
  int name;  // a letter, or for an axis under "..." its place from the end, negative
  double size;
  int uses, operands, last_operand;
  bool is_kept;  // in the result
  bool has_one;  // its size is 1 in some operand
};

}  // namespace

std::optional<ProductSizes> product_sizes(const NumpyCall& call) {
  switch (call.function) {
    case NumpyFunction::matmul:
      return stacked(call, 2, 2, 2, true);
    case NumpyFunction::matvec:
      return stacked(call, 2, 1, 1, true);
    case NumpyFunction::vecmat:
      return stacked(call, 1, 2, 2, true);
    case NumpyFunction::dot:
      return stacked(call, 2, 2, 2, false);
    case NumpyFunction::inner:
      return stacked(call, 2, 2, 1, false);
    case NumpyFunction::vdot:
      if (!PyArray_SAMESHAPE(call.array(0), call.array(1))) return {};
      return ProductSizes{summed_whole(call.array(0)), summed_whole(call.array(1))};
    case NumpyFunction::vecdot:
      if (call.argument == Py_None) return stacked(call, 1, 1, 1, true);
      return vecdot_sizes(call.array(0), call.array(1), call.argument);
    default:
      return tensordot_sizes(call.array(0), call.array(1), call.argument);
  }
}

std::optional<EinsumSizes> einsum_sizes(const NumpyCall& call) {
  const char* next = PyUnicode_AsUTF8AndSize(call.argument, nullptr);
  ShortList<Label> labels;
  ShortList<int> places[2];  // in `labels`, of the first two operands' axes
  for (int i = 0; i < call.operands.size(); ++i, next += *next == ',') {
    const char* end = next;
    int named = 0;
    for (; *end && *end != ',' && *end != '-'; ++end) named += *end >= 'A';
    const int rank = PyArray_NDIM(call.array(i));
    if (named > rank) return {};
    int axis = 0;
    const auto add = [&](int name) {
      const auto has_name = [&](const Label& label) { return label.name == name; };
      const int place = int(std::find_if(labels.begin(), labels.end(), has_name) - labels.begin());
      if (place == labels.size()) labels.push_back({name, 1, 0, 0, -1, false, false});
      Label& label = labels[place];
      const Int size = PyArray_DIM(call.array(i), axis++);
      if (size != 1) label.size = double(size);
      label.has_one |= size == 1;
      ++label.uses, label.operands += label.last_operand != i, label.last_operand = i;
      if (i < 2) places[i].push_back(place);
    };
    for (int unnamed = rank - named; next != end; ++next) {
      while (*next == '.' && unnamed > 0) add(-unnamed--);
      if (*next >= 'A') add(*next);
    }
    if (axis != rank) return {};
  }
  EinsumSizes sizes;
  for (Label& label : labels) {
    const char sign = label.name < 0 ? '.' : char(label.name);
    label.is_kept = *next ? std::strchr(next, sign) != nullptr : label.name < 0 || label.uses == 1;
    sizes.terms *= label.size, sizes.labels += label.size > 1;
    if (label.is_kept) sizes.results *= label.size;
    if (label.is_kept && label.operands == 2) sizes.product.stack *= label.size;
    sizes.sums_alone |=
        !label.is_kept && (label.operands == 1 || (label.has_one && label.size != 1));
    sizes.is_view &= label.is_kept && call.operands.size() == 1;
  }
  for (int i = 0; i < 2 && call.operands.size() == 2; ++i) {
    (i ? sizes.product.b : sizes.product.a) = by_parts(call.array(i), [&](int axis) {
      const Label& label = labels[places[i][axis]];
      return !label.is_kept ? Part::sum : label.operands == 2 ? Part::stack : Part::line;
    });
  }
  return sizes;
}

}  // namespace tilemul
