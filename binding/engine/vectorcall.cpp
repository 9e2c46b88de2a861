#include "engine/vectorcall.h"

#include <algorithm>

namespace tilemul {
namespace {

// The stable ABI can set a type's vectorcall offset, but has no way to read it, and does not fix
// the layout of types. So this makes a type with an unusual offset, and looks at which word holds
// that. It is -1 unless exactly one does.
Py_ssize_t word_of_vectorcall_offset() {
  constexpr Py_ssize_t kOffset = 12'344;
  static PyMemberDef members[] = {offset_member("__vectorcalloffset__", kOffset), {}};
  PyType_Slot slots[] = {
      {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)}, {Py_tp_members, members}, {}};
  PyType_Spec spec{"tilemul._native.Probe", 2 * kOffset, 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL, slots};
  const nb::object type = checked(PyType_FromSpec(&spec));
  const auto* const words = reinterpret_cast<const Py_ssize_t*>(type.ptr());
  const auto* const end =
      words + nb::cast<Py_ssize_t>(type.type().attr("__basicsize__")) / sizeof *words;
  return std::count(words, end, kOffset) == 1 ? std::find(words, end, kOffset) - words : -1;
}

}  // namespace

vectorcallfunc* vectorcall_slot(nb::handle object) {
  static const Py_ssize_t word = word_of_vectorcall_offset();
  PyTypeObject* const type = Py_TYPE(object.ptr());
  if (word < 0 || !PyType_HasFeature(type, Py_TPFLAGS_HAVE_VECTORCALL)) return nullptr;
  const Py_ssize_t offset = reinterpret_cast<const Py_ssize_t*>(type)[word];
  return reinterpret_cast<vectorcallfunc*>(reinterpret_cast<char*>(object.ptr()) + offset);
}

}  // namespace tilemul
