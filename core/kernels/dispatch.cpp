// Chooses the instruction set and the family of kernels, by what the processor can do.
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

Features detect_features() {
  Features found = 0;
#if defined(__x86_64__)
  unsigned a = 0, b = 0, c = 0, d = 0;
  __get_cpuid(1, &a, &b, &c, &d);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (c & bit_F16C)) {
    found |= kAvx2;
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    found |= kAvx512;
  }
#endif
#ifdef TILEMUL_EMULATE_AVX512
  found |= kAvx512;
#endif
  return found;
}

bool runs(Features needs) {
  static const Features features = detect_features();
  return (needs & ~features) == 0;
}

const Isa& choose() {
  const Isa* const best_first[] = {
#ifdef TILEMUL_HAS_AVX512
      &avx512_isa,
#endif
#ifdef TILEMUL_HAS_AVX2
      &avx2_isa,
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
    if (!runs(candidate->needs)) continue;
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

const Family& family_for(const Isa& target, DType accumulator, DType a, DType b) {
  for (const Family* family = target.families; family != target.families + target.family_count;
       ++family) {
    const bool holds_both = family->packed == accumulator || (family->packed == a && a == b);
    if (family->accumulator == accumulator && holds_both && runs(family->needs)) return *family;
  }
  throw std::logic_error(std::string("no kernels sum in ") + name_of(accumulator));
}

const StoredKernels* kernels_for(const Family& family, Format format) {
  for (int i = 0; i < family.stored_count && !format.byte_swapped && !format.rounded_to; ++i) {
    const DType type = family.stored[i].type;
    const bool are_integers = is_integer(type) && is_integer(format.type);
    if (are_integers ? size_of(type) == size_of(format.type) : type == format.type) {
      return &family.stored[i];
    }
  }
  return nullptr;
}

}  // namespace tilemul
