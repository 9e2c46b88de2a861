#include "call.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cmath>

#include "run/program.h"
#include "threads/pool.h"

namespace tilemul {
namespace {

using namespace nb::literals;

// Below this, giving up the GIL costs more than it lets others do.
constexpr double kBriefCycles = 3000;

Scalar scalar_of(const char* name, nb::handle value, nb::handle dtype) {
  if (PyLong_CheckExact(value.ptr())) {
    int overflow;
    const long number = PyLong_AsLongAndOverflow(value.ptr(), &overflow);
    if (number == 0 || number == 1) return number ? kOne : kZero;
  } else if (PyFloat_CheckExact(value.ptr()) && !is_integer(format_of(dtype).type)) {
    const double number = PyFloat_AS_DOUBLE(value.ptr());
    if (std::abs(number) < 1e38) return {number, 0, 0};
  }
  const nb::object parts =
      nb::module_::import_("tilemul._dtypes").attr("scalar_parts")(name, value, dtype);
  return {nb::cast<double>(parts[0]), nb::cast<double>(parts[1]), nb::cast<Int>(parts[2])};
}

bool is_main_thread() {
#ifdef __APPLE__
  return pthread_main_np() != 0;
#else
  return syscall(SYS_gettid) == getpid();
#endif
}

bool signal_raised() {
  // No other thread handles signals, and one that asks for the GIL at exit is ended in mid-task.
  if (!is_main_thread()) return false;
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool raised = PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return raised;
}

void execute(const Operation& operation, Arguments arguments) {
  nb::object workspace;
  if (operation.workspace_bytes > 0) {  // from NumPy, which asks for huge pages
    npy_intp bytes = operation.workspace_bytes + 64;
    workspace = checked(PyArray_SimpleNew(1, &bytes, NPY_UINT8));
    char* const start = PyArray_BYTES(as_array(workspace));
    arguments.workspace = start + (-reinterpret_cast<std::uintptr_t>(start) & 63);
  }
  if (operation.cycles < kBriefCycles) return operation.run(arguments);
  arguments.threads = available_threads();
  try {
    const Interrupt interrupt(signal_raised);
    // Not a destructor: a daemon thread that finds the interpreter gone is ended by unwinding.
    std::exception_ptr error;
    PyThreadState* const thread = PyEval_SaveThread();
    try {
      operation.run(arguments);
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    PyEval_RestoreThread(thread);
    if (error) std::rethrow_exception(error);
  } catch (const Interrupted&) {
    throw nb::python_error();
  }
}

using StepTuple =
    std::tuple<const Call*, std::vector<Int>, Int, nb::handle, nb::handle, std::vector<Int>>;

// The result is that of the step which writes the program's `out`, if any does.
Call make_program(int inputs, const std::vector<Int>& temporary_bytes,
                  const std::vector<StepTuple>& tuples) {
  Call program;
  std::vector<Step> steps;
  for (const auto& [call, reads, writes, alpha, beta, after] : tuples) {
    steps.push_back({call->operation, reads, writes, scalar_of("alpha", alpha, call->scalar_dtype),
                     scalar_of("beta", beta, call->scalar_dtype), after});
    if (writes == inputs) program = *call;
  }
  program.operation = std::make_shared<Program>(inputs, temporary_bytes, std::move(steps));
  return program;
}

void run_program(const Call& program, const nb::list& arrays) {
  if (arrays.size() != std::size_t(program.operation->input_count) || program.dtype.is_valid()) {
    throw nb::value_error("these are not the arrays of this program");
  }
  std::vector<char*> data;
  for (nb::handle array : arrays) data.push_back(PyArray_BYTES(as_array(array)));
  execute(*program.operation, {data.data(), nullptr});
}

}  // namespace

nb::object Call::run(PyArrayObject* const* inputs, PyArrayObject* out, nb::handle alpha,
                     nb::handle beta) const {
  Arguments arguments{};
  arguments.alpha = scalar_of("alpha", alpha, scalar_dtype);
  arguments.beta = scalar_of("beta", beta, scalar_dtype);
  if (!out && !is_zero(arguments.beta)) {
    throw nb::value_error("beta scales what out holds, so a non-zero beta needs out");
  }
  Buffer<char*, 16> data(operation->input_count);
  for (int i = 0; i < operation->input_count; ++i) data.data()[i] = PyArray_BYTES(inputs[i]);
  arguments.inputs = data.data();

  nb::object result = nb::borrow(reinterpret_cast<PyObject*>(out));
  if (!out) {
    static_assert(sizeof(npy_intp) == sizeof(Int));
    result = checked(PyArray_NewFromDescr(
        &PyArray_Type, reinterpret_cast<PyArray_Descr*>(dtype.inc_ref().ptr()), shape.size(),
        reinterpret_cast<const npy_intp*>(shape.begin()),
        reinterpret_cast<const npy_intp*>(strides.begin()), nullptr, 0, nullptr));
  }
  PyArrayObject* const array = reinterpret_cast<PyArrayObject*>(result.ptr());
  arguments.out = PyArray_BYTES(array);
  execute(*operation, arguments);
  if (out || !shape.empty() || !unwraps_scalar) return result;
  return checked(PyArray_ToScalar(arguments.out, array));
}

void bind_calls(nb::module_& module) {
  nb::class_<Call>(module, "Call")
      .def_prop_ro("shape", [](const Call& call) { return tuple_of(call.shape); })
      .def_prop_ro("strides", [](const Call& call) { return tuple_of(call.strides); })
      .def_prop_ro("dtype", [](const Call& call) { return call.dtype; })
      .def_rw("unwraps_scalar", &Call::unwraps_scalar)
      .def_prop_ro("flops", [](const Call& call) { return call.operation->flops; })
      .def_prop_ro("cycles", [](const Call& call) { return call.operation->cycles; })
      .def_prop_ro("scratch_bytes", [](const Call& call) { return call.operation->scratch_bytes; })
      .def_prop_ro("workspace_bytes",
                   [](const Call& call) { return call.operation->workspace_bytes; })
      .def("describe", [](const Call& call) { return call.operation->describe(); })
      .def("waves", [](const Call& call) {
        const auto* program = dynamic_cast<const Program*>(call.operation.get());
        return program ? program->waves() : std::vector<std::vector<Int>>{{0}};
      });
  module.def("program", make_program, "inputs"_a, "temporary_bytes"_a, "steps"_a);
  module.def("run_program", run_program, "program"_a, "arrays"_a);
  module.attr("CallCache") = make_call_cache_type();
}

}  // namespace tilemul
