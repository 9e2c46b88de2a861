// Stands in for a Python function whose frame would outweigh a tiny product, and takes its usual
// calls to the cache without it.
#include "numpy_api.h"

namespace tilemul {
namespace {

struct Shortcut {
  nb::object function, enter;
  nb::tuple defaults;     // the options of a call without keywords
  nb::dict places;        // of the keywords that are only options, among them
  bool takes_subscripts;  // first, as option 1, and then any number of arrays; else it takes two
  nb::int_ one{1}, zero{0};

  // The options, or nothing if the call is not a usual one.
  nb::object options_of(PyObject* args, PyObject* keywords) const {
    const Py_ssize_t count = PyTuple_GET_SIZE(args);
    if (takes_subscripts ? count < 2 || !PyUnicode_CheckExact(PyTuple_GET_ITEM(args, 0))
                         : count != 2)
      return {};
    for (Py_ssize_t i = takes_subscripts; i < count; ++i) {
      if (!PyArray_CheckExact(PyTuple_GET_ITEM(args, i))) return {};
    }
    if (!takes_subscripts && !keywords) return defaults;

    nb::object options = checked(PyTuple_New(defaults.size()));
    const auto set = [&](Py_ssize_t place, PyObject* value) {
      if (PyTuple_SetItem(options.ptr(), place, Py_NewRef(value)) < 0) throw nb::python_error();
    };
    for (std::size_t i = 0; i < defaults.size(); ++i) {
      PyTuple_SET_ITEM(options.ptr(), i, Py_NewRef(PyTuple_GET_ITEM(defaults.ptr(), i)));
    }
    if (takes_subscripts) set(1, PyTuple_GET_ITEM(args, 0));
    PyObject *name, *value;
    for (Py_ssize_t position = 0; keywords && PyDict_Next(keywords, &position, &name, &value);) {
      PyObject* const place = PyDict_GetItem(places.ptr(), name);
      if (!place) return {};
      set(PyLong_AsSsize_t(place), value);
    }
    return options;
  }
};

PyObject* call(PyObject* object, PyObject* args, PyObject* keywords) {
  constexpr Py_ssize_t kMostArguments = 12;
  const Shortcut& self = *nb::inst_ptr<Shortcut>(object);
  nb::object options;
  try {
    if (PyTuple_GET_SIZE(args) <= kMostArguments) options = self.options_of(args, keywords);
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
  if (!options.is_valid()) return PyObject_Call(self.function.ptr(), args, keywords);
  PyObject* arguments[4 + kMostArguments] = {Py_None, self.one.ptr(), self.zero.ptr(),
                                             options.ptr()};
  std::size_t count = 4;
  for (Py_ssize_t i = self.takes_subscripts; i < PyTuple_GET_SIZE(args); ++i) {
    arguments[count++] = PyTuple_GET_ITEM(args, i);
  }
  return PyObject_Vectorcall(self.enter.ptr(), arguments, count, nullptr);
}

// As a function does, it becomes a method when it is read from an instance.
PyObject* bind(PyObject* self, PyObject* instance, PyObject*) {
  return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

}  // namespace

void bind_shortcut(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call)},
                                      {Py_tp_descr_get, reinterpret_cast<void*>(bind)},
                                      {}};
  nb::class_<Shortcut>(module, "Shortcut", nb::type_slots(slots), nb::dynamic_attr(),
                       nb::is_weak_referenceable())
      .def(nb::init<nb::object, nb::object, nb::tuple, nb::dict, bool>())
      .def("__repr__", [](const Shortcut& self) { return nb::repr(self.function); })
      .def("__reduce__",
           [](const Shortcut& self) -> nb::object { return self.function.attr("__qualname__"); });
}

}  // namespace tilemul
