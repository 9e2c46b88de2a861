// Plans block-sparse products.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include "engine/call.h"
#include "engine/patterns.h"
#include "ops/rowwise/rowwise.h"
#include "ops/sddmm/sddmm.h"
#include "ops/spgemm/spgemm.h"
#include "ops/spmm/spmm.h"

namespace tilemul {
namespace {

using namespace nb::literals;

// `arrays` has the pattern's rows, lengths and columns.
void make_index(Index* self, const nb::tuple& arrays, nb::handle order, Sizes block, Sizes shape) {
  const Side rows{shape.first, block.first}, columns{shape.second, block.second};
  NarrowPattern pattern{read_narrow(arrays[0]), read_narrow(arrays[1]), read_narrow(arrays[2])};
  new (self)
      Index{std::make_shared<BlockIndex>(rows, columns, std::move(pattern), read_narrow(order))};
}

Ints values_shape(const BlockIndex& index) {
  return {index.count(), index.side(0).block, index.side(1).block};
}

// `values` is an array, or anything else with its shape, strides and dtype; so are those below.
Format read_values(const BlockIndex& index, nb::handle values, Int (&strides)[3]) {
  if (!(shape_of(values) == values_shape(index))) {
    throw nb::value_error("values must have the shape (nblocks, block rows, block columns)");
  }
  std::copy_n(strides_of(values).begin(), 3, strides);
  return element_of(values);
}

Gates read_gates(const BlockIndex& index, const PyStrided& gate) {
  if (gate.is_none()) return {};
  const Format format = element_of(gate);
  const DType type = format.type;
  if (!(shape_of(gate) == Ints{index.count()}) || format.byte_swapped ||
      (type != DType::float32 && type != DType::float64)) {
    throw nb::value_error("gate must have one float32 or float64 number for each block");
  }
  return {true, type == DType::float32, strides_of(gate)[0]};
}

Call spmm_call(const Index& self, bool transposed, bool conj, const PyStrided& values,
               const PyStrided& x, int axis, const PyStrided& out, const PyDType& dtype,
               const PyStrided& gate, const PyStrided& bias,
               std::optional<std::vector<Element>> stored_zeros) {
  SpmmProblem problem;
  problem.transposed = transposed, problem.axis = axis;
  problem.gates = read_gates(*self.index, gate);
  problem.x_shape = shape_of(x), problem.x_strides = strides_of(x);
  problem.out_strides = strides_of(out);
  Types& types = problem.types;
  types.result = format_of(dtype).type, types.conj[A] = conj;
  types.format[A] =
      as_operand_of(types.result, read_values(*self.index, values, problem.value_strides));
  types.format[B] = as_operand_of(types.result, element_of(x));
  types.format[C] = element_of(out);
  if (!bias.is_none()) {
    if (!(shape_of(bias) == Ints{self.index->side(transposed).size})) {
      throw nb::value_error("the bias must have one number for each output feature");
    }
    types.post_ops = PostOps(element_of(bias).type, Activation::none);
    problem.bias_stride = strides_of(bias)[0];
  }
  return {stored_zeros ? make_padded_spmm(self.index, problem, std::move(*stored_zeros))
                       : make_spmm(self.index, problem),
          result_like(out, dtype)};
}

Call sddmm_call(const Index& self, const nb::tuple& operands, const PyStrided& out,
                const PyDType& dtype, const PyStrided& gate) {
  SddmmProblem problem;
  problem.format = read_values(*self.index, out, problem.value_strides);
  problem.result = format_of(dtype).type, problem.gates = read_gates(*self.index, gate);
  problem.clears_overhang = true;
  for (std::size_t i = 0; i + 1 < operands.size(); i += 2) {
    SddmmTerm& term = problem.terms.emplace_back();
    for (int operand : {A, B}) {
      const nb::object matrix = operands[i + operand];
      std::copy_n(strides_of(matrix).begin(), 2, term.strides[operand]);
      term.formats[operand] = as_operand_of(problem.result, element_of(matrix));
      term.depth = shape_of(matrix)[1 - operand];
    }
  }
  return {make_sddmm(self.index, problem), result_like(out, dtype)};
}

Call spgemm_call(const Index& self, const nb::tuple& factors, const nb::tuple& operands,
                 const PyStrided& out, const PyDType& dtype, bool has_all_blocks) {
  SpgemmProblem problem;
  problem.has_all_blocks = has_all_blocks;
  Types& types = problem.types;
  types.result = format_of(dtype).type;
  types.format[C] = read_values(*self.index, out, problem.value_strides[C]);
  for (int operand : {A, B}) {
    const SparseFactor& factor = problem.factors[operand] = read_factor(factors[operand]);
    types.format[operand] = as_operand_of(
        types.result,
        read_values(*factor.index, operands[operand], problem.value_strides[operand]));
    types.conj[operand] = nb::cast<bool>(factors[operand].attr("conjugated")) &&
                          is_complex(types.format[operand].type);
  }
  return {make_spgemm(self.index, problem), result_like(out, dtype)};
}

Call plan_norms(const PyStrided& x, Int block, bool l2, const PyStrided& out) {
  const Ints shape = shape_of(x), strides = strides_of(x);
  if (shape.size() != 3) throw nb::value_error("block norms take an array of three axes");
  return {make_block_norms(element_of(x), shape.begin(), strides.begin(), block, l2),
          result_like(out, out.attr("dtype"))};
}

}  // namespace

void bind_sparse(nb::module_& module) {
  nb::class_<Index>(module, "BlockIndex")
      .def("__init__", make_index, "pattern"_a, "order"_a, "block"_a, "shape"_a)
      .def("plan_spgemm", spgemm_call, "factors"_a, "operands"_a, "out"_a, "dtype"_a,
           "has_all_blocks"_a)
      .def("plan_spmm", spmm_call, "transposed"_a, "conj"_a, "values"_a, "x"_a, "axis"_a, "out"_a,
           "dtype"_a, "gate"_a.none(), "bias"_a.none(), "stored_zeros"_a.none())
      .def_prop_ro("shape",
                   [](const Index& self) {
                     return tuple_of({self.index->side(0).size, self.index->side(1).size});
                   })
      .def_prop_ro("values_shape",
                   [](const Index& self) { return tuple_of(values_shape(*self.index)); })
      .def("plan_sddmm", sddmm_call, "operands"_a, "out"_a, "dtype"_a, "gate"_a.none());
  module.def("plan_norms", plan_norms, "x"_a, "block"_a, "l2"_a, "out"_a);
}

}  // namespace tilemul
