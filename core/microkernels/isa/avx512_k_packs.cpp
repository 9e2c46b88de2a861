// The dot-product instructions of AVX-512: VNNI, BF16 and AMX. In assembly, so that the compiler
// itself uses no extension, and each family needs only its own.
#include "microkernels/amx_tile.h"
#include "microkernels/k_packs.h"
#include "microkernels/quantized/amx_tile.h"

namespace tilemul {
namespace {

#ifdef TILEMUL_EMULATE_AVX512
// Out of line: SIMDe's loops would take minutes to compile into every tile.
#define TILEMUL_STEP(Sum, instruction, intrinsic, Register, Operand)     \
  static __attribute__((noinline)) Sum step(U32 a, U32 b, Sum sum) {     \
    return (Sum)simde##intrinsic((Register)sum, (Operand)a, (Operand)b); \
  }
#else
#define TILEMUL_STEP(Sum, instruction, intrinsic, Register, Operand) \
  static TILEMUL_INLINE Sum step(U32 a, U32 b, Sum sum) {            \
    asm(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));    \
    return sum;                                                      \
  }
#endif

struct Quads : OneInstruction<DType::uint8, kAvx512Vnni> {
  static constexpr const char* kName = "vpdpbusd";
  TILEMUL_STEP(U32, vpdpbusd, _mm512_dpbusd_epi32, simde__m512i, simde__m512i)
};

struct Pairs : OneInstruction<DType::int16, kAvx512Vnni> {
  static constexpr const char* kName = "vpdpwssd";
  TILEMUL_STEP(U32, vpdpwssd, _mm512_dpwssd_epi32, simde__m512i, simde__m512i)
};

struct Bfloat16Pairs : OneInstruction<DType::bfloat16, kAvx512Bf16> {
  static constexpr const char* kName = "vdpbf16ps";
  TILEMUL_STEP(F32, vdpbf16ps, _mm512_dpbf16_ps, simde__m512, simde__m512bh)
};

// AMX's families take their packers from those above.
template <class Instruction, DType OfA, DType OfB>
constexpr StoredKernels kAmxKernels = [] {
  using Math =
      std::conditional_t<is_integer(OfA), IntegerKPacks<Instruction>, FloatKPacks<Instruction>>;
  const StoredKernels& on_vectors = dot_product_family<Instruction>(OfA, OfB).stored[0];
  StoredKernels kernels{};
  kernels.type = on_vectors.type, kernels.pack = on_vectors.pack;
  kernels.interleave = on_vectors.interleave;
  TileTable& table = kernels.tiles[int(Kernel::outer)];
  table.of_any_height[0] = AmxTile<Math, OfA, OfB, 0>::run;
  table.of_any_height[1] = AmxTile<Math, OfA, OfB, 1>::run;
  table.of_any_height[2] = AmxTile<Math, OfA, OfB, 2>::run;
  table.most_rows = 2 * kTileRows;
  return kernels;
}();

using Bytes = Int8Inputs<OneByOne<Quads>>;

template <class Format>
constexpr WeightFormat amx_format() {
  WeightFormat format = format_record<Format, Bytes>();
  format.multiply = AmxQuantizedTile<Format, Bytes>::run;
  return format;
}
constexpr WeightFormat kAmxFormats[] = {amx_format<Int8>(), amx_format<Int4>()};
static_assert(std::size(kAmxFormats) == std::size(kWeightFormats<Bytes>));

constexpr QuantizedKernels kAmxQuantized = [] {
  QuantizedKernels kernels = kQuantizedKernels<Bytes>;
  kernels.mr = kTileRows, kernels.formats = kAmxFormats;
  kernels.least_rows = 12;  // with fewer, VNNI's tiles keep up with memory
  return kernels;
}();

template <DType OfA, DType OfB>
constexpr Family amx_family(const char* instruction, const QuantizedKernels* quantized = nullptr) {
  using OnVectors = std::conditional_t<is_integer(OfA), Quads, Bfloat16Pairs>;
  Family family = dot_product_family<OnVectors>(OfA, OfB);
  family.instruction = instruction, family.needs |= is_integer(OfA) ? kAmxInt8 : kAmxBf16;
  family.stored = &kAmxKernels<OnVectors, OfA, OfB>, family.quantized = quantized;
  // At its peak, AMX is eight times as fast as two vector units. Half of that is assumed.
  family.steps = kTileRows, family.slots = 0.25;
  return family;
}

constexpr Family kFamilies[] = {
    amx_family<DType::int8, DType::uint8>("tdpbsud", &kAmxQuantized),
    amx_family<DType::uint8, DType::int8>("tdpbusd"),
    amx_family<DType::int8, DType::int8>("tdpbssd"),
    amx_family<DType::uint8, DType::uint8>("tdpbuud"),
    amx_family<DType::bfloat16, DType::bfloat16>("tdpbf16ps"),
    with_quantized<Bytes>(dot_product_family<Quads>(DType::uint8, DType::int8)),
    dot_product_family<Exchanged<Quads>>(DType::int8, DType::uint8),
    with_quantized<Int16Inputs<OneByOne<Pairs>>>(
        dot_product_family<Pairs>(DType::int16, DType::int16)),
    dot_product_family<Bfloat16Pairs>(DType::bfloat16, DType::bfloat16)};

}  // namespace

namespace avx512 {
extern const Families k_packs = families_of(kFamilies);
}

}  // namespace tilemul
