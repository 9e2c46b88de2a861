// Entries of dictionaries and of classes, and whether they are still the same objects. A fused
// block depends on some hundreds, which Python would take longer to check than the block to run.
#include "engine/numpy_api.h"

namespace tilemul {
namespace {

using namespace nb::literals;

class Snapshot {
 public:
  // Each item is (owner, key, value). The key is that of an entry in a dictionary or a class, with
  // `absent` for the value of a missing one. Of any other owner, it names an attribute.
  Snapshot(const nb::list& items, nb::handle absent) : owners_(items) {
    for (nb::handle item : items) {
      nb::object owner = item[0];
      // A class shows only a proxy of its dictionary.
      if (PyType_Check(owner.ptr())) owner = checked(PyObject_GenericGetDict(owner.ptr(), nullptr));
      const nb::object key = item[1], value = item[2];
      (PyDict_Check(owner.ptr()) ? entries_ : attributes_)
          .push_back({owner.ptr(), key.ptr(), value.is(absent) ? nullptr : value.ptr()});
    }
  }

  bool holds() const {
    for (const Item& entry : entries_) {
      if (PyDict_GetItem(entry.owner, entry.key) != entry.value) return false;
    }
    for (const Item& attribute : attributes_) {
      const nb::object value = nb::getattr(attribute.owner, attribute.key, nb::handle());
      if (value.ptr() != attribute.value) return false;
    }
    return true;
  }

  // A value may lead back to the snapshot, as a global function leads to a global model.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<Snapshot>(self)->owners_.ptr());
    return 0;
  }

 private:
  struct Item {
    PyObject *owner, *key, *value;
  };
  nb::tuple owners_;  // keeps the items alive
  std::vector<Item> entries_, attributes_;
};

}  // namespace

void bind_snapshot(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(Snapshot::traverse)},
                                      {}};
  nb::class_<Snapshot>(module, "Snapshot", nb::type_slots(slots))
      .def(nb::init<const nb::list&, nb::handle>(), "items"_a, "absent"_a)
      .def("holds", &Snapshot::holds);
}

}  // namespace tilemul
