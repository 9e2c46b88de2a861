#include "numpy_call.h"

#include <string>

namespace tilemul {
namespace {

bool is_named(PyObject* name, const char* text) {
  return PyUnicode_CompareWithASCIIString(name, text) == 0;
}

bool is_ascii(PyObject* text) {
  Py_ssize_t bytes;
  if (PyUnicode_AsUTF8AndSize(text, &bytes)) return bytes == PyUnicode_GetLength(text);
  return PyErr_Clear(), false;  // it has a lone surrogate
}

// Appends the letters that einsum's integer labels stand for.
bool spell(PyObject* labels, std::string& text) {
  if (!is_sequence(labels)) return false;
  for (Py_ssize_t i = 0; i < Py_SIZE(labels); ++i) {
    PyObject* const item = item_in(labels, i);
    if (item == Py_Ellipsis) {
      text += "...";
      continue;
    }
    if (!PyLong_CheckExact(item) && !PyArray_IsScalar(item, Integer)) return false;
    const Py_ssize_t label = PyNumber_AsSsize_t(item, nullptr);
    if (label == -1) PyErr_Clear();
    if (label < 0 || label >= 52) return false;
    text += static_cast<char>(label < 26 ? 'A' + label : 'a' + label - 26);
  }
  return true;
}

// The form einsum(a, [0, 1], b, [1, 2], [0, 2]).
bool read_interleaved(const Vectorcall& given, NumpyCall& call) {
  std::string text;
  for (Py_ssize_t i = 0; i + 1 < given.positional; i += 2) {
    call.operands.push_back(given.values[i]);
    if (!spell(given.values[i + 1], text += i ? "," : "")) return false;
  }
  if (given.positional % 2 && !spell(given.values[given.positional - 1], text += "->"))
    return false;
  call.spelled = nb::str(text.c_str());
  call.argument = call.spelled.ptr();
  return true;
}

bool read_positional(const Vectorcall& given, NumpyCall& call) {
  const NumpyFunction function = call.function;
  if (given.positional < 2) return false;
  if (function == NumpyFunction::einsum) {
    if (!PyUnicode_CheckExact(given.values[0])) return read_interleaved(given, call);
    call.argument = given.values[0];
    for (Py_ssize_t i = 1; i < given.positional; ++i) call.operands.push_back(given.values[i]);
    return is_ascii(call.argument);
  }
  call.operands.push_back(given.values[0]), call.operands.push_back(given.values[1]);
  if (given.positional != 3) return given.positional == 2;
  (function == NumpyFunction::tensordot ? call.argument : call.out) = given.values[2];
  return call.argument != Py_None || call.out;
}

// Returns false for a keyword that we do not handle. One that this version of NumPy refuses is
// found later, when Python tries the call on a sample.
bool read_keyword(PyObject* name, PyObject* value, NumpyCall& call) {
  const NumpyFunction function = call.function;
  const bool is_ufunc = function <= NumpyFunction::vecdot;
  if (is_named(name, "out") && !call.out) {
    const bool is_wrapped = is_ufunc && PyTuple_CheckExact(value) && NB_TUPLE_GET_SIZE(value) == 1;
    call.out = is_wrapped ? NB_TUPLE_GET_ITEM(value, 0) : value;
    return true;
  }
  PyObject** place = nullptr;
  if (function == NumpyFunction::einsum && is_named(name, "optimize")) {
    place = &call.optimize;
  } else if (function == NumpyFunction::tensordot ||
             (function == NumpyFunction::vecdot && is_named(name, "axis"))) {
    if (call.argument == Py_None && (is_ufunc || is_named(name, "axes"))) place = &call.argument;
  } else if (is_ufunc || function == NumpyFunction::einsum) {
    place = is_named(name, "dtype")     ? &call.dtype
            : is_named(name, "casting") ? &call.casting
            : is_named(name, "order")   ? &call.order
                                        : nullptr;
  }
  if (place) *place = value;
  return place && (value != Py_None || place == &call.dtype);  // None stands for absent
}

// A type that another library has added may be bfloat16. Python looks closer at those.
bool may_have_kernel(PyArray_Descr* dtype) {
  const int type = dtype->type_num;
  const bool is_number =
      PyTypeNum_ISNUMBER(type) && type != NPY_LONGDOUBLE && type != NPY_CLONGDOUBLE;
  return (is_number || PyTypeNum_ISUSERDEF(type)) && !PyDataType_METADATA(dtype);
}

nb::object frozen_to_depth(PyObject* value, int depth) {
  if (value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
      PyUnicode_CheckExact(value) || PyType_Check(value) || PyArray_IsScalar(value, Integer)) {
    return nb::borrow(value);
  }
  if (PyArray_DescrCheck(value)) {
    return may_have_kernel(reinterpret_cast<PyArray_Descr*>(value)) ? nb::borrow(value)
                                                                    : nb::object();
  }
  const bool is_vector = PyArray_CheckExact(value) && PyArray_NDIM(as_array(value)) == 1;
  if (depth == 0 || !(is_sequence(value) || PyRange_Check(value) || is_vector)) return {};
  const nb::object items = checked(PySequence_Tuple(value));
  nb::object copy = checked(PyTuple_New(NB_TUPLE_GET_SIZE(items.ptr())));
  for (Py_ssize_t i = 0; i < NB_TUPLE_GET_SIZE(items.ptr()); ++i) {
    nb::object item = frozen_to_depth(NB_TUPLE_GET_ITEM(items.ptr(), i), depth - 1);
    if (!item.is_valid()) return {};
    NB_TUPLE_SET_ITEM(copy.ptr(), i, item.release().ptr());
  }
  return copy;
}

}  // namespace

Decision read_call(const Vectorcall& given, NumpyCall& call) {
  bool is_usual = read_positional(given, call);
  for (Py_ssize_t i = 0; is_usual && given.names && i < NB_TUPLE_GET_SIZE(given.names); ++i) {
    is_usual =
        read_keyword(NB_TUPLE_GET_ITEM(given.names, i), given.values[given.positional + i], call);
  }
  const bool takes_out =
      call.function <= NumpyFunction::dot || call.function == NumpyFunction::einsum;
  if (!is_usual || (call.out && !takes_out)) return Decision::arguments;
  // With `optimize`, NumPy's versions order the integer labels of an implicit output differently.
  if (call.spelled.is_valid() && call.optimize != Py_False && given.positional % 2 == 0)
    return Decision::arguments;
  if (call.out == Py_None) call.out = nullptr;
  if (call.out && !PyArray_CheckExact(call.out)) return Decision::foreign;
  if (call.out && call.function == NumpyFunction::dot &&
      !(PyArray_ISCARRAY(as_array(call.out)) && PyArray_NDIM(as_array(call.out)) > 0)) {
    return Decision::arguments;
  }
  bool are_bools = true;
  for (int i = 0; i < call.operands.size(); ++i) {
    // NumPy 1 promotes an array of rank 0 by its value.
    if (!PyArray_CheckExact(call.operands[i]) || PyArray_NDIM(call.array(i)) == 0)
      return Decision::foreign;
    if (!may_have_kernel(PyArray_DESCR(call.array(i)))) return Decision::type;
    are_bools &= PyArray_ISBOOL(call.array(i));
  }
  return are_bools ? Decision::type : Decision::tilemul;
}

nb::object stride_ranks(const NumpyCall& call) {
  if (call.out) return nb::none();
  if (call.function != NumpyFunction::einsum) {
    // A ufunc orders the axes of its stack, so it needs two.
    const int least_rank = call.function == NumpyFunction::matmul ? 4 : 3;
    const int rank = std::max(PyArray_NDIM(call.array(0)), PyArray_NDIM(call.array(1)));
    if (call.function > NumpyFunction::vecdot || rank < least_rank) return nb::none();
  }
  ShortList<char> ranks;
  for (int i = 0; i < call.operands.size(); ++i) {
    const npy_intp* const sizes = PyArray_DIMS(call.array(i));
    const npy_intp* const strides = PyArray_STRIDES(call.array(i));
    const int axes = PyArray_NDIM(call.array(i));
    for (int axis = 0; axis < axes; ++axis) {
      char rank = strides[axis] ? 2 : 1;
      for (int other = 0; other < axes; ++other)
        rank += sizes[other] > 1 && std::abs(strides[other]) < std::abs(strides[axis]);
      ranks.push_back(sizes[axis] > 1 ? rank : 0);
    }
  }
  return nb::bytes(ranks.begin(), ranks.size());
}

nb::object frozen(PyObject* value) { return frozen_to_depth(value, 2); }

}  // namespace tilemul
