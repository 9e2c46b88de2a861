// Entries of dictionaries and of classes, and whether they are still the same objects. A fused
// block depends on some hundreds, which Python would take longer to check than the block to run.
#include "engine/numpy_api.h"

namespace tilemul {
namespace {

using namespace nb::literals;

class Snapshot {
 public:
  // Each item is (dictionary or class, key, value), with `absent` for the value of a missing key.
  Snapshot(const nb::list& items, nb::handle absent) : owners_(items) {
    for (nb::handle item : items) {
      nb::object dictionary = item[0];
      // A class shows only a proxy of its dictionary.
      if (PyType_Check(dictionary.ptr()))
        dictionary = checked(PyObject_GenericGetDict(dictionary.ptr(), nullptr));
      if (!PyDict_Check(dictionary.ptr())) throw nb::type_error("expected a dictionary or a class");
      const nb::object key = item[1], value = item[2];
      items_.push_back({dictionary.ptr(), key.ptr(), value.is(absent) ? nullptr : value.ptr()});
    }
  }

  bool holds() const {
    for (const Item& item : items_) {
      if (PyDict_GetItemWithError(item.dictionary, item.key) == item.value) continue;
      if (PyErr_Occurred()) throw nb::python_error();
      return false;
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
    PyObject *dictionary, *key, *value;
  };
  nb::tuple owners_;  // keeps the items alive
  std::vector<Item> items_;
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
