// One of SciPy's CSR, CSC or BSR matrices, read in place.
#pragma once

#include "numpy_call.h"
#include "operand/block_index.h"

namespace tilemul {

// A CSC matrix is read as the CSR matrix of its transpose.
struct ScipyMatrix {
  nb::object data, indices, indptr;  // held, as another thread may replace them in the matrix
  bool is_transposed = false;
  std::shared_ptr<const BlockIndex> index;
  Int value_strides[3] = {};

  PyArrayObject* values() const { return as_array(data); }
};

// In elements, or 0 if it has no array of values. This is all that a small call needs to know.
Int stored_elements(nb::handle matrix);

// Says tilemul, or else why the matrix cannot be read in place.
Decision read_matrix(nb::handle given, ScipyMatrix& matrix);

// SciPy's type for a product of these, or null if we have no kernels that sum in it.
nb::object sum_type(PyArrayObject* a, PyArrayObject* b);

// An int32 or int64 vector.
NarrowInts borrowed_numbers(nb::handle array);

}  // namespace tilemul
