// NumPy's arrays and dtypes in the core's terms.
#pragma once

#include <nanobind/nanobind.h>

#include <thread>

#define NPY_NO_DEPRECATED_API NPY_1_22_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tilemul_numpy_api
#ifndef TILEMUL_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "engine/annotations.h"
#include "plan/contraction.h"

namespace tilemul {

inline PyArrayObject* as_array(nb::handle object) {
  if (!PyArray_Check(object.ptr())) throw nb::type_error("expected a NumPy array");
  return reinterpret_cast<PyArrayObject*>(object.ptr());
}

inline PyTypeObject* as_type(PyObject* type) { return reinterpret_cast<PyTypeObject*>(type); }

// Takes a new reference, or the error that a null one stands for.
inline nb::object checked(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// Of a tuple or a list; borrowed.
inline PyObject* item_in(PyObject* sequence, Py_ssize_t index) {
  return PyList_Check(sequence) ? NB_LIST_GET_ITEM(sequence, index)
                                : NB_TUPLE_GET_ITEM(sequence, index);
}

// For whatever may give up the GIL. Before 3.14, Python unwinds a daemon thread that asks for it
// back at exit, and our objects would die without the GIL. Such a thread sleeps instead.
template <class Body>
auto or_sleep_at_exit(Body body) {
  try {
    return body();
  } catch (const std::exception&) {
    throw;
  } catch (...) {
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

inline nb::object vectorcall(PyObject* function, PyObject* const* arguments, std::size_t count) {
  return checked(
      or_sleep_at_exit([&] { return PyObject_Vectorcall(function, arguments, count, nullptr); }));
}

// CPython stores functions of several signatures under one type.
template <class To, class From>
To as_function(From function) {
  return reinterpret_cast<To>(reinterpret_cast<void (*)()>(function));
}

// A function of tilemul._rules, imported when it is first needed.
class Rule {
 public:
  constexpr Rule(const char* module, const char* name) : module_(module), name_(name) {}

  template <class... Arguments>
  nb::object operator()(Arguments... arguments) {
    return or_sleep_at_exit([&] {
      if (!function_) function_ = nb::getattr(nb::module_::import_(module_), name_).release().ptr();
      return nb::handle(function_)(arguments...);
    });
  }

 private:
  const char *module_, *name_;
  PyObject* function_ = nullptr;
};

inline nb::object numpy_dtype(int type_number) {
  return checked(reinterpret_cast<PyObject*>(PyArray_DescrFromType(type_number)));
}
Format format_of(PyArray_Descr* dtype);
Format format_of(nb::handle dtype);
Ints ints_of(nb::handle sequence);
PyShape tuple_of(const Ints& values);

// Of an array, or of anything else with its attributes.
inline Ints shape_of(nb::handle x) { return ints_of(x.attr("shape")); }
inline Ints strides_of(nb::handle x) { return ints_of(x.attr("strides")); }
inline Format element_of(nb::handle x) { return format_of(x.attr("dtype")); }

}  // namespace tilemul
