#include "engine/spec.h"

#include <cstring>

namespace tilemul {
namespace {

constexpr Py_ssize_t kMostComparedFields = 32;

// Stands in for the `__new__` of a NamedTuple class, and leaves defaults and keywords to it. `self`
// holds that function and the number of fields.
PyObject* construct(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords) {
  if (keywords || count != 1 + PyLong_AsLong(NB_TUPLE_GET_ITEM(self, 1)) || !PyType_Check(*args) ||
      !PyType_FastSubclass(as_type(*args), Py_TPFLAGS_TUPLE_SUBCLASS))
    return PyObject_Vectorcall(NB_TUPLE_GET_ITEM(self, 0), args, count, keywords);
  try {
    return make_spec(as_type(*args), args + 1, count - 1).release().ptr();
  } catch (nb::python_error& error) {
    return error.restore(), nullptr;
  }
}

HashedSpec hashed(PyObject* spec) {
  const Py_hash_t hash = PyObject_Hash(spec);
  if (hash == -1) PyErr_Clear();  // its `plan` will name the option that is wrong
  return {nb::borrow(spec), hash};
}

}  // namespace

HashedSpec RecentSpecs::find(PyObject* spec) {
  static const void* const tuples_hash = PyType_GetSlot(&PyTuple_Type, Py_tp_hash);
  if (PyType_GetSlot(Py_TYPE(spec), Py_tp_hash) != tuples_hash) return hashed(spec);
  const Py_ssize_t count = NB_TUPLE_GET_SIZE(spec);
  if (count > kMostComparedFields) return hashed(spec);
  PyObject* fields[kMostComparedFields];
  std::uint64_t mixed = reinterpret_cast<std::uintptr_t>(Py_TYPE(spec));
  for (Py_ssize_t i = 0; i < count; ++i)
    mixed = mixed * 31 + reinterpret_cast<std::uintptr_t>(fields[i] = NB_TUPLE_GET_ITEM(spec, i));
  HashedSpec& slot = slots_[mixed * 0x9e3779b97f4a7c15u >> (64 - kSlotBits)];
  PyObject* const recent = slot.spec.ptr();
  if (recent == spec || (recent && Py_TYPE(recent) == Py_TYPE(spec) &&
                         NB_TUPLE_GET_SIZE(recent) == count && has_fields(recent, fields)))
    return slot;
  HashedSpec fresh = hashed(spec), replaced = fresh;
  if (fresh.hash != -1) std::swap(slot, replaced);  // freed only now, as that may run Python
  return fresh;
}

bool has_fields(PyObject* spec, PyObject* const* fields) {
  for (Py_ssize_t i = 0; i < NB_TUPLE_GET_SIZE(spec); ++i) {
    if (NB_TUPLE_GET_ITEM(spec, i) != fields[i]) return false;
  }
  return true;
}

nb::object make_spec(PyTypeObject* type, PyObject* const* fields, Py_ssize_t count) {
  // From Python 3.14 on a tuple keeps its hash, which only tuple's own `__new__` marks as unknown.
  static const bool can_allocate = std::strncmp(Py_GetVersion(), "3.14", 4) < 0;
  nb::object spec = checked(can_allocate ? PyType_GenericAlloc(type, count) : PyTuple_New(count));
  for (Py_ssize_t i = 0; i < count; ++i) NB_TUPLE_SET_ITEM(spec.ptr(), i, Py_NewRef(fields[i]));
  if (can_allocate) return spec;
  static const auto new_tuple = reinterpret_cast<newfunc>(PyType_GetSlot(&PyTuple_Type, Py_tp_new));
  return checked(new_tuple(type, nb::make_tuple(spec).ptr(), nullptr));
}

void bind_specs(nb::module_& module) {
  module.def(
      "fast_constructor",
      [](nb::type_object named_tuple) {
        if (!PyType_IsSubtype(as_type(named_tuple.ptr()), &PyTuple_Type) ||
            !nb::hasattr(named_tuple, "_fields"))
          throw nb::type_error("expected a NamedTuple class");
        static PyMethodDef definition{"__new__", as_function<PyCFunction>(construct),
                                      METH_FASTCALL | METH_KEYWORDS, nullptr};
        const nb::tuple self = nb::make_tuple(named_tuple.attr("__new__"),
                                              nb::len(nb::getattr(named_tuple, "_fields")));
        named_tuple.attr("__new__") = checked(PyCFunction_New(&definition, self.ptr()));
        return named_tuple;
      },
      nb::sig("def fast_constructor(named_tuple: type[T], /) -> type[T]"));
}

}  // namespace tilemul
