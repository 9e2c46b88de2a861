// A thread's floating-point mode: its rounding, its flushing of subnormals and its traps.
#pragma once

#include <cstdint>

#if !defined(__x86_64__) && !defined(__aarch64__)
#include <cfenv>
#endif

namespace tilemul {

struct FloatMode {
  std::uint64_t bits;

#if defined(__x86_64__)
  static constexpr std::uint64_t kStandard = 0x1f80;
  static constexpr std::uint64_t kControls = 0xffc0;  // MXCSR's others record past exceptions
  static FloatMode current() { return {__builtin_ia32_stmxcsr() & kControls}; }
  void enter() const {
    __builtin_ia32_ldmxcsr(static_cast<unsigned>((__builtin_ia32_stmxcsr() & ~kControls) | bits));
  }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kStandard = 0;
  static FloatMode current() {
    FloatMode mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode.bits));
    return mode;
  }
  void enter() const { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
  static constexpr std::uint64_t kStandard = FE_TONEAREST;
  static FloatMode current() { return {static_cast<std::uint64_t>(std::fegetround())}; }
  void enter() const { std::fesetround(static_cast<int>(bits)); }
#endif
};

// Puts this thread in a mode for as long as it lives. Planners take the standard one, so that a
// cached plan does not depend on the mode of the call that made it.
class InFloatMode {
 public:
  explicit InFloatMode(FloatMode mode = {FloatMode::kStandard})
      : before_(FloatMode::current()), differs_(mode.bits != before_.bits) {
    if (differs_) mode.enter();
  }
  ~InFloatMode() {
    if (differs_) before_.enter();
  }
  InFloatMode(const InFloatMode&) = delete;
  InFloatMode& operator=(const InFloatMode&) = delete;

 private:
  FloatMode before_;
  bool differs_;
};

}  // namespace tilemul
