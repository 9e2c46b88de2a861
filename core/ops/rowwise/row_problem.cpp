#include "ops/rowwise/row_problem.h"

#include <cmath>

#include "base/refusal.h"

namespace tilemul {
namespace {

constexpr std::string_view kOpcodeNames[kOpcodes] = {"negate",
                                                     "abs",
                                                     "exp",
                                                     "log",
                                                     "sqrt",
                                                     "rsqrt",
                                                     "tanh",
                                                     "sigmoid",
                                                     "erf",
                                                     "sin",
                                                     "cos",
                                                     "relu",
                                                     "gelu",
                                                     "gelu_tanh",
                                                     "silu",
                                                     "round_float16",
                                                     "round_bfloat16",
                                                     "add",
                                                     "subtract",
                                                     "multiply",
                                                     "divide",
                                                     "maximum",
                                                     "minimum",
                                                     "less",
                                                     "less_equal",
                                                     "equal",
                                                     "not_equal",
                                                     "where",
                                                     "sum",
                                                     "max",
                                                     "load",
                                                     "gather",
                                                     "store",
                                                     "constant",
                                                     "concatenate"};

// Of rows, and of the bytes along an axis. Sums of a few such numbers cannot overflow.
constexpr double kMaxRowSpan = 0x1p56;

bool is_index_type(DType type) { return type == DType::int32 || type == DType::int64; }
bool is_stored_type(DType type) {
  return type == DType::float32 || is_half(type) || type == DType::boolean;
}

// -1 for any number but 0.
int argument_count(Opcode opcode) {
  if (opcode == Opcode::concatenate) return -1;
  if (opcode == Opcode::constant) return 0;
  if (opcode == Opcode::where) return 3;
  const bool is_binary = opcode >= Opcode::add && opcode < Opcode::where;
  return is_binary || opcode == Opcode::gather || opcode == Opcode::store ? 2 : 1;
}

void check_instruction(const RowProblem& problem, Int index) {
  const RowInstruction& instruction = problem.instructions[index];
  const auto& [opcode, length, arguments, value] = instruction;
  const auto require = [&](bool holds, const char* complaint) {
    if (!holds) refuse("instruction ", index, " (", name_of(instruction.opcode), ") ", complaint);
  };
  const auto array = [&](const std::vector<RowArray>& arrays, Int number, const Ints& outer,
                         Int row_length) {
    require(number >= 0 && number < Int(arrays.size()), "names an array that does not exist");
    const RowArray& found = arrays[number];
    require(found.outer_strides.size() == outer.size(), "has the wrong number of outer strides");
    double span = std::abs(double(found.step)) * double(row_length);
    for (int i = 0; i < outer.size(); ++i)
      span += std::abs(double(found.outer_strides[i])) * double(outer[i]);
    require(span <= kMaxRowSpan, "has strides that span too much memory");
    return found.type;
  };
  const auto require_loadable = [&](DType type) {
    require(is_stored_type(type) || is_index_type(type), "cannot read its array's type");
  };

  require(length >= 1 && length <= kMaxRowLength, "must have a length from 1 to 65536");
  const int count = argument_count(opcode);
  require(count < 0 ? !arguments.empty() : arguments.size() == count,
          "has the wrong number of arguments");
  Int joined_length = 0;
  for (int i = 0; i < instruction.operand_count(); ++i) {
    require(arguments[i] >= 0 && arguments[i] < index, "must take earlier values");
    const RowInstruction& operand = problem.instructions[arguments[i]];
    require(operand.opcode != Opcode::store, "takes a store, which has no value");
    if (instruction.is_elementwise() || opcode == Opcode::store)
      require(operand.length == 1 || operand.length == length, "has an operand of another length");
    joined_length += operand.length;
  }
  if (instruction.is_reduction() || opcode == Opcode::constant) {
    require(length == 1, "must have the length 1");
  } else if (opcode == Opcode::concatenate) {
    require(length == joined_length, "must be as long as its operands together");
  } else if (opcode == Opcode::load) {
    require_loadable(array(problem.inputs, arguments[0], problem.outer, length));
  } else if (opcode == Opcode::store) {
    require(is_stored_type(array(problem.outputs, arguments[1], problem.outer, length)),
            "cannot write its array's type");
  } else if (opcode == Opcode::gather) {
    require(value >= 0 && value <= kMaxRowSpan && value == std::floor(value),
            "needs the number of rows of its table");
    require_loadable(array(problem.inputs, arguments[0], {Int(value)}, length));
    require(is_index_type(array(problem.inputs, arguments[1], problem.outer, 1)),
            "needs indices of int32 or int64");
  }
}

}  // namespace

void RowProblem::check() const {
  if (outer.size() > kMaxOuterRank) refuse("rows can have at most ", kMaxOuterRank, " outer axes");
  double rows = 1;
  for (Int extent : outer) {
    rows *= double(extent);
    if (extent < 1 || rows > kMaxRowSpan) refuse("rows cannot have the shape ", outer);
  }
  if (outputs.empty()) refuse("a row-wise operation needs an output");
  for (Int i = 0; i < Int(instructions.size()); ++i) check_instruction(*this, i);
}

const char* name_of(Opcode opcode) { return kOpcodeNames[int(opcode)].data(); }

Opcode opcode_named(std::string_view name) {
  const auto found = std::find(std::begin(kOpcodeNames), std::end(kOpcodeNames), name);
  if (found == std::end(kOpcodeNames)) refuse("there is no instruction '", name, "'");
  return Opcode(found - kOpcodeNames);
}

}  // namespace tilemul
