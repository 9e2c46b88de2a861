// Chooses the instruction set, once.
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "kernels/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tilemul {

extern const Isa generic_isa, avx2_isa, avx512_isa, neon_isa;

namespace {

#ifdef TILEMUL_HAS_AVX2
bool runs_avx2() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid(1, &a, &b, &c, &d);
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (c & bit_F16C);
}
#endif

#ifdef TILEMUL_HAS_AVX512
bool runs_avx512() {
#ifdef TILEMUL_EMULATE_AVX512
  return true;
#else
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
#endif
}
#endif

const Isa& choose() {
  const Isa* const best_first[] = {
#ifdef TILEMUL_HAS_AVX512
      runs_avx512() ? &avx512_isa : nullptr,
#endif
#ifdef TILEMUL_HAS_AVX2
      runs_avx2() ? &avx2_isa : nullptr,
#endif
#ifdef TILEMUL_HAS_NEON
      &neon_isa,
#endif
#ifdef TILEMUL_HAS_GENERIC
      &generic_isa,
#endif
  };
  const char* variable = std::getenv("TILEMUL_ISA");
  const std::string wanted = variable ? variable : "";
  std::string available;
  for (const Isa* candidate : best_first) {
    if (!candidate) continue;
    if (wanted.empty() || wanted == candidate->name) return *candidate;
    available += std::string(available.empty() ? "" : ", ") + candidate->name;
  }
  throw std::invalid_argument("TILEMUL_ISA is '" + wanted + "', but this CPU runs: " + available);
}

}  // namespace

const Isa& isa() {
  static const Isa& chosen = choose();
  return chosen;
}

}  // namespace tilemul
