// Where an object keeps the address at which Python calls it.
#pragma once

#include "engine/numpy_api.h"

// It needs Python.h first.
#include <structmember.h>

namespace tilemul {

// Tells PyType_FromSpec where instances have a special field, such as "__vectorcalloffset__".
inline PyMemberDef offset_member(const char* name, Py_ssize_t offset) {
  return {name, T_PYSSIZET, offset, READONLY, nullptr};
}

// Null if the object has none, or this Python does not show where it is.
vectorcallfunc* vectorcall_slot(nb::handle object);

}  // namespace tilemul
