// A call of one of NumPy's products, and who should run it.
#pragma once

#include "engine/numpy_api.h"

namespace tilemul {

// The ufuncs come first, up to vecdot.
enum class NumpyFunction { matmul, matvec, vecmat, vecdot, dot, inner, vdot, tensordot, einsum };
constexpr int kNumpyFunctions = 9;

// Who runs a call: tilemul, or else NumPy or SciPy for one of these reasons.
enum class Decision {
  tilemul,
  small,      // too few terms to repay a plan
  no_gain,    // NumPy is as fast on these shapes and strides
  view,       // an einsum that only transposes, or takes a diagonal
  foreign,    // an operand is no plain array
  type,       // there is no kernel for the types
  arguments,  // they are unusual, or wrong
  overlap,    // `out` may overlap an operand
  warning,    // NumPy may have to warn of a floating-point error
  range,      // the order of the arithmetic could decide what overflows or underflows
  memory,     // there was none for our scratch
  format      // of a sparse matrix
};

// A call's arguments, as CPython's vectorcall protocol passes them.
struct Vectorcall {
  PyObject* const* values;
  Py_ssize_t positional;
  PyObject* names;  // of the keyword arguments, which follow the positional ones; or null
};

struct NumpyCall {
  NumpyFunction function;
  ShortList<PyObject*> operands = {};
  PyObject* out = nullptr;
  PyObject* argument = Py_None;  // the subscripts, the axes or the axis
  PyObject *dtype = Py_None, *casting = Py_None, *order = Py_None, *optimize = Py_False;
  nb::object spelled = {};  // owns `argument`, where we made the subscripts from lists of labels

  PyArrayObject* array(int i) const { return reinterpret_cast<PyArrayObject*>(operands[i]); }
  bool is_plain_einsum() const { return function == NumpyFunction::einsum && optimize == Py_False; }
  bool follows_path() const { return optimize != Py_False && operands.size() > 2; }
};

inline bool is_sequence(PyObject* value) {
  return PyList_CheckExact(value) || PyTuple_CheckExact(value);
}

// Each can rule tilemul out: the first by the kind of the arguments, the second by their sizes.
// They take nanoseconds, and depend on the call alone, so that a repeat gives the same bits.
Decision read_call(const Vectorcall& given, NumpyCall& call);
Decision decide_by_size(const NumpyCall& call);
// A short cut for the commonest calls. Where it says yes, those two would say `small`.
bool is_small_matmul(NumpyFunction function, const Vectorcall& given);

// All that decides the order in which NumPy lays out a new result's axes, as bytes: how each
// operand's strides rank, and which axes have one element. None where they cannot matter.
nb::object stride_ranks(const NumpyCall& call);

// The most threads that NumPy's BLAS may use now; INT_MAX if it does not say.
int blas_threads();

// An immutable copy of an argument, to be part of a cache key: lists become tuples. Null if the
// argument is of a kind that cannot be.
nb::object frozen(PyObject* value);

}  // namespace tilemul
