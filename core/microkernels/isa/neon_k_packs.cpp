// The dot-product and matrix instructions of Arm. In assembly, so that the compiler itself uses no
// extension, and each family needs only its own.
#include "microkernels/k_packs.h"

// Tells the assembler alone.
#define TILEMUL_EXTENSIONS ".arch armv8.2-a+dotprod+bf16+i8mm\n\t"

namespace tilemul {
namespace {

struct SignedQuads : OneInstruction<DType::int8, kNeonDot> {
  static constexpr const char* kName = "sdot";
  static TILEMUL_INLINE U32 step(U32 a, U32 b, U32 sum) {
    asm(TILEMUL_EXTENSIONS "sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }
};

struct UnsignedQuads : OneInstruction<DType::uint8, kNeonDot> {
  static constexpr const char* kName = "udot";
  static TILEMUL_INLINE U32 step(U32 a, U32 b, U32 sum) {
    asm(TILEMUL_EXTENSIONS "udot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }
};

struct Bfloat16Pairs : OneInstruction<DType::bfloat16, kNeonBf16> {
  static constexpr const char* kName = "bfdot";
  static TILEMUL_INLINE F32 step(U32 a, U32 b, F32 sum) {
    asm(TILEMUL_EXTENSIONS "bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }
};

struct MixedQuads : OneInstruction<DType::uint8, kNeonI8mm> {
  static TILEMUL_INLINE U32 step(U32 a, U32 b, U32 sum) {
    asm(TILEMUL_EXTENSIONS "usdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }
};

// A matrix instruction does the work of two dot products, less that of pairing its operands. Single
// rows and the dot kernel keep to the dot product, which gives the same bits.
template <class Dot, Features Needs>
struct Matrices : Dot {
  static constexpr Features kNeeds = Dot::kNeeds | Needs;
  static constexpr int kSteps = 2;
  static constexpr double kSlots = 0.7;
};

#define TILEMUL_MATRICES(Name, Dot, Needs, Sum, instruction, lanes)         \
  struct Name : Matrices<Dot, Needs> {                                      \
    static constexpr const char* kName = #instruction;                      \
    static TILEMUL_INLINE Sum step_matrices(U32 a, U32 b, Sum sum) {        \
      asm(TILEMUL_EXTENSIONS #instruction " %0.4s, %1." lanes ", %2." lanes \
          : "+w"(sum)                                                       \
          : "w"(a), "w"(b));                                                \
      return sum;                                                           \
    }                                                                       \
  }
TILEMUL_MATRICES(SignedMatrices, SignedQuads, kNeonI8mm, U32, smmla, "16b");
TILEMUL_MATRICES(UnsignedMatrices, UnsignedQuads, kNeonI8mm, U32, ummla, "16b");
TILEMUL_MATRICES(MixedMatrices, MixedQuads, kNeonI8mm, U32, usmmla, "16b");
TILEMUL_MATRICES(Bfloat16Matrices, Bfloat16Pairs, kNeonBf16Matrices, F32, bfmmla, "8h");

// With the operands exchanged, the instruction sums the transposed matrix.
struct ExchangedMatrices : Exchanged<MixedMatrices> {
  static constexpr bool kTransposes = true;
  static TILEMUL_INLINE U32 step_matrices(U32 a, U32 b, U32 sum) {
    return MixedMatrices::step_matrices(b, a, sum);
  }
};

constexpr Family kFamilies[] = {
    dot_product_family<SignedMatrices>(DType::int8, DType::int8),
    dot_product_family<UnsignedMatrices>(DType::uint8, DType::uint8),
    dot_product_family<MixedMatrices>(DType::uint8, DType::int8),
    dot_product_family<ExchangedMatrices>(DType::int8, DType::uint8),
    dot_product_family<Bfloat16Matrices>(DType::bfloat16, DType::bfloat16),
    with_quantized<Int8Inputs<OneByOne<SignedQuads>>>(
        dot_product_family<SignedQuads>(DType::int8, DType::int8)),
    dot_product_family<UnsignedQuads>(DType::uint8, DType::uint8),
    dot_product_family<Bfloat16Pairs>(DType::bfloat16, DType::bfloat16)};

}  // namespace

namespace neon {
extern const Families k_packs = families_of(kFamilies);
}

}  // namespace tilemul
