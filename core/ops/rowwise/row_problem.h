// A row-wise computation: a list of instructions in SSA form, which run on each row in float32.
#pragma once

#include <string_view>
#include <vector>

#include "base/short_list.h"
#include "microkernels/rows/args.h"

namespace tilemul {

constexpr int kMaxOuterRank = 8;
constexpr Int kMaxRowLength = 65536;

// In bytes; 0 broadcasts. The table of a `gather` has one outer stride, between its own rows.
struct RowArray {
  DType type;
  Ints outer_strides;
  Int step;  // between the elements of a row
};

// Instruction i defines value i: `length` numbers for each row. An operand of length 1 is broadcast
// along the row, except by `concatenate` and the reductions. Arguments are earlier values, but for:
//   load      (input)
//   gather    (table input, index input); `value` is the number of rows of the table
//   store     (value, output); it defines no value
//   constant  (); the number is `value`
struct RowInstruction {
  Opcode opcode;
  Int length;
  Ints arguments;
  double value = 0;

  // How many of the first arguments are values.
  int operand_count() const {
    if (opcode == Opcode::store) return 1;
    return opcode == Opcode::load || opcode == Opcode::gather ? 0 : arguments.size();
  }
  bool is_elementwise() const { return opcode <= Opcode::where; }
  bool is_reduction() const { return opcode == Opcode::sum || opcode == Opcode::max; }
};

// No element of an output may lie in an input, or in another output.
struct RowProblem {
  Ints outer;  // the shape of the rows
  std::vector<RowArray> inputs, outputs;
  std::vector<RowInstruction> instructions;

  // Throws std::invalid_argument unless it is well formed.
  void check() const;
};

const char* name_of(Opcode opcode);
Opcode opcode_named(std::string_view name);

}  // namespace tilemul
