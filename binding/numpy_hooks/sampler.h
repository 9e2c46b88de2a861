// Chooses the calls that `accelerate` records for its report. Reading the clock would slow a tiny
// call, and recording it a short one. So the first calls are all recorded, and later ones at
// random. Each of those counts for as many as it stands for.
#pragma once

#include <algorithm>
#include <limits>

#include "base/dtype.h"

namespace tilemul {

class Sampler {
 public:
  static constexpr double kLongSeconds = 2e-3;  // recording a call takes up to 50 microseconds

  void stop() { left_ = std::numeric_limits<Int>::max(), is_stopped_ = true; }

  bool is_stopped() const { return is_stopped_; }

  // Tiny calls are timed only at gaps that grow. This returns false, and changes nothing, if this
  // one is the next.
  bool skips() { return left_ > 1 && --left_; }

  // How many tiny calls this one counts for; 0 if it is skipped.
  Int weight() {
    if (skips()) return 0;
    const Int weight = gap_;
    calls_ += gap_;
    left_ = gap_ =
        1 + below(std::clamp<Int>((calls_ - kExactCalls) / kCallsPerGap, 1, kLongestGap));
    return weight;
  }

  // The same for a call that has been timed. Its chance follows its time, so a flood of tiny calls
  // does not hide it.
  Int weight_of(double seconds) {
    timed_seconds_ += seconds;
    if (++timed_calls_ <= kExactCalls) return 1;
    const double period = std::min(timed_seconds_ / kCallsPerGap, kLongSeconds);
    const Int weight = Int(std::min(period / std::max(seconds, 1e-9), double(kLongestGap))) + 1;
    return below(weight) == 0 ? weight : 0;
  }

 private:
  static constexpr Int kExactCalls = 128, kCallsPerGap = 24, kLongestGap = 4096;

  Int below(Int bound) {
    random_ = random_ * 6364136223846793005u + 1442695040888963407u;
    return Int(random_ >> 33) % bound;
  }

  Int left_ = 1, gap_ = 1, calls_ = 0, timed_calls_ = 0;
  double timed_seconds_ = 0;
  bool is_stopped_ = false;
  std::uint64_t random_ = 0;
};

}  // namespace tilemul
