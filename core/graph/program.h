// Several operations as one: a multi-operand einsum, or a recorded graph.
#pragma once

#include <vector>

#include "base/operation.h"

namespace tilemul {

// One operation of a program, and the buffers that it works on. Buffers are numbered: first the
// program's inputs, then its `out`, then its extra outputs, then the temporaries.
struct Step {
  SharedOperation operation;
  std::vector<Int> reads;
  Int writes;
  // A step that writes the program's `out` takes the alpha and beta of the call instead.
  Scalar alpha = kOne, beta = kZero;
  // Earlier steps that must finish first. A step waits unasked for the last one that wrote any
  // output or temporary which it uses.
  std::vector<Int> after = {};
  // For a step on parts of its buffers: a byte offset for each, in the order of `buffer`.
  std::vector<Int> offsets = {};
  // One for each of the operation's extra outputs. A program whose `out` is among them runs only
  // with alpha 1 and beta 0.
  std::vector<Int> extra_writes = {};

  // All its buffers as one list: `reads`, then `writes`, then `extra_writes`.
  std::size_t buffer_count() const { return reads.size() + 1 + extra_writes.size(); }
  Int buffer(std::size_t i) const {
    if (i < reads.size()) return reads[i];
    return i == reads.size() ? writes : extra_writes[i - reads.size() - 1];
  }
};

// Its workspace holds the temporaries and its steps' workspaces, each only while it is needed.
class Program : public Operation {
 public:
  Program(int inputs, const std::vector<Int>& temporary_bytes, std::vector<Step> steps,
          int extra_outputs = 0);

  void run(const Arguments& arguments) const override;
  std::string describe() const override;

  // Steps that do not depend on each other, and so may run side by side. Waves run in order.
  struct Wave {
    std::vector<Int> steps;
    double cycles = 0, longest_step_cycles = 0;
  };
  const std::vector<Wave>& waves() const { return waves_; }

 private:
  Int first_temporary() const { return input_count + 1 + extra_output_count; }
  void form_waves(Int buffers);
  void lay_out_workspace(std::vector<Int> bytes);
  void run_step(Int index, const Arguments& arguments, int threads) const;
  void run_waves(std::size_t first, std::size_t end, const Arguments& arguments, int threads) const;

  std::vector<Step> steps_;
  std::vector<Wave> waves_;
  struct {
    std::size_t count = 0, first = 0, end = 0;
    double cycles = 0, largest_cycles = 0;
  } parallel_;  // the waves that are worth more than one thread; others may lie between them
  // Where each step's own workspace starts in the program's, and then where each temporary does.
  std::vector<Int> starts_;
  bool out_is_extra_write_ = false;
};

}  // namespace tilemul
