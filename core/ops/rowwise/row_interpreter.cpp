// Runs the passes of a row-wise plan over one block of rows after another.
#include <cstring>
#include <stdexcept>

#include "base/refusal.h"
#include "ops/rowwise/row_plan.h"
#include "ops/rowwise/rowwise.h"
#include "threads/scratch.h"
#include "threads/work.h"

namespace tilemul {
namespace {

template <class Integer>
Int index_at(const char* from) {
  Integer index;
  std::memcpy(&index, from, sizeof index);
  return index;
}

void gather_rows(const RowPass& pass, char* const* bases, Int rows) {
  RowArgs args = pass.args;
  const char* indices = bases[args.in[1].base];
  for (; rows > 0; --rows, indices += args.in[1].stride, args.out.offset += args.out.stride) {
    const Int index = pass.index_type == DType::int64 ? index_at<std::int64_t>(indices)
                                                      : index_at<std::int32_t>(indices);
    if (index < 0 || index >= pass.table_rows) {
      throw std::out_of_range("index " + std::to_string(index) +
                              " is out of range for a table of " + std::to_string(pass.table_rows) +
                              " rows");
    }
    args.in[0].offset = index * args.in[0].stride;
    pass.kernel(args, bases, 1, pass.length);
  }
}

class RowInterpreter : public Operation {
 public:
  explicit RowInterpreter(const RowProblem& problem) : plan_(problem), blocks_(plan_.extents) {
    blocks_[plan_.block_axis] = ceil_div(blocks_[plan_.block_axis], plan_.block_rows);
    for (Int count : blocks_) block_count_ *= count;
    input_count = int(problem.inputs.size());
    extra_output_count = int(problem.outputs.size()) - 1;
    cycles = plan_.cycles;
    scratch_bytes = plan_.scratch_bytes;
    table_bytes = sizeof(RowInterpreter) + plan_.passes.capacity() * sizeof(RowPass) +
                  plan_.strides.heap_bytes() + plan_.constants.heap_bytes();
  }

  void run(const Arguments& arguments) const override {
    if (!is_one(arguments.alpha) || !is_zero(arguments.beta))
      refuse("a row-wise operation takes no alpha or beta");
    if (cycles < kCyclesWorthATask) {  // setting up a job would show
      const Scratch scratch(scratch_bytes);
      Worker worker{scratch.data(), true, nullptr, true, 0};
      return run_blocks(arguments, 0, block_count_, worker);
    }
    Work{block_count_, cycles}.share(
        arguments.threads, scratch_bytes,
        [&](Int first, Int end, Worker& worker) { run_blocks(arguments, first, end, worker); });
  }

  std::string describe() const override {
    return std::to_string(plan_.passes.size()) + " passes over blocks of " +
           std::to_string(plan_.block_rows) + " rows";
  }

 private:
  void run_blocks(const Arguments& arguments, Int first, Int end, Worker& worker) const {
    const int arrays = plan_.array_count, rank = blocks_.size(), block_axis = plan_.block_axis;
    ShortList<char*, 64> bases;
    bases.resize(arrays + 2);
    char** next = bases.begin();
    for (int i = 0; i < input_count; ++i) *next++ = arguments.inputs[i];
    *next++ = arguments.out;
    for (int i = 0; i < extra_output_count; ++i) *next++ = arguments.extra_outputs[i];
    bases[plan_.scratch_base()] = worker.scratch;
    bases[plan_.constants_base()] =
        reinterpret_cast<char*>(const_cast<float*>(plan_.constants.begin()));

    Int position[kMaxOuterRank] = {};
    const auto advance = [&](int axis, Int blocks) {
      position[axis] += blocks;
      const Int rows = axis == block_axis ? blocks * plan_.block_rows : blocks;
      for (int i = 0; i < arrays; ++i) bases[i] += rows * plan_.strides[axis * arrays + i];
    };
    for (Int axis = 0, rest = first; rest > 0 && axis < rank; rest /= blocks_[axis++])
      advance(int(axis), rest % blocks_[axis]);
    for (Int block = first;;) {
      const Int rows_left = plan_.extents[block_axis] - position[block_axis] * plan_.block_rows;
      run_passes(bases.begin(), std::min(rows_left, plan_.block_rows));
      if (++block == end || (block % 16 == 0 && worker.should_stop())) return;
      int axis = 0;
      for (; position[axis] + 1 == blocks_[axis]; ++axis) advance(axis, -position[axis]);
      advance(axis, 1);
    }
  }

  void run_passes(char* const* bases, Int rows) const {
    using Over = RowPass::Over;
    for (const RowPass& pass : plan_.passes) {
      if (pass.over == Over::gathered_rows) {
        gather_rows(pass, bases, rows);
      } else {
        pass.kernel(pass.args, bases, pass.over == Over::each_row ? rows : 1,
                    pass.over == Over::joined_rows ? rows * pass.length : pass.length);
      }
    }
  }

  RowPlan plan_;
  Ints blocks_;  // along each axis
  Int block_count_ = 1;
};

}  // namespace

SharedOperation make_rowwise(const RowProblem& problem) {
  return std::make_shared<RowInterpreter>(problem);
}

}  // namespace tilemul
