#include "engine/numpy_api.h"

namespace tilemul {

static nb::handle scalar_type_of(PyArray_Descr* dtype) {
  return reinterpret_cast<PyObject*>(dtype->typeobj);
}

static bool is_bfloat16(PyArray_Descr* dtype) {
  if (dtype->type_num < NPY_USERDEF || PyDataType_ELSIZE(dtype) != 2) return false;
  static int known_number = 0;  // NumPy never unregisters a type
  if (dtype->type_num != known_number &&
      scalar_type_of(dtype).attr("__name__").equal(nb::str("bfloat16")))
    known_number = dtype->type_num;
  return dtype->type_num == known_number;
}

Format format_of(PyArray_Descr* dtype) {
  const bool swapped = !PyArray_ISNBO(dtype->byteorder);
  if (is_bfloat16(dtype)) return {DType::bfloat16, swapped};
  for (int i = 0; i < kDTypes && dtype->type_num < NPY_USERDEF; ++i) {
    const DType type = static_cast<DType>(i);
    if (name_of(type)[0] == dtype->kind && size_of(type) == PyDataType_ELSIZE(dtype) &&
        type != DType::bfloat16) {
      return {type, swapped};
    }
  }
  throw nb::type_error(
      (nb::str("there is no kernel for {}").format(nb::type_name(scalar_type_of(dtype)))).c_str());
}

Format format_of(nb::handle dtype) {
  if (!PyArray_DescrCheck(dtype.ptr())) throw nb::type_error("expected a NumPy dtype");
  return format_of(reinterpret_cast<PyArray_Descr*>(dtype.ptr()));
}

Ints ints_of(nb::handle sequence) {
  Ints values;
  for (nb::handle item : sequence) {
    if (values.size() == kMaxAxes) throw nb::value_error("an array can have at most 64 axes");
    values.push_back(nb::cast<Int>(item));
  }
  return values;
}

PyShape tuple_of(const Ints& values) {
  nb::object tuple = checked(PyTuple_New(values.size()));
  for (int i = 0; i < values.size(); ++i) {
    NB_TUPLE_SET_ITEM(tuple.ptr(), i, checked(PyLong_FromLongLong(values[i])).release().ptr());
  }
  return nb::borrow<PyShape>(tuple);
}

}  // namespace tilemul
