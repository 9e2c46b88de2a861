// Intercepts calls of NumPy's products, and runs on tilemul those that it would win.
//
// Each of NumPy's functions is an object that holds the address at which Python calls it, its
// vectorcall slot. Replacing that address leaves the object what it was: every name for
// it is reached, `@` too, and it pickles and dispatches as before.
#include <array>
#include <cfenv>
#include <cmath>
#include <cstring>
#include <utility>

#include "engine/call.h"
#include "engine/overlap.h"
#include "engine/spec.h"
#include "engine/vectorcall.h"
#include "magnitudes.h"
#include "numpy_call.h"
#include "timed_call.h"

namespace tilemul {
namespace {

using namespace nb::literals;

// From tilemul._accelerate. They are never released, as a call may be under way in another thread.
struct {
  PyObject* call_cache;     // CallCache.arrays
  PyObject* spec_type;      // the class of the specs that we pass to it
  PyObject* follow_path;    // runs an optimized einsum step by step
  PyObject* reports_error;  // whether np.errstate reports a kind of floating-point error
  PyObject* is_refusal;  // whether an exception came from planning, and not from a signal handler
} python;

struct Hook {
  vectorcallfunc* slot;
  vectorcallfunc original;
} hooks[kNumpyFunctions];

PyMethodDef* dot_method;  // while it is hooked
PyCFunction original_dot;

bool is_on = false;

bool out_may_overlap(const NumpyCall& call) {
  if (!call.out) return false;
  const Operand out = operand_of(as_array(call.out));
  for (PyObject* operand : call.operands) {
    if (!are_disjoint(out, operand_of(as_array(operand)))) return true;
  }
  return overlaps_itself(out);
}

bool reports_error(const char* kind) {
  return call_python(python.reports_error, nb::str(kind)).ptr() == Py_True;
}

// Whether our result stands, given the floating-point exception flags that it raised, or NumPy must
// repeat the call. Our flags also rise in vector lanes that are thrown away, so only NumPy's own
// run can tell whether to warn. Its loops also differ from ours in where an infinity becomes NaN:
// they fuse no multiply-add, and give a real operand of a complex product an imaginary part.
Decision decide_by_float_flags(const NumpyCall& call, nb::handle result, int flags) {
  int complex = 0, integers = 0;
  for (int i = 0; i < call.operands.size(); ++i) {
    complex += PyArray_ISCOMPLEX(call.array(i)), integers += PyArray_ISINTEGER(call.array(i));
  }
  const bool may_be_complex = complex || call.dtype != Py_None;
  const bool is_mixed = may_be_complex && complex < call.operands.size();
  if (!is_mixed && (!flags || integers == call.operands.size())) return Decision::tilemul;
  const bool is_silent = call.is_plain_einsum();
  if (flags & FE_UNDERFLOW && !is_silent && reports_error("under")) return Decision::warning;
  const bool has_overflowed = flags & ~FE_UNDERFLOW;
  if (!has_overflowed && !is_mixed) return Decision::tilemul;
  if (are_finite(result)) return Decision::tilemul;
  if (!has_overflowed && magnitudes_of(result).greatest < HUGE_VAL)
    return Decision::tilemul;  // only NaNs
  if (!is_silent && (reports_error("over") || reports_error("invalid"))) return Decision::warning;
  return is_silent || may_be_complex || flags & FE_OVERFLOW ? Decision::range : Decision::tilemul;
}

// `result` counts only if this returns Decision::tilemul.
Decision run_on_tilemul(const NumpyCall& call, nb::object& result) {
  if (out_may_overlap(call)) return Decision::overlap;  // NumPy may still need the operands
  const nb::object fields[] = {
      nb::int_(int(call.function)), frozen(call.argument), frozen(call.dtype), frozen(call.casting),
      frozen(call.order),           frozen(call.optimize), stride_ranks(call)};
  PyObject* items[std::size(fields)];
  for (std::size_t i = 0; i < std::size(fields); ++i) {
    if (!(items[i] = fields[i].ptr())) return Decision::arguments;
  }
  const nb::object spec =
      make_spec(reinterpret_cast<PyTypeObject*>(python.spec_type), items, std::size(items));
  const nb::int_ alpha(1), beta(0);
  ShortList<PyObject*> arguments{call.out ? call.out : Py_None, alpha.ptr(), beta.ptr(),
                                 spec.ptr()};
  for (PyObject* operand : call.operands) arguments.push_back(operand);

  const LikeNumPy like_numpy;
  constexpr int kFlags = FE_OVERFLOW | FE_UNDERFLOW | FE_INVALID;
  if (std::fetestexcept(kFlags)) std::feclearexcept(kFlags);
  result =
      checked(PyObject_Vectorcall(python.call_cache, arguments.begin(), arguments.size(), nullptr));
  if (nb::isinstance<Decision>(result)) return nb::cast<Decision>(result);
  return decide_by_float_flags(call, result, std::fetestexcept(kFlags));
}

// A call that our planning refuses goes to NumPy, which raises its own exception.
Decision try_on_tilemul(const NumpyCall& call, nb::object& result) {
  try {
    return run_on_tilemul(call, result);
  } catch (const nb::python_error& error) {
    // Pass the exception's class: before Python 3.12, its value may still be the bare message.
    const nb::object kind = nb::borrow(error.type()), trace = error.traceback();
    PyObject* const frames = trace.is_valid() ? trace.ptr() : Py_None;
    if (call_python(python.is_refusal, kind, frames).ptr() != Py_True) throw;
    return error.matches(PyExc_MemoryError) ? Decision::memory : Decision::arguments;
  }
}

// An optimized einsum of three operands or more. Its steps come back here as calls of their own.
// The result is None if NumPy is to run them.
nb::object follow_path(const NumpyCall& call) {
  const nb::object optimize = frozen(call.optimize);
  if (!optimize.is_valid()) return nb::none();
  ShortList<PyObject*> arguments{call.argument, optimize.ptr(), call.out ? call.out : Py_None,
                                 call.dtype,    call.casting,   call.order};
  for (PyObject* operand : call.operands) arguments.push_back(operand);
  return vectorcall(python.follow_path, arguments.begin(), arguments.size());
}

template <class Original>
__attribute__((noinline)) PyObject* decide_and_run(NumpyFunction function, const Vectorcall& given,
                                                   Original original) {
  if (!is_on || is_inside_tilemul()) return original();
  try {
    NumpyCall call{function};
    Decision decision = read_call(given, call);
    if (decision == Decision::tilemul && !ignores_sizes) decision = decide_by_size(call);
    if (decision == Decision::tilemul && call.follows_path()) {
      if (nb::object result = follow_path(call); !result.is_none()) return result.release().ptr();
      decision = Decision::arguments;
    }
    const Int weight = decision == Decision::small ? sampler.weight() : 0;
    if (decision != Decision::small || weight) {
      const auto ours = [&](nb::object& result) { return try_on_tilemul(call, result); };
      return run_timed({int(function), call.argument, call.operands}, decision, weight, ours,
                       original)
          .release()
          .ptr();
    }
  } catch (nb::python_error& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
  return original();
}

// `original` makes the original call.
template <class Original>
PyObject* intercept(NumpyFunction function, const Vectorcall& given, Original original) {
  if (is_small_matmul(function, given) && !ignores_sizes && sampler.skips()) return original();
  return decide_and_run(function, given, original);
}

template <int Index>
PyObject* hooked_call(PyObject* self, PyObject* const* values, std::size_t count, PyObject* names) {
  return intercept(NumpyFunction(Index), {values, PyVectorcall_NARGS(count), names},
                   [&] { return hooks[Index].original(self, values, count, names); });
}

template <int... Index>
constexpr std::array<vectorcallfunc, kNumpyFunctions> hooked_calls(
    std::integer_sequence<int, Index...>) {
  return {hooked_call<Index>...};
}

using Method = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*);

PyObject* hooked_dot_method(PyObject* self, PyObject* const* values, Py_ssize_t count,
                            PyObject* names) {
  const auto original = [&] {
    return as_function<Method>(original_dot)(self, values, count, names);
  };
  const Py_ssize_t all = count + (names ? NB_TUPLE_GET_SIZE(names) : 0);
  if (all > 2) return original();
  PyObject* with_self[3] = {self};
  std::copy(values, values + all, with_self + 1);
  return intercept(NumpyFunction::dot, {with_self, count + 1, names}, original);
}

bool hook_product(int function, nb::handle object) {
  static constexpr auto kHookedCalls =
      hooked_calls(std::make_integer_sequence<int, kNumpyFunctions>());
  vectorcallfunc* const slot = vectorcall_slot(object);
  const vectorcallfunc ours = kHookedCalls.at(function);
  if (!slot || !*slot || hooks[function].slot) return false;
  object.inc_ref();
  hooks[function] = {slot, std::exchange(*slot, ours)};
  return true;
}

// A method has no such address. Python calls it through the type's table of methods.
void hook_dot_method() {
  auto* method = static_cast<PyMethodDef*>(PyType_GetSlot(&PyArray_Type, Py_tp_methods));
  for (; method->ml_name && !dot_method; ++method) {
    if (std::strcmp(method->ml_name, "dot") || method->ml_flags != (METH_FASTCALL | METH_KEYWORDS))
      continue;
    dot_method = method;
    original_dot = std::exchange(method->ml_meth, as_function<PyCFunction>(hooked_dot_method));
  }
}

void unhook_products() {
  is_on = false;  // something else may have kept the address of a hook
  for (Hook& function : hooks) {
    if (function.slot) *std::exchange(function.slot, nullptr) = function.original;
  }
  if (dot_method) std::exchange(dot_method, nullptr)->ml_meth = original_dot;
}

}  // namespace

void bind_product_hooks(nb::module_& module) {
  nb::enum_<Decision>(module, "Decision")
      .value("tilemul", Decision::tilemul)
      .value("small", Decision::small)
      .value("no_gain", Decision::no_gain)
      .value("view", Decision::view)
      .value("foreign", Decision::foreign)
      .value("type", Decision::type)
      .value("arguments", Decision::arguments)
      .value("overlap", Decision::overlap)
      .value("warning", Decision::warning)
      .value("range", Decision::range)
      .value("memory", Decision::memory)
      .value("format", Decision::format);
  module.def(
      "set_product_callbacks",
      [](nb::handle call_cache, nb::type_object spec_type, nb::handle follow_path,
         nb::handle reports_error, nb::handle is_refusal) {
        const auto kept = [](nb::handle function) { return function.inc_ref().ptr(); };
        python = {kept(call_cache), kept(spec_type), kept(follow_path), kept(reports_error),
                  kept(is_refusal)};
        is_on = true;
      },
      "call_cache"_a, "spec_type"_a, "follow_path"_a, "reports_error"_a, "is_refusal"_a);
  module.def(
      "magnitudes",
      [](nb::handle array) {
        const Magnitudes found = magnitudes_of(array);
        return nb::make_tuple(found.least, found.greatest);
      },
      "array"_a);
  module.def("hook_product", hook_product, "function"_a, "original"_a);
  module.def("hook_dot_method", hook_dot_method);
  module.def("unhook_products", unhook_products);
}

}  // namespace tilemul
