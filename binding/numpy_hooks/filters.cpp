// Stand-ins for the C functions in which NumPy's and SciPy's filters end. A small call goes on to
// the original without any Python; tilemul._accelerate._filters decides about the others.
#include "like_scipy.h"
#include "plan/cost/numpy_thresholds.h"
#include "platform/threads.h"

namespace tilemul {
namespace {

using namespace nb::literals;

// The items of the tuple that a stand-in has as its `self`.
enum FilterPart { kTheirs, kOurs, kNumber, kLibrary };
enum class FilterLibrary { numpy, signal, ndimage };

// NumPy takes a dot product for each output, but has loops of its own for the shortest filters.
bool repays_numpys_filter(double size, double other, PyObject* mode) {
  const bool is_valid = PyUnicode_Check(mode) ? PyUnicode_CompareWithASCIIString(mode, "valid") == 0
                                              : !PyLong_Check(mode) || PyObject_Not(mode);
  const double taps = std::min(size, other),
               outputs = std::max(size, other) - is_valid * (taps - 1);
  if (taps <= kMostTapsOfNumPysLoops) return outputs * taps >= kTermsToBeatShortFilter;
  return outputs >= kOutputsToBeatDots &&
         outputs * (taps + kTermsPerDotCall) >= kTermsToBeatFilterOfDots;
}

// Its mode 0 is "valid", where arrays of nearly one size give few outputs.
bool repays_signals_filter(PyArrayObject* x, PyArrayObject* w, PyObject* mode) {
  double terms = double(PyArray_SIZE(w));
  const bool is_valid =
      PyLong_Check(mode) && PyObject_Not(mode) && PyArray_NDIM(x) == PyArray_NDIM(w);
  for (int i = 0; i < PyArray_NDIM(x); ++i)
    terms *= double(PyArray_DIM(x, i) - (is_valid ? PyArray_DIM(w, i) - 1 : 0));
  return terms >= kTermsToBeatSciPysFilter;
}

Decision decide_filter(FilterLibrary library, PyObject* const* args, Py_ssize_t count,
                       PyObject* names) {
  if (names || count < (library == FilterLibrary::numpy ? 3 : 4)) return Decision::arguments;
  if (!PyArray_Check(args[0]) || !PyArray_Check(args[1])) return Decision::small;
  const double size = double(PyArray_SIZE(as_array(args[0]))),
               other = double(PyArray_SIZE(as_array(args[1])));
  const bool is_large = library == FilterLibrary::numpy ? repays_numpys_filter(size, other, args[2])
                        : library == FilterLibrary::signal
                            ? repays_signals_filter(as_array(args[0]), as_array(args[1]), args[3])
                            : size * (other + kTermsPerImageElement) >= kTermsToBeatImageFilter;
  if (size * other == 0 || !(is_large || ignores_sizes)) return Decision::small;
  return PyArray_CheckExact(args[0]) && PyArray_CheckExact(args[1]) ? Decision::tilemul
                                                                    : Decision::foreign;
}

PyObject* run_filter(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  const auto part = [&](FilterPart which) { return NB_TUPLE_GET_ITEM(self, which); };
  const auto original = [&] { return PyObject_Vectorcall(part(kTheirs), args, count, names); };
  if (count < 2 || is_inside_tilemul()) return original();
  const Decision decision =
      decide_filter(FilterLibrary(PyLong_AsLong(part(kLibrary))), args, count, names);
  const Int weight = decision == Decision::small ? sampler.weight() : 0;
  if (decision == Decision::small && !weight) return original();
  const auto ours = [&](nb::object& result) {
    const LikeNumPy like_numpy(most_threads());
    std::feclearexcept(FE_OVERFLOW | FE_INVALID);
    result = vectorcall(part(kOurs), args, count);
    if (nb::isinstance<Decision>(result)) return nb::cast<Decision>(result);
    return result.is_none() || is_in_range(result, false) ? Decision::tilemul : Decision::range;
  };
  try {
    const ShortList<PyObject*> operands{args[0], args[1]};
    const Shown shown{int(PyLong_AsLong(part(kNumber))), Py_None, operands};
    return run_timed(shown, decision, weight, ours, original).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  }
}

PyMethodDef filter_definition{"filter", as_function<PyCFunction>(run_filter),
                              METH_FASTCALL | METH_KEYWORDS, "tilemul's stand-in for a filter."};

}  // namespace

void bind_filters(nb::module_& module) {
  nb::enum_<FilterLibrary>(module, "FilterLibrary")
      .value("numpy", FilterLibrary::numpy)
      .value("signal", FilterLibrary::signal)
      .value("ndimage", FilterLibrary::ndimage);
  module.def(
      "filter_stand_in",
      [](nb::handle theirs, nb::handle ours, int number, FilterLibrary library) {
        return checked(PyCFunction_New(&filter_definition,
                                       nb::make_tuple(theirs, ours, number, int(library)).ptr()));
      },
      "theirs"_a, "ours"_a, "number"_a, "library"_a,
      "`ours` takes the same arguments, and returns the result or a decision.");
  module.def("are_finite", are_finite, "numbers"_a);
}

}  // namespace tilemul
