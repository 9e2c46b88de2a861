#include "ops/rowwise/row_plan.h"

#include <cstdlib>

#include "microkernels/family.h"
#include "plan/cost/row_costs.h"

namespace tilemul {
namespace {

// Sets the plan's axes: without those of one row, in the order of the first output's strides, and
// merged with their neighbours where all arrays allow.
void merge_outer_axes(const RowProblem& problem, RowPlan& plan) {
  const Int inputs = Int(problem.inputs.size());
  const int count = plan.array_count;
  ShortList<const Int*, 32> walked;  // null for a table, or an array that nothing uses
  walked.resize(count), std::fill(walked.begin(), walked.end(), nullptr);
  Int longest = 1;
  for (const auto& [opcode, length, arguments, value] : problem.instructions) {
    longest = std::max(longest, length);
    if (opcode == Opcode::load || opcode == Opcode::gather)
      walked[arguments.back()] = problem.inputs[arguments.back()].outer_strides.begin();
    if (opcode == Opcode::store)
      walked[inputs + arguments[1]] = problem.outputs[arguments[1]].outer_strides.begin();
  }
  const auto stride = [&](Int array, Int axis) { return walked[array] ? walked[array][axis] : 0; };

  Ints order;
  for (int axis = problem.outer.size() - 1; axis >= 0; --axis)
    if (problem.outer[axis] > 1) order.push_back(axis);
  order.sort_by([&](Int axis) { return std::abs(stride(inputs, axis)); });
  for (Int axis : order) {
    bool merges = !plan.extents.empty();
    for (int i = 0; merges && i < count; ++i)
      merges = stride(i, axis) == plan.strides.end()[i - count] * plan.extents.back();
    if (merges) {
      plan.extents.back() *= problem.outer[axis];
      continue;
    }
    plan.extents.push_back(problem.outer[axis]);
    for (int i = 0; i < count; ++i) plan.strides.push_back(stride(i, axis));
  }
  if (plan.extents.empty()) {
    plan.extents.push_back(1);
    for (int i = 0; i < count; ++i) plan.strides.push_back(0);
  }
  for (int axis = 1; axis < plan.extents.size() && longest <= row_costs::kShortRow; ++axis) {
    const Int rows = plan.extents[plan.block_axis];
    if (rows < row_costs::kFewRows && plan.extents[axis] > rows) plan.block_axis = axis;
  }
}

class RowLowering {
 public:
  RowLowering(const RowProblem& problem, RowPlan& plan)
      : problem_(problem),
        plan_(plan),
        kernels_(*isa().rows),
        lanes_(isa().vector_bytes / 4),
        count_(Int(problem.instructions.size())),
        values_(count_) {
    for (Int extent : plan.extents) rows_ *= double(extent);
    find_uses(), find_sources(), find_homes(), assign_slots(), size_blocks();
    plan.passes.reserve(count_);
    for (Int i = 0; i < count_; ++i)
      if (values_[i].is_needed) emit(i);
  }

 private:
  struct Value {
    bool is_needed = false;
    bool is_uniform = false;  // the same for all the rows of a block, and so held once
    bool is_given = false;    // it is read where it lies, in an input or among the constants
    bool is_direct = false;   // of a store: its value is computed into the output
    Int last_use = 0;
    // It lies `part_offset` bytes into the rows of `whole`: itself, or a concatenation.
    Int whole = 0, part_offset = 0;
    // These are set for a whole. It lies in an array or among the constants, or else in a slot.
    Int base = -1, offset = 0, slot = -1;
  };
  // Scratch memory for one value at a time.
  struct Slot {
    Int row_bytes;
    bool is_uniform, is_free;
    Int offset;
  };

  const RowInstruction& at(Int index) const { return problem_.instructions[index]; }
  Int output_base(Int output) const { return Int(problem_.inputs.size()) + output; }
  Int block_stride(Int base) const {
    return plan_.strides[plan_.block_axis * plan_.array_count + base];
  }

  // A store of a half type that was loaded as such copies the bits, and so keeps those of a NaN.
  bool copies_halves(const RowInstruction& store) const {
    if (store.opcode != Opcode::store) return false;
    const RowInstruction& source = at(store.arguments[0]);
    const DType type = problem_.outputs[store.arguments[1]].type;
    return is_half(type) && source.opcode == Opcode::load &&
           problem_.inputs[source.arguments[0]].type == type;
  }
  bool sums_products(const RowInstruction& sum) const {
    if (sum.opcode != Opcode::sum) return false;
    const RowInstruction& terms = at(sum.arguments[0]);
    return terms.opcode == Opcode::multiply && at(terms.arguments[0]).length == terms.length &&
           at(terms.arguments[1]).length == terms.length;
  }
  // The values that the instruction's kernel reads.
  template <class Visit>
  void each_operand(Int index, Visit visit) const {
    if (copies_halves(at(index))) return;
    const RowInstruction& reader =
        sums_products(at(index)) ? at(at(index).arguments[0]) : at(index);
    for (int i = 0; i < reader.operand_count(); ++i) visit(reader.arguments[i]);
  }

  // A gather runs even if nothing uses it, as it checks its indices.
  void find_uses() {
    for (Int i = count_ - 1; i >= 0; --i) {
      values_[i].whole = i;
      values_[i].is_needed |= at(i).opcode == Opcode::store || at(i).opcode == Opcode::gather;
      values_[i].last_use = std::max(values_[i].last_use, i);
      if (!values_[i].is_needed) continue;
      each_operand(i, [&](Int operand) {
        values_[operand].is_needed = true;
        values_[operand].last_use = std::max(values_[operand].last_use, i);
      });
    }
  }

  void find_sources() {
    for (Int i = 0; i < count_; ++i) {
      const RowInstruction& instruction = at(i);
      Value& value = values_[i];
      if (!value.is_needed) continue;
      if (instruction.opcode == Opcode::constant) {
        value.is_uniform = value.is_given = true;
        value.base = plan_.constants_base(), value.offset = 4 * plan_.constants.size();
        plan_.constants.push_back(float(instruction.value));
      } else if (instruction.opcode == Opcode::load) {
        const Int input = instruction.arguments[0], stride = block_stride(input);
        const RowArray& array = problem_.inputs[input];
        value.is_uniform = stride == 0 && plan_.extents[plan_.block_axis] > 1;
        value.is_given = array.type == DType::float32 &&
                         (instruction.length > 1 ? array.step == 4 : stride == 0 || stride == 4);
        if (value.is_given) value.base = input;
      } else if (instruction.is_elementwise() || instruction.is_reduction()) {
        value.is_uniform = true;
        each_operand(i, [&](Int operand) { value.is_uniform &= values_[operand].is_uniform; });
      }
    }
  }

  // Whether the output can hold a value for later instructions: nothing else writes its elements.
  bool can_hold_value(Int output) const {
    const RowArray& array = problem_.outputs[output];
    if (array.type != DType::float32 || array.step != 4) return false;
    for (int axis = 0; axis < problem_.outer.size(); ++axis)
      if (problem_.outer[axis] > 1 && array.outer_strides[axis] == 0) return false;
    return stores_[output] == 1;
  }

  // Has values computed straight into the output or the concatenation that takes them.
  void find_homes() {
    stores_.resize(Int(problem_.outputs.size())), std::fill(stores_.begin(), stores_.end(), 0);
    for (const RowInstruction& instruction : problem_.instructions)
      if (instruction.opcode == Opcode::store) ++stores_[instruction.arguments[1]];
    const auto is_movable = [&](Int index) {
      const Value& value = values_[index];
      return at(index).length > 1 && !value.is_uniform && value.base < 0 && value.whole == index;
    };
    for (Int i = count_ - 1; i >= 0; --i) {
      const Ints& arguments = at(i).arguments;
      if (at(i).opcode == Opcode::store) {
        values_[i].is_direct = is_movable(arguments[0]) && can_hold_value(arguments[1]);
        if (values_[i].is_direct) values_[arguments[0]].base = output_base(arguments[1]);
      } else if (at(i).opcode == Opcode::concatenate && values_[i].is_needed) {
        Int offset = values_[i].part_offset;
        Value& whole = values_[values_[i].whole];
        for (Int part : arguments) {
          if (is_movable(part)) {
            values_[part].whole = values_[i].whole, values_[part].part_offset = offset;
            whole.last_use = std::max(whole.last_use, values_[part].last_use);
          }
          offset += 4 * at(part).length;
        }
      }
    }
  }

  // Rows that are shorter than a vector are not padded, so that a pass can join them.
  Int take_slot(Int length, bool is_uniform) {
    const Int row_bytes = 4 * (length < lanes_ ? length : round_up(length, lanes_));
    for (Slot& slot : slots_) {
      if (!slot.is_free || slot.row_bytes != row_bytes || slot.is_uniform != is_uniform) continue;
      slot.is_free = false;
      return &slot - slots_.begin();
    }
    slots_.push_back({row_bytes, is_uniform, false, 0});
    return slots_.size() - 1;
  }

  void assign_slots() {
    for (Int i = 0; i < count_; ++i) {
      if (!values_[i].is_needed) continue;
      const auto dies_here = [&](const Value& whole) {
        return whole.slot >= 0 && whole.last_use == i;
      };
      const auto release = [&](Int index) {
        const Value& whole = values_[values_[index].whole];
        if (dies_here(whole) && whole.slot != values_[i].slot) slots_[whole.slot].is_free = true;
      };
      Value& whole = values_[values_[i].whole];
      if (at(i).is_elementwise() && values_[i].whole == i && whole.base < 0) {
        for (Int operand : at(i).arguments) {  // overwrite one that is not needed again
          if (dies_here(values_[operand]) && at(operand).length == at(i).length &&
              values_[operand].is_uniform == whole.is_uniform)
            whole.slot = values_[operand].slot;
        }
      }
      if (at(i).opcode != Opcode::store && whole.base < 0 && whole.slot < 0)
        whole.slot = take_slot(at(values_[i].whole).length, whole.is_uniform);
      each_operand(i, release);
      if (dies_here(whole)) slots_[whole.slot].is_free = true;
    }
  }

  void size_blocks() {
    Int row_bytes = 1;
    for (const Slot& slot : slots_) row_bytes += slot.is_uniform ? 0 : slot.row_bytes;
    for (Int i = 0; i < count_; ++i)
      if (values_[i].base >= 0 && !values_[i].is_uniform) row_bytes += 4 * at(i).length;
    const Int most =
        std::clamp<Int>(row_costs::kBlockBytes / row_bytes, 1, row_costs::kMaxBlockRows);
    const Int extent = plan_.extents[plan_.block_axis];
    plan_.block_rows = ceil_div(extent, ceil_div(extent, most));
    for (Slot& slot : slots_) {
      slot.offset = plan_.scratch_bytes;
      plan_.scratch_bytes +=
          round_up(slot.row_bytes * (slot.is_uniform ? 1 : plan_.block_rows), 64);
    }
  }

  RowOperand place_of(Int index) const {
    const Value &value = values_[index], &whole = values_[value.whole];
    const Int step = at(index).length > 1 ? 4 : 0;
    if (whole.base == plan_.constants_base()) return {whole.base, whole.offset, 0, 0};
    if (whole.base >= 0) return {whole.base, value.part_offset, block_stride(whole.base), step};
    const Slot& slot = slots_[whole.slot];
    return {plan_.scratch_base(), slot.offset + value.part_offset,
            slot.is_uniform ? 0 : slot.row_bytes, step};
  }
  RowOperand input_read_by(const RowInstruction& load) const {
    const Int input = load.arguments[0];
    return {input, 0, block_stride(input), load.length > 1 ? problem_.inputs[input].step : 0};
  }

  // Adds a pass for instruction `index`, with `inputs` of the operands in `args`.
  RowPass& add_pass(Int index, RowKernel kernel, RowArgs args, int inputs, Int length) {
    using Over = RowPass::Over;
    const Opcode opcode = at(index).opcode;
    const auto each = [&](auto visit) {
      visit(args.out);
      for (int i = 0; i < inputs; ++i) visit(args.in[i]);
    };
    Over over = Over::each_row;
    if (opcode == Opcode::gather) {
      over = Over::gathered_rows;
    } else if (values_[index].is_uniform) {
      over = Over::first_row;
    } else if (!at(index).is_reduction()) {
      bool joins = true;
      each([&](RowOperand& operand) {
        if (length == 1) operand.step = operand.stride;
        joins &= operand.stride == length * operand.step;
      });
      if (joins) over = Over::joined_rows;
    }

    using namespace row_costs;
    double row = per_vector(opcode, lanes_) * double(length) / double(lanes_);
    if (over != Over::joined_rows) row += at(index).is_reduction() ? kPerReducedRow : kPerRow;
    each([&](const RowOperand& operand) {
      if (std::abs(operand.step) > 4 || operand.step < 0)
        row += kPerStridedElement * double(length);
    });
    const double blocks = rows_ / double(plan_.block_rows);
    plan_.cycles += blocks * kPerPass + (over == Over::first_row ? blocks : rows_) * row;
    return plan_.passes.emplace_back(RowPass{kernel, args, length, over});
  }

  void count_traffic(const RowArray& array, Int length) {
    plan_.cycles += rows_ * double(length * size_of(array.type)) * row_costs::kPerArrayByte;
  }

  void emit_store(Int index) {
    const RowInstruction& store = at(index);
    const RowArray& array = problem_.outputs[store.arguments[1]];
    count_traffic(array, store.length);
    if (values_[index].is_direct) return;
    const Int base = output_base(store.arguments[1]), source = store.arguments[0];
    const RowOperand out{base, 0, block_stride(base), array.step};
    if (copies_halves(store)) {
      add_pass(index, kernels_.copy_halves, {out, {input_read_by(at(source))}}, 1, store.length);
    } else {
      add_pass(index, kernels_.store[int(array.type)], {out, {place_of(source)}}, 1, store.length);
    }
  }

  void emit_concatenation(Int index) {
    RowOperand out = place_of(index);
    for (Int part : at(index).arguments) {
      const RowOperand in = place_of(part);
      if (values_[part].whole != values_[index].whole || in.offset != out.offset)
        add_pass(index, kernels_.load[int(DType::float32)], {out, {in}}, 1, at(part).length);
      out.offset += 4 * at(part).length;
    }
  }

  void emit(Int index) {
    const auto& [opcode, length, arguments, number] = at(index);
    if (opcode == Opcode::constant) return;
    if (opcode == Opcode::store) return emit_store(index);
    if (opcode == Opcode::concatenate) return emit_concatenation(index);
    RowArgs args{place_of(index), {}};
    if (opcode == Opcode::load || opcode == Opcode::gather) {
      const RowArray& array = problem_.inputs[arguments[0]];
      if (!values_[index].is_uniform) count_traffic(array, length);
      if (values_[index].is_given) return;
      args.in[0] = input_read_by(at(index));
      RowPass& pass = add_pass(index, kernels_.load[int(array.type)], args, 1, length);
      if (opcode == Opcode::load) return;
      pass.args.in[0].stride = array.outer_strides[0];
      pass.args.in[1] = {arguments[1], 0, block_stride(arguments[1]), 0};
      pass.index_type = problem_.inputs[arguments[1]].type, pass.table_rows = Int(number);
      return;
    }
    int inputs = 0;
    each_operand(index, [&](Int operand) { args.in[inputs++] = place_of(operand); });
    if (at(index).is_elementwise()) {
      add_pass(index, kernels_.elementwise[int(opcode)], args, inputs, length);
    } else {
      const RowKernel sum = inputs == 2 ? kernels_.sum_of_products : kernels_.sum;
      add_pass(index, opcode == Opcode::sum ? sum : kernels_.max, args, inputs,
               at(arguments[0]).length);
    }
  }

  const RowProblem& problem_;
  RowPlan& plan_;
  const RowKernels& kernels_;
  const Int lanes_, count_;
  double rows_ = 1;
  std::vector<Value> values_;
  ShortList<Slot> slots_;
  Ints stores_;  // how many each output has
};

}  // namespace

RowPlan::RowPlan(const RowProblem& problem)
    : array_count(int(problem.inputs.size() + problem.outputs.size())) {
  problem.check();
  merge_outer_axes(problem, *this);
  RowLowering(problem, *this);
}

}  // namespace tilemul
