#include "timed_call.h"

#include <chrono>

#include "platform/threads.h"

namespace tilemul {
namespace {

using namespace nb::literals;

PyObject* record_call;  // from tilemul._accelerate; never released, as a call may be under way

struct {
  bool is_inside;
  int timers;            // that are running, and count in `busy`
  double timed_seconds;  // the total of all timed calls
} thread_local this_thread;

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The time in which any thread was in a product. Unlike a sum over the calls, it cannot exceed the
// time that has passed.
struct {
  int timers = 0;
  double seconds = 0, since = 0;

  double until(double now) const { return seconds + (timers ? now - since : 0); }
} busy;

// The calls of other threads never end in a forked child.
[[maybe_unused]] const bool forgets_other_threads =
    on_fork(nullptr, nullptr, [] { busy.timers = this_thread.timers; });

}  // namespace

bool is_inside_tilemul() { return this_thread.is_inside; }
Inside::Inside() { this_thread.is_inside = true; }
Inside::~Inside() { this_thread.is_inside = false; }

CallTimer::CallTimer(bool is_sampled)
    : is_sampled_(is_sampled), timed_before_(this_thread.timed_seconds), start_(seconds_now()) {
  if (is_sampled_) return;
  if (busy.timers++ == 0) busy.since = start_;
  ++this_thread.timers;
}

CallTimer::~CallTimer() {
  if (is_sampled_) return;
  const double seconds = busy.until(end_ ? std::max(end_, busy.since) : seconds_now());
  if (--busy.timers == 0) busy.seconds = seconds;
  --this_thread.timers;
}

void CallTimer::record(const Shown& call, Decision decision, Int weight) {
  // A library's function may call other products, whose time is recorded under their own names.
  const double whole = (end_ = seconds_now()) - start_;
  const double seconds = whole - (this_thread.timed_seconds - timed_before_);
  this_thread.timed_seconds = timed_before_ + whole;
  if (is_sampled_ && !busy.timers) busy.seconds += seconds * double(weight);
  if (!is_sampled_) weight = sampler.weight_of(seconds);
  if (!weight) return;
  const Inside inside;
  nb::list operands;
  for (PyObject* operand : call.operands) operands.append(nb::handle(operand));
  call_python(record_call, nb::int_(call.function), nb::cast(decision), call.argument, operands,
              nb::int_(weight), nb::float_(seconds));
}

void bind_timed_calls(nb::module_& module) {
  module.def(
      "record_calls_with", [](nb::handle record) { record_call = record.inc_ref().ptr(); },
      "record"_a);
  module.attr("always_recorded_seconds") = Sampler::kLongSeconds;
  module.def("busy_seconds", [] { return busy.until(seconds_now()); });
  module.def("restart_sampling", [] { sampler = {}; });
  module.def("stop_sampling", [] { sampler.stop(); });
  module.def("ignore_sizes", [](bool ignores) { ignores_sizes = ignores; }, "ignores"_a);
}

}  // namespace tilemul
