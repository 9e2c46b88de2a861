#include "engine/spec.h"

#include <cstring>

#include "engine/front_end.h"
#include "engine/vectorcall.h"

namespace tilemul {
namespace {

constexpr Py_ssize_t kMostComparedFields = 32;

// Replaces the call of a NamedTuple class. Defaults and keywords are left to its `__new__`.
PyObject* construct(PyObject* type, PyObject* const* args, std::size_t flagged_count,
                    PyObject* keywords) {
  static PyObject* const fields_name = PyUnicode_InternFromString("_fields");
  const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  try {
    if (!keywords && PyObject_Length(checked(PyObject_GetAttr(type, fields_name)).ptr()) == count)
      return make_spec(as_type(type), args, count).release().ptr();
    const Py_ssize_t total = count + (keywords ? NB_TUPLE_GET_SIZE(keywords) : 0);
    Buffer<PyObject*, 16> with_type(1 + total);
    with_type[0] = type;
    std::copy_n(args, total, &with_type[1]);
    return PyObject_Vectorcall(nb::getattr(type, "__new__").ptr(), with_type.data(), 1 + count,
                               keywords);
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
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
        if (vectorcallfunc* const slot = vectorcall_slot(named_tuple)) *slot = construct;
        return named_tuple;
      },
      nb::sig("def fast_constructor(named_tuple: type[T], /) -> type[T]"));
}

}  // namespace tilemul
