// Which calls the engine wins, even on a shape that it has not planned before.
#include <bitset>

#include "request.h"

namespace tilemul {
namespace {

// The fewest multiply-adds that repay a plan, by what NumPy would use for them.
constexpr double kAgainstGemm = 1 << 18;
constexpr double kAgainstGemv = 1 << 20;  // which runs at the speed of the caches, as we do
constexpr double kAgainstLoops = 1 << 12;
constexpr double kAgainstNestedLoops = 1 << 16;  // three operands or more are planned in Python
// From here on, NumPy's call of the BLAS for each matrix of a stack outweighs a plan.
constexpr double kLongStack = 32;
constexpr Int kTinySide = 4;

// An operand as a stack of matrices, whose lines are summed along `depth`.
struct Matrices {
  PyArrayObject* array;
  int stack_rank;
  Int lines = 1, line_stride = 0, depth, depth_stride;

  // The summed axis counts from the end. It is one of the `core` last ones.
  Matrices(PyArrayObject* of, int core, int summed) : array(of) {
    const int rank = PyArray_NDIM(of);
    core = std::min(core, rank), summed = std::min(summed, core);
    stack_rank = rank - core;
    depth = PyArray_DIM(of, rank - summed), depth_stride = PyArray_STRIDE(of, rank - summed);
    if (core < 2) return;
    lines = PyArray_DIM(of, rank - 3 + summed), line_stride = PyArray_STRIDE(of, rank - 3 + summed);
  }

  double stack(int from_end) const {
    return from_end <= stack_rank ? double(PyArray_DIM(array, stack_rank - from_end)) : 1;
  }
  bool suits_blas() const {
    const Int item = PyArray_ITEMSIZE(array);
    return lines == 1 || line_stride == item || depth_stride == item;
  }
};

bool have_blas_type(PyArrayObject* a, PyArrayObject* b) {
  const int type = PyArray_TYPE(a);
  return type == PyArray_TYPE(b) &&
         (type == NPY_DOUBLE || type == NPY_FLOAT || type == NPY_CDOUBLE || type == NPY_CFLOAT);
}

Verdict at_least(double terms, double least) {
  return terms >= least ? Verdict::ours : Verdict::small;
}

// There are so few tiny or square shapes that their plans are in the cache. Running one from there
// takes half as long as a call of a ufunc, though no less than `dot` does.
bool is_recurring(const Matrices& a, const Matrices& b) {
  const auto [least, most] = std::minmax({a.lines, b.lines, a.depth});
  return a.stack_rank + b.stack_rank == 0 && (most <= kTinySide || least == most);
}

// Stacks broadcast, or else, as in `dot`, each matrix of one meets each of the other.
Verdict weigh_matrices(const Matrices& a, const Matrices& b, bool broadcasts) {
  double items = 1;
  for (int i = 1; i <= std::max(a.stack_rank, b.stack_rank); ++i)
    items *= broadcasts ? std::max(a.stack(i), b.stack(i)) : a.stack(i) * b.stack(i);
  const double terms = items * double(a.lines) * double(b.lines) * double(a.depth);
  if (broadcasts && terms < kAgainstGemm && is_recurring(a, b)) return Verdict::ours;
  if (terms < kAgainstLoops) return Verdict::small;
  if (!have_blas_type(a.array, b.array) || !a.suits_blas() || !b.suits_blas() ||
      (items > 1 && !broadcasts)) {
    return Verdict::ours;
  }
  if (items >= kLongStack) return Verdict::ours;
  if (a.lines == 1 || b.lines == 1) return at_least(terms, kAgainstGemv);
  return at_least(PyArray_ISCOMPLEX(a.array) ? 4 * terms : terms, kAgainstGemm);
}

Verdict weigh_einsum(const Request& request) {
  const char* next = reinterpret_cast<const char*>(PyUnicode_1BYTE_DATA(request.argument));
  std::bitset<128> is_seen;
  double terms = 1, unnamed = 1;
  bool repeats = false;
  for (int i = 0; i < request.operands.size(); ++i, next += *next == ',') {
    const char* end = next;
    int named = 0;
    for (; *end && *end != ',' && *end != '-'; ++end) named += *end >= 'A';
    const int rank = PyArray_NDIM(request.array(i));
    if (named > rank) return Verdict::arguments;
    const npy_intp* size = PyArray_DIMS(request.array(i));
    double under_dots = 1;
    for (int left = rank - named; next != end; ++next) {
      for (; *next == '.' && left > 0; --left) under_dots *= double(*size++);
      if (*next < 'A') continue;
      repeats |= is_seen[*next];
      if (!is_seen[*next] && *size != 1) terms *= double(*size), is_seen.set(*next);
      ++size;
    }
    unnamed = std::max(unnamed, under_dots);
  }
  if (request.operands.size() == 1) {
    const bool is_implicit = !*next;
    for (; *next; ++next) is_seen.reset(*next);
    if (is_implicit ? !repeats : is_seen.none()) return Verdict::view;
  }
  // NumPy's search for a path takes longer than any small product.
  if (request.optimize != Py_False) return Verdict::ours;
  return at_least(terms * unnamed,
                  request.operands.size() > 2 ? kAgainstNestedLoops : kAgainstLoops);
}

}  // namespace

__attribute__((flatten)) bool is_small_pair(Function function, const Given& given) {
  if (function != Function::matmul && function != Function::dot) return false;
  const auto is_matrix = [](PyObject* x) {
    return PyArray_CheckExact(x) && PyArray_NDIM(as_array(x)) >= 1 &&
           PyArray_NDIM(as_array(x)) <= 2;
  };
  if (given.positional != 2 || given.names) return false;
  if (!is_matrix(given.values[0]) || !is_matrix(given.values[1])) return false;
  PyArrayObject *const a = as_array(given.values[0]), *const b = as_array(given.values[1]);
  return have_blas_type(a, b) &&
         weigh_matrices({a, 2, 1}, {b, 2, 2}, function == Function::matmul) == Verdict::small;
}

Verdict weigh(const Request& request) {
  if (request.function == Function::einsum) return weigh_einsum(request);
  PyArrayObject *const a = request.array(0), *const b = request.array(1);
  const auto elements = [](PyArrayObject* array) {
    double count = 1;
    for (int i = 0; i < PyArray_NDIM(array); ++i) count *= double(PyArray_DIM(array, i));
    return count;
  };
  switch (request.function) {
    case Function::matmul:
      return weigh_matrices({a, 2, 1}, {b, 2, 2}, true);
    case Function::matvec:
      return weigh_matrices({a, 2, 1}, {b, 1, 1}, true);
    case Function::vecmat:
      return weigh_matrices({a, 1, 1}, {b, 2, 2}, true);
    case Function::vecdot:
      if (request.argument == Py_None) return weigh_matrices({a, 1, 1}, {b, 1, 1}, true);
      return at_least(std::max(elements(a), elements(b)), kAgainstLoops);
    case Function::dot:
      return weigh_matrices({a, 2, 1}, {b, 2, 2}, false);
    case Function::inner:
      return weigh_matrices({a, 2, 1}, {b, 2, 1}, false);
    case Function::vdot: {
      const bool is_blas =
          have_blas_type(a, b) && PyArray_IS_C_CONTIGUOUS(a) && PyArray_IS_C_CONTIGUOUS(b);
      return at_least(elements(a), is_blas ? kAgainstGemv : kAgainstLoops);
    }
    default:  // NumPy's tensordot spends longer in Python than any small product takes
      return Verdict::ours;
  }
}

}  // namespace tilemul
