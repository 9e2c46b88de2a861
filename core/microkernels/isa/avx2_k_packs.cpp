// Sums of int16 pairs and of byte quads, by AVX-VNNI or from the multiplications of plain AVX2.
#include "microkernels/k_packs.h"

namespace tilemul {
namespace {

// Without the prefix they would be AVX-512's, which Intel's laptop processors lack.
struct VnniQuads : OneInstruction<DType::uint8, kAvxVnni> {
  static constexpr const char* kName = "vpdpbusd";
  static TILEMUL_INLINE U32 step(U32 is_unsigned, U32 is_signed, U32 sum) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(is_unsigned), "x"(is_signed));
    return sum;
  }
};

struct VnniPairs : OneInstruction<DType::int16, kAvxVnni> {
  static constexpr const char* kName = "vpdpwssd";
  static TILEMUL_INLINE U32 step(U32 a, U32 b, U32 sum) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }
};

// Its one overflow, of two products of -32768, wraps as the sum does.
struct Pairs : OneInstruction<DType::int16, 0> {
  static constexpr const char* kName = "vpmaddwd";
  static constexpr int kSpareRegisters = 1;
  static constexpr double kSlots = 1.4;
  static TILEMUL_INLINE U32 step(U32 a, U32 b, U32 sum) {
    U32 product;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(a), "x"(b));
    return sum;
  }
  // In this order Zen 3 deals them better to its pipes.
  static TILEMUL_INLINE void step_two(U32 a, const U32 (&b)[2], U32 (&sums)[2]) {
    U32 product, first = sums[0], second = sums[1];
    asm("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
        : "+&x"(first), "+&x"(second), "=&x"(product), "+&x"(a)
        : "x"(b[0]), "x"(b[1]));
    sums[0] = first, sums[1] = second;
  }
  template <int WeightBits>
  using SumsFor = WholeSums<Pairs>;
};

// A block of 4-bit weights times bytes sums in 16 bits, which halves the multiplications.
struct ShortSums {
  static TILEMUL_INLINE void start(U32 a, const U32 (&b)[2], std::uint32_t, U32 (&sums)[2]) {
    sums[0] = (U32)_mm256_maddubs_epi16((__m256i)b[0], (__m256i)a);
    sums[1] = (U32)_mm256_maddubs_epi16((__m256i)b[1], (__m256i)a);
  }
  static TILEMUL_INLINE void step_two(U32 is_signed, const U32 (&b)[2], U32 (&sums)[2]) {
    U32 product, first = sums[0], second = sums[1];
    asm("vpmaddubsw %3, %4, %2\n\tvpmaddubsw %3, %5, %3\n\tvpaddw %2, %0, %0\n\tvpaddw %3, %1, %1"
        : "+&x"(first), "+&x"(second), "=&x"(product), "+&x"(is_signed)
        : "x"(b[0]), "x"(b[1]));
    sums[0] = first, sums[1] = second;
  }
  static TILEMUL_INLINE U32 finish(U32 sum, std::uint32_t offset) {
    return (U32)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)) + offset;
  }
};

// It adds two products in 16 bits, with saturation. They fit if the unsigned bytes are below 128.
struct Quads : OneInstruction<DType::uint8, 0> {
  static constexpr const char* kName = "vpmaddubsw";
  static constexpr int kSpareRegisters = 2;
  static constexpr double kSlots = 2;
  static constexpr bool kSaturates = true;
  static TILEMUL_INLINE U32 step(U32 is_unsigned, U32 is_signed, U32 sum) {
    U32 product;
    asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
        : "+x"(sum), "=&x"(product)
        : "x"(is_unsigned), "x"(is_signed), "x"(splat<U32>(0x10001u)));
    return sum;
  }
  static TILEMUL_INLINE void step_two(U32 is_signed, const U32 (&b)[2], U32 (&sums)[2]) {
    U32 product, first = sums[0], second = sums[1];
    asm("vpmaddubsw %3, %4, %2\n\tvpmaddubsw %3, %5, %3\n\t"
        "vpmaddwd %6, %2, %2\n\tvpmaddwd %6, %3, %3\n\t"
        "vpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
        : "+&x"(first), "+&x"(second), "=&x"(product), "+&x"(is_signed)
        : "x"(b[0]), "x"(b[1]), "x"(splat<U32>(0x10001u)));
    sums[0] = first, sums[1] = second;
  }
  template <int WeightBits>
  using SumsFor = std::conditional_t<WeightBits <= 4, ShortSums, WholeSums<Quads>>;
};

constexpr Family kFamilies[] = {
    with_quantized<Int8Inputs<OneByOne<VnniQuads>>>(
        dot_product_family<VnniQuads>(DType::uint8, DType::int8)),
    dot_product_family<Exchanged<VnniQuads>>(DType::int8, DType::uint8),
    with_quantized<Int16Inputs<OneByOne<VnniPairs>>>(
        dot_product_family<VnniPairs>(DType::int16, DType::int16)),
    with_quantized<Int8Inputs<Quads>>(dot_product_family<Quads>(DType::uint8, DType::int8)),
    dot_product_family<Exchanged<Quads>>(DType::int8, DType::uint8),
    with_quantized<Int16Inputs<Pairs>>(dot_product_family<Pairs>(DType::int16, DType::int16))};

}  // namespace

namespace avx2 {
extern const Families k_packs = families_of(kFamilies);
}

}  // namespace tilemul
