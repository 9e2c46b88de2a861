#include "engine/call.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <optional>

#include "engine/aligned_arrays.h"
#include "platform/threads.h"

namespace tilemul {
namespace {

using namespace nb::literals;

// An alpha or beta that is an ordinary number, well within the type's range. Anything else gives
// nothing, and `scalar_parts` in Python then converts it or raises.
std::optional<Scalar> plain_scalar(PyObject* value, nb::handle dtype) {
  if (PyLong_Check(value)) {
    int overflow;
    const Int number = PyLong_AsLongLongAndOverflow(value, &overflow);
    const Scalar scalar{static_cast<double>(number), 0, number};
    if (number == 0 || number == 1) return scalar;
    const DType type = format_of(dtype).type;
    const int bits = std::min(8 * size_of(type) - is_signed(type), 63);
    const bool fits =
        (number >= 0 || is_signed(type)) && (number < 0 ? ~number : number) >> bits == 0;
    if (!overflow && (fits || !is_integer(type))) return scalar;
  } else if (PyFloat_Check(value) || PyComplex_Check(value)) {
    const Scalar number{PyComplex_RealAsDouble(value), PyComplex_ImagAsDouble(value), 0};
    const DType type = format_of(dtype).type;
    const bool fits = std::abs(number.real) + std::abs(number.imag) < 1e38;
    if (fits && !is_integer(type) && (number.imag == 0 || is_complex(type))) return number;
  } else if (PyArray_IsScalar(value, Number)) {
    const nb::object item = nb::handle(value).attr("item")();
    if (!PyArray_IsScalar(item.ptr(), Generic)) return plain_scalar(item.ptr(), dtype);
  }
  return std::nullopt;
}

Scalar scalar_of(const char* name, nb::handle value, nb::handle dtype) {
  if (const std::optional<Scalar> scalar = plain_scalar(value.ptr(), dtype)) return *scalar;
  static Rule rule("tilemul._rules._types", "scalar_parts");
  const nb::object parts = rule(name, value, dtype);
  return {nb::cast<double>(parts[0]), nb::cast<double>(parts[1]), nb::cast<Int>(parts[2])};
}

thread_local bool defers_signals = false;

bool signal_raised() {
  // Only Python's main thread runs signal handlers. Another must not even ask for the GIL: while
  // the interpreter exits, that would end the thread in the middle of a task.
  if (defers_signals || !is_main_thread()) return false;
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool raised = PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return raised;
}

// Everything but the outputs. `data` gets the inputs' addresses.
Arguments arguments_of(const Passed& passed, const Result& result, char** data) {
  static PyObject *const one = PyLong_FromLong(1), *const zero = PyLong_FromLong(0);
  Arguments arguments{data, nullptr};
  if (!passed.alpha.is(one))
    arguments.alpha = scalar_of("alpha", passed.alpha, result.scalar_dtype);
  if (!passed.beta.is(zero)) arguments.beta = scalar_of("beta", passed.beta, result.scalar_dtype);
  if (!passed.out && !is_zero(arguments.beta)) {
    throw nb::value_error("beta scales what out holds, so a non-zero beta needs out");
  }
  for (std::size_t i = 0; i < passed.count; ++i) data[i] = passed.inputs[i].data;
  return arguments;
}

void make_step(CallStep* step, const Call& call, std::vector<Int> reads, Int writes,
               nb::handle alpha, nb::handle beta, std::vector<Int> offsets,
               std::vector<Int> extra_writes, std::vector<Int> after) {
  const nb::handle dtype = call.result.scalar_dtype;
  CallStep made{{call.operation, std::move(reads), writes}, nb::find(call)};
  made.alpha = scalar_of("alpha", alpha, dtype), made.beta = scalar_of("beta", beta, dtype);
  made.offsets = std::move(offsets), made.extra_writes = std::move(extra_writes);
  made.after = std::move(after);
  new (step) CallStep(std::move(made));
}

// Gives each of the program's results the geometry that the step which writes it gives it.
void take_results_from_steps(Call& program, const std::vector<const CallStep*>& steps) {
  const Operation& operation = *program.operation;
  for (const CallStep* step : steps) {
    const Call& call = *nb::inst_ptr<Call>(step->call);
    for (std::size_t i = 0; i <= step->extra_writes.size(); ++i) {
      const Int output = step->buffer(step->reads.size() + i) - operation.input_count;
      if (output < 0 || output > operation.extra_output_count) continue;
      if (!call.result.dtype.is_valid())
        throw nb::value_error("a step does not know its result, so the program needs `results`");
      (output ? program.extra_results[output - 1] : program.result) =
          i ? call.extra_results.at(i - 1) : call.result;
    }
  }
  for (const Result& result : program.extra_results) {
    if (!result.dtype.is_valid() || !program.result.dtype.is_valid())
      throw nb::value_error("no step writes one of the program's results");
  }
}

Call make_program(int inputs, const std::vector<Int>& temporary_bytes,
                  const std::vector<const CallStep*>& steps, int extra_outputs,
                  const std::optional<std::vector<PyStrided>>& results) {
  std::vector<Step> plain;
  plain.reserve(steps.size());
  for (const Step* step : steps) {
    if (!step) throw nb::type_error("a step is None");
    plain.push_back(*step);
  }
  Call program{std::make_shared<Program>(inputs, temporary_bytes, std::move(plain), extra_outputs),
               {}};
  program.extra_results.resize(extra_outputs);
  if (!results) {
    take_results_from_steps(program, steps);
    return program;
  }
  if (results->size() != std::size_t(extra_outputs) + 1)
    throw nb::value_error("results must have an entry for each of the program's outputs");
  for (int i = 0; i <= extra_outputs; ++i) {
    const PyStrided& geometry = (*results)[i];
    (i ? program.extra_results[i - 1] : program.result) =
        result_like(geometry, geometry.attr("dtype"));
  }
  return program;
}

// For a recorded graph, which has no result: its steps write into the arrays.
void run_program(const Call& program, const nb::list& arrays) {
  if (arrays.size() != std::size_t(program.operation->input_count) ||
      program.result.dtype.is_valid()) {
    throw nb::value_error("these are not the arrays of this program");
  }
  std::vector<char*> data;
  for (nb::handle array : arrays) data.push_back(PyArray_BYTES(as_array(array)));
  execute(*program.operation, {data.data(), nullptr});
}

}  // namespace

void defer_signals(bool defers) { defers_signals = defers; }

void without_gil(const std::function<void()>& work) {
  try {
    const Interrupt interrupt(signal_raised);
    std::exception_ptr error;
    PyThreadState* const thread = PyEval_SaveThread();
    try {
      work();
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    or_sleep_at_exit([&] { PyEval_RestoreThread(thread); });
    if (error) std::rethrow_exception(error);
  } catch (const Interrupted&) {
    throw nb::python_error();
  }
}

void execute(const Operation& operation, Arguments arguments) {
  nb::object workspace;
  if (operation.workspace_bytes > 0) {  // from NumPy, which asks for huge pages
    workspace = new_array(numpy_dtype(NPY_UINT8), {operation.workspace_bytes + 64}, nullptr);
    char* const start = PyArray_BYTES(as_array(workspace));
    arguments.workspace = start + (-reinterpret_cast<std::uintptr_t>(start) & 63);
  }
  compute(operation.cycles, [&](int threads) {
    arguments.threads = threads;
    operation.run(arguments);
  });
}

nb::object run(const Operation& operation, const Result& result, const Passed& passed) {
  Buffer<char*, 16> data(passed.count);
  Arguments arguments = arguments_of(passed, result, data.data());
  if (passed.out) {
    arguments.out = passed.out->data;
    execute(operation, arguments);
    return nb::borrow(passed.out->object);
  }
  nb::object fresh = passed.front_end.allocate(result, arguments.out);
  execute(operation, arguments);
  return passed.front_end.deliver(std::move(fresh), result);
}

nb::object run_with_extra_results(const Call& call, const Passed& passed) {
  if (passed.out) throw nb::value_error("a call with several results takes no out");
  const std::size_t count = 1 + call.extra_results.size();
  const auto result = [&](std::size_t i) -> const Result& {
    return i ? call.extra_results[i - 1] : call.result;
  };
  Buffer<char*, 16> data(passed.count + count);
  Arguments arguments = arguments_of(passed, call.result, data.data());
  char** const outputs = data.data() + passed.count;
  Buffer<nb::object, 4> fresh(count);
  for (std::size_t i = 0; i < count; ++i)
    fresh[i] = passed.front_end.allocate(result(i), outputs[i]);
  arguments.out = outputs[0], arguments.extra_outputs = outputs + 1;
  execute(*call.operation, arguments);
  nb::object results = checked(PyTuple_New(count));
  for (std::size_t i = 0; i < count; ++i) {
    nb::object delivered = passed.front_end.deliver(std::move(fresh[i]), result(i));
    NB_TUPLE_SET_ITEM(results.ptr(), i, delivered.release().ptr());
  }
  return results;
}

Result in_c_order(const Ints& shape, const nb::object& dtype, DType type) {
  Result result{shape, {}, dtype, type, dtype};
  Ints order;
  for (int i = 0; i < shape.size(); ++i) order.push_back(i);
  lay_out(shape, order, type, result.strides);
  return result;
}

Result result_like(nb::handle geometry, nb::handle scalar_dtype) {
  const nb::object dtype = geometry.attr("dtype");
  return {shape_of(geometry), strides_of(geometry), dtype, format_of(dtype).type,
          nb::borrow(scalar_dtype)};
}

void bind_calls(nb::module_& module) {
  nb::class_<Call>(module, "Call")
      .def_prop_ro("shape", [](const Call& call) { return tuple_of(call.result.shape); })
      .def_prop_ro("strides", [](const Call& call) { return tuple_of(call.result.strides); })
      .def_prop_ro("dtype", [](const Call& call) { return PyDType(call.result.dtype); })
      .def_rw("replanner", &Call::replanner)
      .def_prop_ro("flops", [](const Call& call) { return call.operation->flops; })
      .def_prop_ro("cycles", [](const Call& call) { return call.operation->cycles; })
      .def_prop_ro("scratch_bytes", [](const Call& call) { return call.operation->scratch_bytes; })
      .def_prop_ro("workspace_bytes",
                   [](const Call& call) { return call.operation->workspace_bytes; })
      .def("describe", [](const Call& call) { return call.operation->describe(); })
      .def("waves", [](const Call& call) {
        std::vector<std::vector<Int>> waves;
        if (const auto* program = dynamic_cast<const Program*>(call.operation.get())) {
          for (const Program::Wave& wave : program->waves()) waves.push_back(wave.steps);
        }
        return waves;
      });
  nb::class_<CallStep>(module, "Step")
      .def("__init__", make_step, "call"_a, "reads"_a, "writes"_a, "alpha"_a.none() = 1,
           "beta"_a.none() = 0, "offsets"_a = nb::tuple(), "extra_writes"_a = nb::tuple(),
           "after"_a = nb::tuple())
      .def_ro("after", &CallStep::after);
  module.def(
      "program", make_program, "inputs"_a, "temporary_bytes"_a, "steps"_a, "extra_outputs"_a = 0,
      "results"_a = nb::none(),
      "`results` says what to allocate for each output, in place of the steps that write them.");
  module.def("run_program", run_program, "program"_a, "arrays"_a);
}

}  // namespace tilemul
