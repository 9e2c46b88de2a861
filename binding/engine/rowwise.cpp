// Plans a row-wise operation, for a step of a program.
#include "ops/rowwise/rowwise.h"

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "base/refusal.h"
#include "engine/call.h"
#include "ops/rowwise/row_problem.h"

namespace tilemul {
namespace {

using namespace nb::literals;

using PyRowArray = std::tuple<nb::str, PyInts, Int>;
using PyRowInstruction = std::tuple<nb::str, Int, PyInts, double>;

DType dtype_named(std::string_view name) {
  for (int i = 0; i < kDTypes; ++i)
    if (name == name_of(DType(i))) return DType(i);
  refuse("there is no type '", name, "'");
}

// Unlike a shape, a list of arguments may have any length.
Ints integers_of(nb::handle sequence) {
  const nb::object items = checked(PySequence_Tuple(sequence.ptr()));
  Ints values;
  for (nb::handle item : nb::borrow<nb::tuple>(items)) {
    Int value = 0;
    if (!nb::try_cast(item, value)) refuse("expected an integer of at most 64 bits");
    values.push_back(value);
  }
  return values;
}

std::vector<RowArray> row_arrays(const std::vector<PyRowArray>& given) {
  std::vector<RowArray> arrays;
  arrays.reserve(given.size());
  for (const auto& [type, outer_strides, step] : given)
    arrays.push_back({dtype_named(type.c_str()), integers_of(outer_strides), step});
  return arrays;
}

// The call has no geometry for its results, which may be parts of larger buffers.
Call plan_rowwise(const PyInts& outer, const std::vector<PyRowArray>& inputs,
                  const std::vector<PyRowArray>& outputs,
                  const std::vector<PyRowInstruction>& instructions) {
  RowProblem problem{integers_of(outer), row_arrays(inputs), row_arrays(outputs), {}};
  problem.instructions.reserve(instructions.size());
  for (const auto& [name, length, arguments, value] : instructions)
    problem.instructions.push_back(
        {opcode_named(name.c_str()), length, integers_of(arguments), value});
  Call call{make_rowwise(problem), {}};
  call.result.scalar_dtype = numpy_dtype(NPY_FLOAT);
  return call;
}

}  // namespace

void bind_rowwise(nb::module_& module) {
  module.def(
      "plan_rowwise", plan_rowwise, "outer"_a, "inputs"_a, "outputs"_a, "instructions"_a,
      "An array is (type, outer strides, step), and an instruction (name, length, arguments, "
      "value). The call runs only as a step of a program that is given its `results`.");
}

}  // namespace tilemul
