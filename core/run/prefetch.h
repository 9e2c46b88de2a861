// Fetches the next box a few lines at a time, while the kernel works on this one.
#pragma once

#include "run/offsets.h"

namespace tilemul {

// A box in memory: runs of equal length.
struct Runs {
  std::vector<Int> starts;
  Int bytes = 0;

  Runs() = default;
  Runs(const Plan& plan, int operand, const Extents& extents);
  Int lines() const { return static_cast<Int>(starts.size()) * (bytes / 64 + 1); }
};

class Prefetcher {
 public:
  void add(const char* base, const Runs& runs) {
    add(base, runs.starts.data(), static_cast<Int>(runs.starts.size()), runs.bytes);
  }
  void add(const char* base, const Int* starts, Int count, Int bytes) {
    if (count == 0) return;
    streams_[stream_count_++] = {reinterpret_cast<std::uintptr_t>(base), starts, starts + count,
                                 bytes};
    lines_ += count * (bytes / 64 + 1);
  }

  Int lines() const { return lines_; }

  void fetch(Int lines) {
    while (lines > 0) {
      if (line_ >= end_ && !next_run()) return;
      std::uintptr_t line = line_;
      const std::uintptr_t end = std::min<std::uintptr_t>(end_, line + lines * 64);
      for (; line < end; line += 64) __builtin_prefetch(reinterpret_cast<const char*>(line), 0, 2);
      lines -= static_cast<Int>((line - line_) / 64);
      line_ = line;
    }
  }

 private:
  bool next_run() {
    if (stream_count_ == 0) return false;
    Stream& stream = streams_[stream_count_ - 1];
    const std::uintptr_t start = stream.base + *stream.next;
    line_ = start & ~std::uintptr_t{63}, end_ = start + stream.bytes;
    if (++stream.next == stream.end) --stream_count_;
    return true;
  }

  struct Stream {
    std::uintptr_t base;
    const Int *next, *end;
    Int bytes;
  } streams_[3];
  int stream_count_ = 0;
  Int lines_ = 0;
  std::uintptr_t line_ = 0, end_ = 0;
};

}  // namespace tilemul
