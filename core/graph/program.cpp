#include "graph/program.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "base/refusal.h"
#include "base/short_list.h"
#include "threads/work.h"

namespace tilemul {
namespace {

// Hands out ranges of a space that grows at its end: the first hole that fits.
class Arena {
 public:
  Int take(Int bytes) {
    auto hole = holes_.begin();
    while (hole->end - hole->start < bytes) ++hole;
    const Int start = std::exchange(hole->start, hole->start + bytes);
    if (hole->start == hole->end) holes_.erase(hole);
    peak_ = std::max(peak_, start + bytes);
    return start;
  }
  void give_back(Int start, Int bytes) {
    const auto is_before = [&](const Hole& hole) { return hole.start < start; };
    auto hole = std::partition_point(holes_.begin(), holes_.end(), is_before);
    if (hole->start == start + bytes) {
      hole->start = start;
    } else {
      hole = holes_.insert(hole, {start, start + bytes});
    }
    if (hole == holes_.begin() || hole[-1].end != start) return;
    hole[-1].end = hole->end;
    holes_.erase(hole);
  }
  Int peak() const { return peak_; }

 private:
  struct Hole {
    Int start, end;
  };
  std::vector<Hole> holes_{{0, Int{1} << 62}};  // in order; the last is never used up
  Int peak_ = 0;
};

}  // namespace

Program::Program(int inputs, const std::vector<Int>& temporary_bytes, std::vector<Step> steps,
                 int extra_outputs)
    : steps_(std::move(steps)) {
  input_count = inputs, extra_output_count = extra_outputs;
  const auto check = [](bool holds) {
    if (!holds) throw std::invalid_argument("a step does not fit its operation or its program");
  };
  check(inputs >= 0 && extra_outputs >= 0);
  const Int buffers = first_temporary() + static_cast<Int>(temporary_bytes.size());
  std::vector<Int> bytes;
  bytes.reserve(steps_.size() + temporary_bytes.size());
  for (const Step& step : steps_) {
    const Operation& operation = *step.operation;
    check(step.reads.size() == std::size_t(operation.input_count));
    check(step.extra_writes.size() == std::size_t(operation.extra_output_count));
    check(step.offsets.empty() || step.offsets.size() == step.buffer_count());
    for (std::size_t i = 0; i < step.buffer_count(); ++i)
      check(step.buffer(i) >= 0 && step.buffer(i) < buffers);
    for (Int buffer : step.extra_writes) out_is_extra_write_ |= buffer == inputs;
    for (Int earlier : step.after) check(earlier >= 0 && earlier < &step - steps_.data());
    cycles += operation.cycles;
    flops += operation.flops;
    table_bytes += operation.table_bytes;
    scratch_bytes = std::max(scratch_bytes, operation.scratch_bytes);
    bytes.push_back(operation.workspace_bytes);
  }
  bytes.insert(bytes.end(), temporary_bytes.begin(), temporary_bytes.end());
  form_waves(buffers);
  lay_out_workspace(std::move(bytes));
  for (std::size_t w = 0; w < waves_.size(); ++w) {
    if (threads_worth(waves_[w].cycles, 2) == 1) continue;
    if (parallel_.count++ == 0) parallel_.first = w;
    parallel_.end = w + 1, parallel_.cycles += waves_[w].cycles;
    parallel_.largest_cycles = std::max(parallel_.largest_cycles, waves_[w].cycles);
  }
}

// Large steps keep their order, a wave each. A small step joins the first wave of small steps that
// comes after all that it waits for, and after the last large step.
void Program::form_waves(Int buffers) {
  std::vector<Int> wave_of(steps_.size()), last_written_in(buffers, -1);
  std::vector<Int> open_waves;  // in order
  waves_.reserve(steps_.size());
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    Int waits_for = -1;
    for (Int earlier : step.after) waits_for = std::max(waits_for, wave_of[earlier]);
    for (std::size_t j = 0; j < step.buffer_count(); ++j) {
      if (step.buffer(j) >= input_count)
        waits_for = std::max(waits_for, last_written_in[step.buffer(j)]);
    }

    const double step_cycles = step.operation->cycles;
    const bool is_small = step_cycles < kSmallStepCycles;
    if (!is_small) open_waves.clear();
    auto open = std::upper_bound(open_waves.begin(), open_waves.end(), waits_for);
    if (open != open_waves.end()) {
      wave_of[i] = *open;
    } else {
      wave_of[i] = static_cast<Int>(waves_.size());
      if (is_small) open = open_waves.insert(open, wave_of[i]);
      waves_.emplace_back();
    }
    Wave& wave = waves_[wave_of[i]];
    wave.steps.push_back(static_cast<Int>(i));
    wave.cycles += step_cycles;
    wave.longest_step_cycles = std::max(wave.longest_step_cycles, step_cycles);
    if (is_small && wave.cycles >= kMaxWaveCycles) open_waves.erase(open);
    for (std::size_t j = step.reads.size(); j < step.buffer_count(); ++j)
      last_written_in[step.buffer(j)] = wave_of[i];
  }
}

// `bytes` is indexed like `starts_`. An area is held from the first wave that uses it to the last.
void Program::lay_out_workspace(std::vector<Int> bytes) {
  const auto each_area = [&](std::size_t wave, auto visit) {
    for (Int i : waves_[wave].steps) {
      for (std::size_t j = 0; j < steps_[i].buffer_count(); ++j) {
        const Int temporary = steps_[i].buffer(j) - first_temporary();
        if (temporary >= 0) visit(steps_.size() + temporary);
      }
      if (bytes[i] > 0) visit(i);
    }
  };
  std::vector<std::size_t> last_wave(bytes.size());
  for (std::size_t wave = 0; wave < waves_.size(); ++wave) {
    each_area(wave, [&](Int area) { last_wave[area] = wave; });
  }
  Arena arena;
  const auto room = [&](Int area) { return round_up(std::max<Int>(bytes[area], 1), 64); };
  starts_.assign(bytes.size(), -1);
  for (std::size_t wave = 0; wave < waves_.size(); ++wave) {
    each_area(wave, [&](Int area) {
      if (bytes[area] > (Int{1} << 60) - arena.peak()) throw std::bad_alloc();
      if (starts_[area] < 0) starts_[area] = arena.take(room(area));
    });
    each_area(wave, [&](Int area) {
      if (last_wave[area] != wave) return;
      arena.give_back(starts_[area], room(area));
      last_wave[area] = waves_.size();  // another step of this wave may use it too
    });
  }
  workspace_bytes = arena.peak();
  // From here on, a temporary's offset counts from the start of the workspace.
  for (Step& step : steps_) {
    step.offsets.resize(step.buffer_count());
    for (std::size_t i = 0; i < step.offsets.size(); ++i) {
      const Int temporary = step.buffer(i) - first_temporary();
      if (temporary >= 0) step.offsets[i] += starts_[steps_.size() + temporary];
    }
  }
}

inline void Program::run_step(Int index, const Arguments& arguments, int threads) const {
  const auto base = [&](Int buffer) {
    if (buffer < input_count) return arguments.inputs[buffer];
    if (buffer >= first_temporary()) return arguments.workspace;
    return buffer == input_count ? arguments.out
                                 : arguments.extra_outputs[buffer - input_count - 1];
  };
  const Step& step = steps_[index];
  ShortList<char*, 16> data;
  data.resize(step.offsets.size());
  char** next = data.begin();
  const Int* offset = step.offsets.data();
  const auto add = [&](Int buffer) { *next++ = base(buffer) + *offset++; };
  for (Int buffer : step.reads) add(buffer);
  add(step.writes);
  for (Int buffer : step.extra_writes) add(buffer);

  char* const* const outputs = data.begin() + step.reads.size();
  const bool writes_out = step.writes == input_count;
  step.operation->run({data.begin(), outputs[0], writes_out ? arguments.alpha : step.alpha,
                       writes_out ? arguments.beta : step.beta,
                       starts_[index] < 0 ? nullptr : arguments.workspace + starts_[index], threads,
                       outputs + 1});
}

void Program::run_waves(std::size_t first, std::size_t end, const Arguments& arguments,
                        int threads) const {
  Interrupt* const interrupt = Interrupt::current();
  for (std::size_t w = first; w < end; ++w) {
    const Wave& wave = waves_[w];
    // A poll reads the clock, which would show beside a tiny wave.
    if (interrupt && (w % 16 == 0 || wave.cycles >= kSmallStepCycles)) interrupt->poll();
    if (interrupt && interrupt->is_raised()) throw Interrupted();
    const int side_by_side = wave.steps.size() > 1 ? threads_worth(wave.cycles, threads) : 1;
    if (side_by_side > 1 && wave.longest_step_cycles < kDominantStepFraction * wave.cycles) {
      parallel_for(static_cast<Int>(wave.steps.size()), side_by_side, 0,
                   [&](Int i, Worker&) { run_step(wave.steps[i], arguments, 1); });
    } else {
      for (Int i : wave.steps) run_step(i, arguments, threads);
    }
  }
}

// One team serves all the waves that are worth several threads. A single such wave needs none.
void Program::run(const Arguments& arguments) const {
  if (out_is_extra_write_ && !(is_one(arguments.alpha) && is_zero(arguments.beta)))
    refuse("this program takes no alpha or beta, as a step writes its out as an extra output");
  const int threads = arguments.threads;
  if (parallel_.count < 2) return run_waves(0, waves_.size(), arguments, threads);
  if (Work{Int(parallel_.count), parallel_.cycles}.threads_to_use(threads) == 1)
    return run_waves(0, waves_.size(), arguments, 1);
  run_waves(0, parallel_.first, arguments, threads);
  run_with_team(threads_worth(parallel_.largest_cycles, threads),
                [&] { run_waves(parallel_.first, parallel_.end, arguments, arguments.threads); });
  run_waves(parallel_.end, waves_.size(), arguments, threads);
}

std::string Program::describe() const {
  return std::to_string(steps_.size()) + " steps in " + std::to_string(waves_.size()) + " waves";
}

}  // namespace tilemul
