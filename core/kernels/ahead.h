// Prefetching from within a kernel's inner loop. A burst of prefetches between tiles would stall
// just as the loads themselves do; one every few steps hides behind the arithmetic.
#pragma once

#include TILEMUL_SET_HEADER

namespace tilemul {
namespace {

class Ahead {
 public:
  TILEMUL_INLINE explicit Ahead(const Sweep& s)
      : cursor_(s.ahead), now_(**s.ahead), second_(s.fetches_pairs ? 64 : 0) {}
  TILEMUL_INLINE ~Ahead() { (*cursor_)->line = now_.line; }

  TILEMUL_INLINE void fetch() {
    if (!now_.line) return;
    __builtin_prefetch(reinterpret_cast<const char*>(now_.line), 0, 2);
    __builtin_prefetch(reinterpret_cast<const char*>(now_.line + second_), 0, 2);
    now_.line += 64 + second_;
    if (__builtin_expect(now_.line >= now_.end, 0)) now_ = *++*cursor_;
  }

 private:
  Run** cursor_;
  Run now_;
  Int second_;
};

}  // namespace
}  // namespace tilemul
