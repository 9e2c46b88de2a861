// Specs: the named tuples by which callers tell the call cache which product they want.
#pragma once

#include "engine/numpy_api.h"

namespace tilemul {

// An instance of a NamedTuple class, from all its fields. It skips the class's `__new__`, which is
// Python code and takes about as long as a tiny product.
nb::object make_spec(PyTypeObject* type, PyObject* const* fields, Py_ssize_t count);

// Whether its fields are these very objects.
bool has_fields(PyObject* spec, PyObject* const* fields);

struct HashedSpec {
  nb::object spec;
  Py_hash_t hash = -1;  // -1 if it has none
};

// A loop builds the same spec from the same objects again and again. Recognising those by their
// addresses is quicker than hashing the spec and comparing it with an equal one.
class RecentSpecs {
 public:
  // The spec, or a recent one with the very same fields.
  HashedSpec find(PyObject* spec);

 private:
  static constexpr int kSlotBits = 4;
  HashedSpec slots_[1 << kSlotBits];
};

}  // namespace tilemul
