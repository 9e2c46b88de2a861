// Stands in for a Python function whose frame would outweigh a tiny product, and takes its usual
// calls to the cache without it. Written on CPython's own interface, as only a vector call builds
// no tuple and no dict.
#include <cstddef>
#include <vector>

#include "engine/spec.h"
#include "engine/vectorcall.h"

namespace tilemul {
namespace {

constexpr Py_ssize_t kMostFields = 8, kMostOperands = 12;

std::vector<PyObject*> items_of(const nb::tuple& tuple) {
  std::vector<PyObject*> items;
  for (nb::handle item : tuple) items.push_back(item.ptr());
  return items;
}

// Turns the function's arguments into those of the cache.
struct Forwarder {
  nb::object function, enter;
  nb::tuple defaults;      // the spec of a call without keywords
  nb::tuple keywords;      // the keyword that sets each of its fields, then that of `out`; or None
  bool takes_subscripts;   // the spec's first field, before any number of arrays; else two arrays
  nb::object latest = {};  // the spec of the latest call
  nb::int_ one{1}, zero{0};
  std::vector<PyObject*> default_fields = items_of(defaults), keyword_names = items_of(keywords);

  // Returns false if the call is not a usual one.
  bool run(PyObject* const* args, Py_ssize_t count, PyObject* names, PyObject*& result) {
    const Py_ssize_t operands = count - takes_subscripts;
    if (takes_subscripts ? operands < 1 || operands > kMostOperands || !PyUnicode_CheckExact(*args)
                         : operands != 2) {
      return false;
    }
    PyObject* passed[4 + kMostOperands];
    passed[0] = Py_None, passed[1] = one.ptr(), passed[2] = zero.ptr();
    for (Py_ssize_t i = 0; i < operands; ++i) {
      if (!PyArray_CheckExact(passed[4 + i] = args[takes_subscripts + i])) return false;
    }
    nb::object spec = defaults;
    if (takes_subscripts || names) {
      PyObject* items[kMostFields];
      std::copy(default_fields.begin(), default_fields.end(), items);
      if (takes_subscripts) items[0] = *args;
      if (names && !read_keywords(args + count, names, items, passed[0])) return false;
      spec = spec_with(items);
    }
    passed[3] = spec.ptr();
    result = PyObject_Vectorcall(enter.ptr(), passed, 4 + operands, nullptr);
    return true;
  }

  Py_ssize_t size() const { return default_fields.size(); }

  // Names in source code are interned. Any other spelling goes to the function.
  bool read_keywords(PyObject* const* values, PyObject* names, PyObject** items,
                     PyObject*& out) const {
    PyObject* const* const known = keyword_names.data();
    for (Py_ssize_t i = 0; i < NB_TUPLE_GET_SIZE(names); ++i) {
      PyObject* const name = NB_TUPLE_GET_ITEM(names, i);
      if (const auto place = std::find(known, known + size(), name) - known; place < size()) {
        items[place] = values[i];
      } else if (name == known[size()] && PyArray_CheckExact(values[i])) {
        out = values[i];
      } else {
        return false;
      }
    }
    return true;
  }

  // A loop repeats its spec, and the cache recognises the same object sooner than an equal one.
  nb::object spec_with(PyObject* const* items) {
    if (latest.is_valid() && has_fields(latest.ptr(), items)) return latest;
    const nb::object fresh = make_spec(Py_TYPE(defaults.ptr()), items, size());
    latest = fresh;
    return fresh;
  }
};

// Never destroyed, like the function that it stands for.
struct Shortcut {
  PyObject_HEAD vectorcallfunc call;
  PyObject *attributes, *weak_references;
  Forwarder* forwarder;
};

Forwarder& forwarder_of(PyObject* self) { return *reinterpret_cast<Shortcut*>(self)->forwarder; }

PyObject* call(PyObject* self, PyObject* const* args, std::size_t count, PyObject* names) {
  try {
    if (PyObject* result; forwarder_of(self).run(args, PyVectorcall_NARGS(count), names, result))
      return result;
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
  return PyObject_Vectorcall(forwarder_of(self).function.ptr(), args, count, names);
}

PyObject* method_type;

// As a function does, it becomes a method when it is read from an instance.
PyObject* bind(PyObject* self, PyObject* instance, PyObject*) {
  if (!instance || instance == Py_None) return Py_NewRef(self);
  return PyObject_CallFunctionObjArgs(method_type, self, instance, nullptr);
}

PyObject* pickled_name(PyObject* self, PyObject*) {
  return PyObject_GetAttrString(forwarder_of(self).function.ptr(), "__qualname__");
}

PyObject* describe(PyObject* self) { return PyObject_Repr(forwarder_of(self).function.ptr()); }

PyTypeObject* shortcut_type() {
  static PyMethodDef methods[] = {{"__reduce__", pickled_name, METH_NOARGS, nullptr}, {}};
  static PyGetSetDef properties[] = {
      {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  static PyMemberDef offsets[] = {
      offset_member("__vectorcalloffset__", offsetof(Shortcut, call)),
      offset_member("__dictoffset__", offsetof(Shortcut, attributes)),
      offset_member("__weaklistoffset__", offsetof(Shortcut, weak_references)),
      {}};
  PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(bind)},
                         {Py_tp_repr, reinterpret_cast<void*>(describe)},
                         {Py_tp_methods, methods},
                         {Py_tp_getset, properties},
                         {Py_tp_members, offsets},
                         {}};
  PyType_Spec spec{"tilemul._native.Shortcut", sizeof(Shortcut), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE |
                       Py_TPFLAGS_DISALLOW_INSTANTIATION,
                   slots};
  return as_type(checked(PyType_FromSpec(&spec)).release().ptr());
}

}  // namespace

void bind_shortcut(nb::module_& module) {
  method_type = nb::getattr(nb::module_::import_("types"), "MethodType").release().ptr();
  module.def(
      "shortcut",
      [type = shortcut_type()](nb::object function, nb::object enter, nb::tuple defaults,
                               nb::tuple keywords, bool takes_subscripts) {
        if (defaults.size() < 1 || defaults.size() > kMostFields ||
            keywords.size() != defaults.size() + 1)
          throw nb::value_error(
              "expected 1 to 8 fields, and a keyword or None for each and for out");

        const nb::object self = checked(PyType_GenericAlloc(type, 0));
        Shortcut& shortcut = *reinterpret_cast<Shortcut*>(self.inc_ref().ptr());
        shortcut.call = call;
        shortcut.forwarder = new Forwarder{function, enter, defaults, keywords, takes_subscripts};
        return self;
      },
      nb::sig("def shortcut(function: T, enter: collections.abc.Callable[..., typing.Any], "
              "defaults: tuple[object, ...], keywords: tuple[str | None, ...], "
              "takes_subscripts: bool, /) -> T"));
}

}  // namespace tilemul
