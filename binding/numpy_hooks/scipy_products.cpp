// Runs the products of SciPy's sparse matrices, for the stand-ins of tilemul._accelerate._scipy.
// Each is planned anew over the matrix's own arrays, so every write between calls is seen.
#include <cfenv>

#include "engine/aligned_arrays.h"
#include "like_scipy.h"
#include "ops/spgemm/spgemm.h"
#include "ops/spmm/spmm.h"
#include "plan/cost/numpy_thresholds.h"
#include "platform/threads.h"
#include "scipy_matrix.h"

namespace tilemul {
namespace {

using namespace nb::literals;

// The array itself, if it has this type and is in C order.
nb::object contiguous(PyArrayObject* array, nb::handle dtype) {
  return checked(PyArray_FromArray(array, reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr()),
                                   NPY_ARRAY_CARRAY_RO));
}

[[maybe_unused]] const bool knows_forks = on_fork(nullptr, nullptr, [] { is_worker = true; });

// `work` returns a decision. A damaged index goes to SciPy, which may be able to make sense of it.
template <class Work>
Decision like_scipy(Work work) {
  const LikeNumPy like_numpy(most_threads());
  try {
    return work();
  } catch (const std::invalid_argument&) {
    return Decision::arguments;
  } catch (const std::bad_alloc&) {
    return Decision::memory;
  }
}

Decision multiply_dense(const ScipyMatrix& matrix, PyArrayObject* x, nb::object& result) {
  // The engine packs the vectors itself, as long as a panel of them fits its scratch.
  constexpr Int kMostPackedRows = 1 << 16;
  const BlockIndex& index = *matrix.index;
  const int rank = PyArray_NDIM(x);
  const Int summed = index.side(!matrix.is_transposed).size,
            vectors = PyArray_SIZE(x) / std::max<Int>(summed, 1);
  if (rank < 1 || rank > 2 || PyArray_DIM(x, 0) != summed || vectors == 0)
    return Decision::arguments;
  const nb::object dtype = sum_type(matrix.values(), x);
  if (!dtype.is_valid()) return Decision::type;
  const DType stored = format_of(PyArray_DESCR(matrix.values())).type, type = format_of(dtype).type;
  // A real matrix takes the two parts of a complex vector as two vectors.
  const bool is_mixed = is_complex(type) && !is_complex(stored);
  nb::object converted;
  if (is_mixed || vectors == 1 || summed > kMostPackedRows || !PyArray_ISBEHAVED_RO(x))
    x = as_array(converted = contiguous(x, dtype));

  SpmmProblem problem;
  Types& types = problem.types;
  types.result = !is_mixed ? type : type == DType::complex64 ? DType::float32 : DType::float64;
  types.format[A] = {stored}, types.format[C] = {types.result};
  types.format[B] = is_mixed ? types.format[C] : format_of(PyArray_DESCR(x));
  problem.transposed = matrix.is_transposed;
  std::copy_n(matrix.value_strides, 3, problem.value_strides);
  problem.x_shape = {summed, vectors << is_mixed};
  problem.out_strides = {vectors * size_of(type), size_of(types.result)};
  problem.x_strides =
      converted.is_valid() ? problem.out_strides : Ints{PyArray_STRIDE(x, 0), PyArray_STRIDE(x, 1)};
  Ints shape{index.side(matrix.is_transposed).size};
  if (rank == 2) shape.push_back(vectors);
  result = new_array(dtype, shape, nullptr);

  char* const inputs[] = {PyArray_BYTES(matrix.values()), PyArray_BYTES(x)};
  Arguments arguments{inputs, PyArray_BYTES(as_array(result))};
  if (std::fetestexcept(FE_OVERFLOW | FE_INVALID)) std::feclearexcept(FE_OVERFLOW | FE_INVALID);
  compute(double(index.count()) * double(vectors * matrix.value_strides[0]), [&](int threads) {
    arguments.threads = threads;
    make_spmm(matrix.index, problem)->run(arguments);
  });
  return is_in_range(result, is_mixed) ? Decision::tilemul : Decision::range;
}

// Returns the result's data, indices and indptr, and whether it holds zeros that SciPy would drop.
Decision multiply_sparse(ScipyMatrix (&factors)[2], nb::object& result) {
  const nb::object dtype = sum_type(factors[A].values(), factors[B].values());
  if (!dtype.is_valid()) return Decision::type;
  const DType type = format_of(dtype).type;
  const Side rows = factors[A].index->side(0), columns = factors[B].index->side(1);
  const bool is_csr = rows.block * columns.block * factors[A].index->side(1).block == 1;
  bool has_zeros = false, is_wide = false;
  SpgemmProblem problem{{{factors[A].index, false}, {factors[B].index, false}},
                        {},
                        {{{type}, {type}, {type}}, type},
                        true,
                        &has_zeros};
  for (int operand : {A, B, C}) {
    const Int height = (operand == B ? problem.factors[B].side(0) : rows).block;
    const Int width = (operand == A ? problem.factors[A].side(1) : columns).block;
    const Int strides[] = {height * width * size_of(type), width * size_of(type), size_of(type)};
    std::copy_n(strides, 3, problem.value_strides[operand]);
  }
  for (ScipyMatrix& factor : factors) {
    factor.data = contiguous(factor.values(), dtype);
    for (nb::handle numbers : {factor.indices, factor.indptr})
      is_wide |= PyArray_ITEMSIZE(as_array(numbers)) == 8;
  }

  const int threads = available_threads();
  std::vector<Pattern> parts;
  without_gil([&] {
    // Few of the right factor's rows may be read at all, so its columns are taken on trust.
    factors[A].index->check();
    factors[B].index->check_rows(0, factors[B].index->side(0).blocks());
    parts = pattern_of_product(problem.factors[A], problem.factors[B],
                               is_csr ? BlockOrder::reversed : BlockOrder::as_met, threads);
  });
  const Int count = block_count(parts);
  if (count == 0) return Decision::small;
  const nb::object index_type = numpy_dtype(is_wide || count > INT32_MAX ? NPY_INT64 : NPY_INT32);
  const nb::object indices = new_array(index_type, {count}, nullptr);
  const nb::object indptr = new_array(index_type, {rows.blocks() + 1}, nullptr);
  const bool has_blocks = PyArray_NDIM(factors[A].values()) == 3;
  const nb::object data =
      new_array(dtype, has_blocks ? Ints{count, rows.block, columns.block} : Ints{count}, nullptr);
  char* const inputs[] = {PyArray_BYTES(factors[A].values()), PyArray_BYTES(factors[B].values())};
  const Arguments arguments{inputs, PyArray_BYTES(as_array(data)), kOne, kZero, nullptr, threads};
  NarrowInts starts = borrowed_numbers(indptr), made = borrowed_numbers(indices);
  std::feclearexcept(FE_OVERFLOW | FE_INVALID);
  without_gil([&] {
    join_parts(std::exchange(parts, {}), starts, made, threads);
    make_spgemm(BlockIndex::borrow(rows, columns, std::move(starts), std::move(made)), problem)
        ->run(arguments);
  });
  result = nb::make_tuple(data, indices, indptr, has_zeros);
  return is_in_range(data, false) ? Decision::tilemul : Decision::range;
}

// Runs and times matrix @ other, on tilemul by `ours` or else by SciPy's method.
template <class Ours>
nb::object stand_in(nb::handle method, nb::handle matrix, nb::handle other, Decision decision,
                    Ours ours) {
  const ShortList<PyObject*> operands{matrix.ptr(), other.ptr()};
  const auto original = [&] {
    return PyObject_Vectorcall(method.ptr(), operands.begin(), 2, nullptr);
  };
  if (is_inside_tilemul()) return checked(or_sleep_at_exit(original));
  const Int weight = decision == Decision::small ? sampler.weight() : 0;
  if (decision == Decision::small && !weight) return checked(or_sleep_at_exit(original));
  return run_timed({kNumpyFunctions, Py_None, operands}, decision, weight, ours, original);
}

Decision decide_dense(nb::handle given, nb::handle other, ScipyMatrix& matrix) {
  if (!PyArray_Check(other.ptr())) return Decision::foreign;
  PyArrayObject* const x = as_array(other);
  const Int vectors = PyArray_NDIM(x) == 2 ? PyArray_DIM(x, 1) : 1;
  const double terms = double(stored_elements(given)) * double(vectors);
  if (terms > 0 && terms < kTermsToBeatSparseLoops && !ignores_sizes) return Decision::small;
  const Decision decision = read_matrix(given, matrix);
  if (decision != Decision::tilemul || ignores_sizes) return decision;
  if (matrix.is_transposed && terms < kTermsToBeatSparseScatter) return Decision::small;
  // SciPy's result starts as untouched pages, of which so few entries may leave most alone.
  if (matrix.index->count() < matrix.index->side(matrix.is_transposed).blocks())
    return Decision::no_gain;
  const auto is_whole = [](PyArrayObject* a) { return PyArray_ISBOOL(a) || PyArray_ISINTEGER(a); };
  const bool is_integer = is_whole(x) && is_whole(matrix.values());
  return is_integer && vectors < kVectorsToBeatIntegerLoops ? Decision::no_gain : decision;
}

nb::object sparse_times_dense(nb::handle method, nb::handle given, nb::handle other) {
  ScipyMatrix matrix;
  return stand_in(
      method, given, other, decide_dense(given, other, matrix), [&](nb::object& result) {
        return like_scipy([&] { return multiply_dense(matrix, as_array(other), result); });
      });
}

// `multiply` is a function of the two matrices, which returns their product or a decision.
nb::object sparse_times_sparse(nb::handle method, nb::handle multiply, nb::handle a, nb::handle b,
                               double summed) {
  // A format that has no array of values counts as large, so that its calls are all timed.
  const double terms = double(stored_elements(a)) * double(stored_elements(b)) / summed;
  const Decision decision = ignores_sizes || !(terms > 0)                      ? Decision::tilemul
                            : terms < kTermsToBeatSparseProduct                ? Decision::small
                            : terms < kTermsPerRowToBeatSparseProduct * summed ? Decision::no_gain
                                                                               : Decision::tilemul;
  return stand_in(method, a, b, decision, [&](nb::object& result) {
    result = call_python(multiply.ptr(), a, b);
    return nb::isinstance<Decision>(result) ? nb::cast<Decision>(result) : Decision::tilemul;
  });
}

// For two matrices of one format: a decision, or what `multiply_sparse` returns.
nb::object compressed_product(nb::handle a, nb::handle b) {
  ScipyMatrix factors[2];
  Decision decision = read_matrix(a, factors[A]);
  if (decision == Decision::tilemul) decision = read_matrix(b, factors[B]);
  if (factors[A].is_transposed) std::swap(factors[A], factors[B]);
  nb::object result;
  if (decision == Decision::tilemul)
    decision = like_scipy([&] { return multiply_sparse(factors, result); });
  return decision == Decision::tilemul ? result : nb::cast(decision);
}

// The same for a matrix and a dense array.
nb::object compressed_times_dense(nb::handle given, nb::handle other) {
  ScipyMatrix matrix;
  Decision decision = read_matrix(given, matrix);
  nb::object result;
  if (decision == Decision::tilemul)
    decision = like_scipy([&] { return multiply_dense(matrix, as_array(other), result); });
  return decision == Decision::tilemul ? result : nb::cast(decision);
}

}  // namespace

void bind_scipy_products(nb::module_& module) {
  module.def("sparse_times_dense", sparse_times_dense, "method"_a, "matrix"_a, "other"_a);
  module.def("sparse_times_sparse", sparse_times_sparse, "method"_a, "multiply"_a, "a"_a, "b"_a,
             "summed"_a);
  module.def("set_is_worker", [](bool is) { is_worker = is; }, "is_worker"_a);
  module.def("compressed_product", compressed_product, "a"_a, "b"_a);
  module.def("compressed_times_dense", compressed_times_dense, "matrix"_a, "other"_a);
}

}  // namespace tilemul
