// Chooses the instruction set and the family of kernels, by what the processor can do.
#include <algorithm>
#include <cstdlib>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>

#include "base/float_mode.h"
#include "microkernels/family.h"
#include "microkernels/self_test.h"
#include "platform/cpus.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tilemul {

namespace generic {
extern const Isa set;
}
namespace avx2 {
extern const Isa set;
}
namespace avx512 {
extern const Isa set;
}
namespace neon {
extern const Isa set;
}

namespace {

#ifdef TILEMUL_AMX_MODEL
constexpr bool kModelsAmx = true;
#else
constexpr bool kModelsAmx = false;
#endif

// The compilers' own __builtin_cpu_is and __builtin_cpu_supports rely on a constructor in their
// runtime, which Zig's lacks.
#if defined(__x86_64__)
unsigned vendor() {
  static const unsigned signature = [] {
    unsigned name = 0;
    __get_cpuid_max(0, &name);
    return name;
  }();
  return signature;
}
#endif

Features detect_features() {
  Features found = 0;
#if defined(__x86_64__)
  unsigned a = 0, b = 0, c = 0, d = 0, saved_registers = 0;
  __get_cpuid(1, &a, &b, &c, &d);
  const auto has_all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  const bool has_avx = has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C);
  if (has_avx) asm volatile("xgetbv" : "=a"(saved_registers) : "c"(0) : "edx");
  constexpr unsigned kYmm = 0x6, kZmm = 0xe6;  // the system must save them between time slices
  // The extensions are only used within their instruction sets.
  if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) {
    if (has_all(saved_registers, kYmm) && b & bit_AVX2) found |= kAvx2;
    if (has_all(saved_registers, kZmm) &&
        has_all(b, bit_AVX512F | bit_AVX512VL | bit_AVX512BW | bit_AVX512DQ))
      found |= kAvx512;
    if (c >> 11 & 1) found |= kAvx512Vnni;
    if (d >> 24 & 1) found |= (d >> 25 & 1 ? kAmxInt8 : 0) | (d >> 22 & 1 ? kAmxBf16 : 0);
    if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d))
      found |= (a >> 4 & 1 ? kAvxVnni : 0) | (a >> 5 & 1 ? kAvx512Bf16 : 0);
  }
#elif defined(__aarch64__)
  if (has_arm_dot_product()) found |= kNeonDot;
  if (has_arm_bfloat16()) found |= kNeonBf16;
  if (gains_by_arm_matrices())
    found |=
        (has_arm_int8_matrices() ? kNeonI8mm : 0) | (has_arm_bfloat16() ? kNeonBf16Matrices : 0);
#endif
#ifdef TILEMUL_EMULATE_AVX512
  found |= kAvx512 | kAvx512Vnni | kAvx512Bf16;
#endif
  if (kModelsAmx) found |= kAmxInt8 | kAmxBf16;
  return found;
}

Features disabled_features() {
  // As Linux names them, but for bfmmla, which is a part of its bf16.
  const std::map<std::string, Features> known = {
      {"avx_vnni", kAvxVnni}, {"avx512_vnni", kAvx512Vnni},  {"avx512_bf16", kAvx512Bf16},
      {"amx_int8", kAmxInt8}, {"amx_bf16", kAmxBf16},        {"asimddp", kNeonDot},
      {"i8mm", kNeonI8mm},    {"bfmmla", kNeonBf16Matrices}, {"bf16", kNeonBf16}};
  const char* variable = std::getenv("TILEMUL_DISABLE_CPU_FEATURES");
  std::string list = variable ? variable : "", name;
  std::replace(list.begin(), list.end(), ',', ' ');
  Features disabled = 0;
  for (std::istringstream names(list); names >> name; disabled |= known.at(name)) {
    if (known.count(name)) continue;
    std::string all;
    for (const auto& feature : known) all += (all.empty() ? "" : ", ") + feature.first;
    throw std::invalid_argument("TILEMUL_DISABLE_CPU_FEATURES has '" + name +
                                "', which is none of: " + all);
  }
  return disabled;
}

bool runs(Features needs) {
  static const Features features = detect_features() & ~disabled_features();
  return (needs & ~features) == 0;
}

bool tile_registers_work(const Families& families) {
  static const bool work = [&] {
    const InFloatMode standard;
    const auto passes = [](const Family& family) {
      return !has_tile_registers(family) || !runs(family.needs) || passes_self_test(family);
    };
    return (kModelsAmx || may_use_tile_registers()) &&
           std::all_of(families.first, families.first + families.count, passes);
  }();
  return work;
}

const Isa& choose() {
  const Isa* const best_first[] = {
#ifdef TILEMUL_HAS_AVX512
      &avx512::set,
#endif
#ifdef TILEMUL_HAS_AVX2
      &avx2::set,
#endif
#ifdef TILEMUL_HAS_NEON
      &neon::set,
#endif
#ifdef TILEMUL_HAS_GENERIC
      &generic::set,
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

const Family& family_for(const Isa& target, DType accumulator) {
  for (const Families* families : target.plain) {
    for (int i = 0; i < families->count; ++i) {
      if (families->first[i].accumulator == accumulator) return families->first[i];
    }
  }
  throw std::logic_error(std::string("no kernels sum in ") + name_of(accumulator));
}

std::vector<DotProductFamily> dot_product_families(const Isa& target) {
  std::vector<DotProductFamily> found;
  for (int i = 0; i < target.k_packs->count; ++i) {
    const Family& family = target.k_packs->first[i];
    if (runs(family.needs) && (!has_tile_registers(family) || tile_registers_work(*target.k_packs)))
      found.push_back({&target, &family});
  }
#ifdef TILEMUL_HAS_AVX2
  // Without VNNI, half as wide a vector of pairs still beats a whole one of int32.
  if (found.empty() && target.needs == kAvx512) return dot_product_families(avx2::set);
#endif
  return found;
}

bool has_tile_registers(const Family& family) { return family.needs & (kAmxInt8 | kAmxBf16); }

double slots_of(const Family& family) {
#if defined(__x86_64__)
  // Intel's takes as long as four multiply-adds, which makes widening to float32 twice as fast.
  if (family.needs == kAvx512Bf16 && vendor() == signature_INTEL_ebx) return 4;
#endif
  return family.slots;
}

bool prefers_one_stream([[maybe_unused]] const Isa& target) {
#if defined(__x86_64__)
  return target.vector_bytes == 64 && vendor() == signature_AMD_ebx;
#else
  return false;
#endif
}

const StoredKernels* kernels_for(const Family& family, Format format) {
  for (int i = 0; i < family.stored_count && !format.byte_swapped && !format.rounded_to; ++i) {
    const DType type = family.stored[i].type;
    const bool only_wraps = i == 0 && is_integer(type) && is_integer(format.type);
    if (only_wraps ? size_of(type) == size_of(format.type) : type == format.type) {
      return &family.stored[i];
    }
  }
  return nullptr;
}

bool is_plain(const Isa& target, DType accumulator, Format format) {
  const Family& family = family_for(target, accumulator);
  return kernels_for(family, format) == &family.stored[0];
}

}  // namespace tilemul
