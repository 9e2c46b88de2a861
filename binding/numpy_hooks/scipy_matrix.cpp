#include "scipy_matrix.h"

namespace tilemul {
namespace {

// Interned, so that looking an attribute up takes no string.
struct AttributeName {
  const char* text;
  PyObject* interned = nullptr;

  nb::object of(nb::handle object) {
    if (!interned) interned = checked(PyUnicode_InternFromString(text)).release().ptr();
    return nb::getattr(object, interned, nb::none());
  }
} data_name{"data"}, indices_name{"indices"}, indptr_name{"indptr"}, shape_name{"shape"},
    format_name{"format"};

bool is_contiguous_array(nb::handle x, int rank) {
  return PyArray_Check(x.ptr()) && PyArray_NDIM(as_array(x)) == rank &&
         PyArray_ISCARRAY_RO(as_array(x));
}

bool is_index_array(nb::handle x) {
  return is_contiguous_array(x, 1) && PyArray_ISSIGNED(as_array(x)) &&
         PyArray_ITEMSIZE(as_array(x)) >= 4;
}

bool has_kernels(int type) {
  return PyTypeNum_ISNUMBER(type) && type != NPY_LONGDOUBLE && type != NPY_CLONGDOUBLE;
}

}  // namespace

Int stored_elements(nb::handle matrix) {
  const nb::object data = data_name.of(matrix);
  return PyArray_Check(data.ptr()) ? PyArray_SIZE(as_array(data)) : 0;
}

NarrowInts borrowed_numbers(nb::handle array) {
  PyArrayObject* const numbers = as_array(array);
  return NarrowInts::borrow(PyArray_BYTES(numbers), PyArray_SIZE(numbers),
                            PyArray_ITEMSIZE(numbers));
}

Decision read_matrix(nb::handle given, ScipyMatrix& matrix) {
  const nb::object format = format_name.of(given);
  const auto is = [&](const char* name) {
    return PyUnicode_Check(format.ptr()) &&
           PyUnicode_CompareWithASCIIString(format.ptr(), name) == 0;
  };
  const bool has_blocks = is("bsr");
  matrix.is_transposed = is("csc");
  if (!has_blocks && !matrix.is_transposed && !is("csr")) return Decision::format;
  matrix.data = data_name.of(given);
  matrix.indices = indices_name.of(given), matrix.indptr = indptr_name.of(given);
  const Ints shape = ints_of(shape_name.of(given));
  if (shape.size() != 2 || !is_contiguous_array(matrix.data, has_blocks ? 3 : 1) ||
      !is_index_array(matrix.indices) || !is_index_array(matrix.indptr)) {
    return Decision::arguments;
  }
  PyArrayObject* const values = matrix.values();
  const Side rows{shape[matrix.is_transposed], has_blocks ? PyArray_DIM(values, 1) : 1};
  const Side columns{shape[!matrix.is_transposed], has_blocks ? PyArray_DIM(values, 2) : 1};
  const Int element = PyArray_ITEMSIZE(values);
  matrix.value_strides[2] = element, matrix.value_strides[1] = columns.block * element;
  matrix.value_strides[0] = rows.block * columns.block * element;
  try {
    matrix.index = BlockIndex::borrow(rows, columns, borrowed_numbers(matrix.indptr),
                                      borrowed_numbers(matrix.indices));
  } catch (const std::invalid_argument&) {
    return Decision::arguments;
  }
  const bool is_whole = rows.size % rows.block == 0 && columns.size % columns.block == 0 &&
                        matrix.index->count() <= PyArray_DIM(values, 0);
  if (matrix.index->count() == 0) return Decision::small;
  return is_whole ? Decision::tilemul : Decision::arguments;
}

nb::object sum_type(PyArrayObject* a, PyArrayObject* b) {
  if (!has_kernels(PyArray_TYPE(a)) || !has_kernels(PyArray_TYPE(b))) return {};
  PyArray_Descr* const type = PyArray_PromoteTypes(PyArray_DESCR(a), PyArray_DESCR(b));
  nb::object owned = checked(reinterpret_cast<PyObject*>(type));
  if (PyDataType_ELSIZE(type) < 4) return {};
  if (!PyTypeNum_ISINTEGER(type->type_num)) return owned;
  // Of C's integer types of one size, SciPy takes the first. NPY_INT64 is that, but not NPY_INT32.
  const bool is_wide = PyDataType_ELSIZE(type) == 8;
  return numpy_dtype(PyTypeNum_ISSIGNED(type->type_num) ? (is_wide ? NPY_INT64 : NPY_INT)
                                                        : (is_wide ? NPY_UINT64 : NPY_UINT));
}

}  // namespace tilemul
