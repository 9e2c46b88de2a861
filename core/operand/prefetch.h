// Lists the next cache block, for the kernel to fetch a line at a time while it works on this one.
#pragma once

#include <cstdlib>

#include "operand/offsets.h"

namespace tilemul {

// A cache block in memory: runs of equal length.
struct Runs {
  ShortList<Int, 1> starts;
  Int bytes = 0;

  Runs() = default;
  Runs(const Plan& plan, int operand, const Extents& extents)
      : starts{0}, bytes(plan.stored_bytes(operand)) {
    for (int i : plan.by_stride(operand)) {
      const Int stride = plan.axes[i].stride[operand];
      // A gap of half a cache line does not end a run.
      if (starts.size() == 1 && std::abs(stride) <= bytes + 32) {
        bytes += std::abs(stride) * (extents[i] - 1);
        if (stride < 0) starts[0] += stride * (extents[i] - 1);
      } else {
        extend(starts, extents[i], [=](Int start, Int j) { return start + j * stride; });
      }
    }
    if (!plan.is_interleaved(operand)) return;
    extend(starts, plan.k_pack.size,
           [&](Int start, Int j) { return start + j * plan.k_pack.stride[operand]; });
  }
};

class Prefetcher {
 public:
  static constexpr Int kMaxRuns = 1023;

  Prefetcher() { clear(); }

  void clear() { count_ = lines_ = 0, runs_[0] = {}, cursor_ = runs_; }

  void add(const char* start, Int bytes) {
    if (count_ == kMaxRuns) return;
    const auto address = reinterpret_cast<std::uintptr_t>(start);
    runs_[count_] = {address & ~std::uintptr_t{63}, address + bytes};
    runs_[++count_] = {};
    lines_ += bytes / 64 + 1;
  }
  void add(const char* base, const Runs& runs) {
    for (Int start : runs.starts) add(base + start, runs.bytes);
  }

  // The cache lines that each of so many fetches must take to cover the list, but never so many
  // that it reaches far beyond its run.
  Int lines_per_fetch(Int fetches) const {
    if (lines_ <= fetches || fetches == 0) return 1;
    return std::min(ceil_div(lines_, fetches), std::max<Int>(lines_ / count_ / 2, 2));
  }
  PrefetchRange** cursor() { return &cursor_; }

 private:
  PrefetchRange* cursor_;
  Int count_, lines_;
  PrefetchRange runs_[kMaxRuns + 1];
};

}  // namespace tilemul
