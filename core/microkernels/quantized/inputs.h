// The three types in which inputs meet quantized weights: float32, int16 and int8. Each says how a
// quantization block of inputs is rounded, and how the weights' bytes are brought to the same type.
#pragma once

#include "microkernels/storage.h"
#include "microkernels/weight_format.h"

namespace tilemul {
namespace {

typedef std::int32_t I32 __attribute__((vector_size(kVectorBytes)));
typedef std::uint16_t U16 __attribute__((vector_size(kVectorBytes)));

template <class Format>
constexpr int kZeroPoint = 1 << (Format::kBits - 1);
template <class Format>
constexpr int kBlockBytes = kPanelRows * kQuantBlock * Format::kBits / 8;

constexpr int kVectorsOfBlock = kQuantBlock / kWords;
using InputBlock = F32[kVectorsOfBlock];

TILEMUL_INLINE F32 as_floats(F32 x) { return x; }
TILEMUL_INLINE F32 as_floats(U32 whole) { return __builtin_convertvector((I32)whole, F32); }

TILEMUL_INLINE F32 read_scales(const char* from) { return (F32)(extend(load<Halves>(from)) << 16); }

template <int ZeroPoint>
TILEMUL_INLINE U32 as_signed(U32 quads) {
  typedef std::uint8_t Bytes __attribute__((vector_size(kVectorBytes)));
  return (U32)((Bytes)quads - std::uint8_t{ZeroPoint});
}

// The lanes, combined by an operation that commutes.
template <class Combine>
TILEMUL_INLINE Vec128 across_lanes(F32 lanes, Combine combine) {
  Vec128 parts[kVec128s];
  split(lanes, parts);
  TILEMUL_UNROLL for (int g = 1; g < kVec128s; ++g) parts[0] = combine(parts[0], parts[g]);
  const Vec128 all = parts[0], two = combine(all, Vec128{all[2], all[3], all[0], all[1]});
  return combine(two, Vec128{two[1], two[0], two[3], two[2]});
}

// The largest magnitude in a block, and if asked, of the sums of its even and odd neighbours. They
// are compared as integers, so that a NaN is the largest.
TILEMUL_INLINE F32 largest_magnitude(const InputBlock& x, bool of_neighbours_too) {
  const auto larger = [](auto a, auto b) {
    using Bits = decltype(a < b);
    return (decltype(a))((Bits)a > (Bits)b ? (Bits)a : (Bits)b);
  };
  F32 sizes = splat<F32>(0x1p-112f);  // whose inverse leaves room for 15 bits
  TILEMUL_UNROLL for (F32 vector : x) {
    sizes = larger(sizes, (F32)((U32)vector & 0x7fffffff));
    if (!of_neighbours_too) continue;
    sizes = larger(sizes, (F32)((U32)(vector + shuffle<1, 0, 3, 2>(vector, vector)) & 0x7fffffff));
  }
  return splat<F32>(across_lanes(sizes, larger)[0]);
}

// Adding this leaves the nearest whole number in the lowest bits.
constexpr float kRounder = 0x1.8p23f;

// Stores the lowest bits of each word. Narrowed to bytes in one step, GCC would move them singly.
template <int Bits>
TILEMUL_INLINE void store_lowest(char* to, const InputBlock& x) {
  typedef std::int32_t Words __attribute__((vector_size(4 * kQuantBlock)));
  typedef std::int16_t Shorts __attribute__((vector_size(2 * kQuantBlock)));
  typedef std::int8_t Bytes __attribute__((vector_size(kQuantBlock)));
  Words words;
  std::memcpy(&words, x, sizeof words);
  const Shorts shorts = __builtin_convertvector(words, Shorts);
  const Bytes bytes = __builtin_convertvector(shorts, Bytes);
  std::memcpy(to, Bits == 8 ? static_cast<const void*>(&bytes) : &shorts, Bits * kQuantBlock / 8);
}

// How a tile sums a quantization block, for one row and two vectors: in words, from an offset on.
template <class Instruction>
struct WholeSums {
  template <class V>
  static TILEMUL_INLINE void start(V a, const V (&b)[2], std::uint32_t offset, V (&sums)[2]) {
    sums[0] = sums[1] = (V)splat<U32>(offset);
    Instruction::step_two(a, b, sums);
  }
  template <class V>
  static TILEMUL_INLINE void step_two(V a, const V (&b)[2], V (&sums)[2]) {
    Instruction::step_two(a, b, sums);
  }
  template <class V>
  static TILEMUL_INLINE V finish(V sum, std::uint32_t /*offset*/) {
    return sum;
  }
};

// Adds to an instruction the default way to multiply one input by two vectors of weights. Those of
// AVX2 define their own, in a faster order.
template <class Instruction>
struct OneByOne : Instruction {
  template <class V>
  static TILEMUL_INLINE void step_two(V a, const V (&b)[2], V (&sums)[2]) {
    sums[0] = Instruction::step(b[0], a, sums[0]), sums[1] = Instruction::step(b[1], a, sums[1]);
  }
  template <int WeightBits>
  using SumsFor = WholeSums<OneByOne>;
};

struct MultiplyAdd {
  static TILEMUL_INLINE F32 step(F32 a, F32 b, F32 sum) { return multiply_add(a, b, sum); }
};

// Inputs stay as they are, and weights become float32.
struct FloatInputs : OneByOne<MultiplyAdd> {
  using V = F32;
  static constexpr int kKr = 1, kBits = 32;

  // A block is summed before its weights' scale shrinks it, so huge inputs are shrunk first.
  static TILEMUL_INLINE void quantize(InputBlock& x, int, char* words, InputScale& block) {
    const bool is_huge = largest_magnitude(x, false)[0] > 0x1p114f;
    block = {is_huge ? 0x1p14f : 1, 0};
    TILEMUL_UNROLL for (F32& vector : x) vector *= is_huge ? 0x1p-14f : 1;
    std::memcpy(words, x, sizeof x);
  }
  // The weights for step `i` of those that words of four unsigned bytes make.
  template <int ZeroPoint>
  static TILEMUL_INLINE V part(U32 quads, int i) {
    return as_floats((U32)((I32)(as_signed<ZeroPoint>(quads) << (24 - 8 * i)) >> 24));
  }
};

// Rounds a block to whole numbers, in the lowest bits of each word. The weights keep their zero
// point, so each sum starts from the offset that this returns, which takes it away again.
TILEMUL_INLINE std::uint32_t round_block(InputBlock& x, F32 factor, int zero_point) {
  U32 sum = (U32)splat<F32>(kRounder) * -unsigned(kVectorsOfBlock);
  TILEMUL_UNROLL for (F32& vector : x) {
    vector = multiply_add(vector, factor, splat<F32>(kRounder));
    sum += (U32)vector;
  }
  const auto add = [](Vec128 a, Vec128 b) { return (Vec128)((FourWords)a + (FourWords)b); };
  return ((FourWords)across_lanes((F32)sum, add))[0] * -unsigned(zero_point);
}

// Both become int16. The inputs' scale is a power of two, which leaves 15 bits to the largest.
template <class Instruction>
struct Int16Inputs : Instruction {
  using V = U32;
  static constexpr int kKr = 2, kBits = 15;

  static TILEMUL_INLINE void quantize(InputBlock& x, int zero_point, char* words,
                                      InputScale& block) {
    const U32 bits = (U32)largest_magnitude(x, false);
    // One that would round up to 2^15 takes the next exponent.
    const U32 power = ((bits + 0x100) & 0xff800000) - (14 << 23);
    block.scale = ((F32)(power | (U32)((I32)bits > 0x7f7fffff)))[0];  // all bits set are a NaN
    block.offset = round_block(x, (F32)((254 << 23) - power), zero_point);
    TILEMUL_UNROLL for (F32& vector : x) vector = shuffle<0, 2, 1, 3>(vector, vector);
    store_lowest<16>(words, x);
  }
  // A word's first and third weights, or its second and fourth. `quantize` orders the inputs so.
  template <int ZeroPoint>
  static TILEMUL_INLINE V part(U32 quads, int i) {
    return i ? (V)((U16)quads >> 8) : quads & 0x00ff00ff;
  }
};

// Inputs become int8 too. Where the instruction would saturate, no two adjacent inputs may add up
// to more than 128, which costs a fraction of a bit.
template <class Instruction>
struct Int8Inputs : Instruction {
  using V = U32;
  static constexpr int kKr = 4, kBits = 8;
  static constexpr bool kTakesUnsigned = Instruction::kPacked == DType::uint8;

  static TILEMUL_INLINE void quantize(InputBlock& x, int zero_point, char* words,
                                      InputScale& block) {
    const float largest = largest_magnitude(x, Instruction::kSaturates)[0];
    constexpr float kMost = 126;  // which leaves room to round up, and is even for equal pairs
    block.scale = largest * (1 / kMost) + (largest - largest);  // an infinity gives a NaN
    block.offset = round_block(x, splat<F32>(kMost / largest), kTakesUnsigned ? zero_point : 0);
    store_lowest<8>(words, x);
  }
  template <int ZeroPoint>
  static TILEMUL_INLINE V part(U32 quads, int) {
    return kTakesUnsigned ? quads : as_signed<ZeroPoint>(quads);
  }
};

template <class Inputs, class Stored>
void quantize_row(const QuantizeArgs& row) {
  constexpr int kInputBytes = 4 * kQuantBlock / Inputs::kKr;
  const char* from = row.x;
  char* values = row.values;
  InputScale* scale = row.scales;
  const Int mr = row.mr;
  const int zero_point = row.zero_point;
  for (Int left = row.length; left > 0; left -= kQuantBlock) {
    char padded[kQuantBlock * Stored::kBytes];
    if (__builtin_expect(left < kQuantBlock, 0)) {
      std::memset(padded, 0, sizeof padded);
      from = static_cast<char*>(std::memcpy(padded, from, left * Stored::kBytes));
    }
    InputBlock x;
    TILEMUL_UNROLL for (F32& vector : x) {
      vector = Stored::read(from), from += kWords * Stored::kBytes;
    }
    Inputs::quantize(x, zero_point, values, *scale);
    values += mr * kInputBytes, scale += mr;
  }
}

}  // namespace
}  // namespace tilemul
