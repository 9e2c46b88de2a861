// The front end for NumPy's arrays, and for whatever converts to one.
#include "engine/aligned_arrays.h"
#include "engine/front_end.h"

namespace tilemul {
namespace {

void read_array(PyObject* object, Operand& operand) {
  PyArrayObject* const array = reinterpret_cast<PyArrayObject*>(object);
  const PyArray_Descr* const dtype = PyArray_DESCR(array);
  operand.object = object, operand.data = PyArray_BYTES(array);
  operand.type = Int{dtype->type_num} * 256 + dtype->byteorder;
  operand.item_bytes = PyArray_ITEMSIZE(array);
  const int rank = PyArray_NDIM(array);
  operand.shape.resize(rank), operand.strides.resize(rank);
  for (int i = 0; i < rank; ++i) {
    operand.shape[i] = PyArray_DIM(array, i), operand.strides[i] = PyArray_STRIDE(array, i);
  }
}

// Python's rules convert or refuse whatever is neither a plain array nor a number.
nb::object plain_array(PyObject* object) {
  if (PyArray_IsAnyScalar(object)) return checked(PyArray_FROM_O(object));
  static Rule rule("tilemul._rules._operands", "plain_array");
  return rule(nb::handle(object));
}

class ArrayFrontEnd final : public FrontEnd {
 public:
  void read(PyObject* object, Operand& operand, nb::object& converted) const override {
    if (!PyArray_CheckExact(object)) {
      converted = plain_array(object);
      object = converted.ptr();
    }
    read_array(object, operand);
  }

  void read_out(PyObject* object, Operand& operand) const override {
    if (!PyArray_Check(object)) {
      throw nb::type_error(
          nb::str("out must be a NumPy array, not {}").format(nb::inst_name(object)).c_str());
    }
    if (!PyArray_ISWRITEABLE(as_array(object))) throw nb::value_error("out is read-only");
    if (!PyArray_CheckExact(object)) plain_array(object);  // which refuses units and masks
    read_array(object, operand);
  }

  nb::object allocate(const Result& result, char*& data) const override {
    nb::object array = new_array(result.dtype, result.shape, result.strides.begin());
    data = PyArray_BYTES(reinterpret_cast<PyArrayObject*>(array.ptr()));
    return array;
  }

  nb::object deliver(nb::object fresh, const Result& result) const override {
    if (!result.shape.empty() || !result.unwraps_scalar) return fresh;
    return checked(PyArray_ToScalar(PyArray_BYTES(as_array(fresh)), as_array(fresh)));
  }

  bool may_overlap(const Operand& a, const Operand& b) const override {
    static Rule rule("tilemul._rules._overlap", "overlap");
    return nb::cast<bool>(rule(nb::handle(a.object), nb::handle(b.object)));
  }

  nb::object copy(PyObject* object) const override {
    return checked(
        or_sleep_at_exit([&] { return PyArray_NewCopy(as_array(object), NPY_KEEPORDER); }));
  }

  void assign(PyObject* to, PyObject* from) const override {
    const auto copy = [&] { return PyArray_CopyInto(as_array(to), as_array(from)); };
    if (or_sleep_at_exit(copy) < 0) throw nb::python_error();
  }
};

}  // namespace

Operand operand_of(PyArrayObject* array) {
  Operand operand;
  read_array(reinterpret_cast<PyObject*>(array), operand);
  return operand;
}

const FrontEnd& array_front_end() {
  static const ArrayFrontEnd front_end;
  return front_end;
}

}  // namespace tilemul
