// Real numbers times int8 weights that have a scale for each group of inputs. A group is summed
// without its scale, which then multiplies the sum.
#pragma once

#include "kernels/ahead.h"
#include "kernels/arithmetic.h"
#include "kernels/storage.h"

namespace tilemul {
namespace {

typedef std::int32_t I32 __attribute__((vector_size(kVectorBytes)));
typedef std::int16_t I16 __attribute__((vector_size(kVectorBytes)));

TILEMUL_INLINE F32 as_floats(I32 whole) { return __builtin_convertvector(whole, F32); }
TILEMUL_INLINE F32 read_scale(const char* from) {
  return (F32)((U32)splat<I16>(load<std::int16_t>(from)) << 16);
}

// The lanes, combined by an operation that commutes.
template <class Combine>
TILEMUL_INLINE float across_lanes(F32 lanes, Combine combine) {
  Granule parts[kGranules];
  split(lanes, parts);
  TILEMUL_UNROLL for (int g = 1; g < kGranules; ++g) parts[0] = combine(parts[0], parts[g]);
  const Granule all = parts[0], two = combine(all, Granule{all[2], all[3], all[2], all[3]});
  return combine(two, Granule{two[1], two[1], two[3], two[3]})[0];
}

constexpr int kVectorsOfGroup = kScaleGroup / kWords;

// Inputs stay as they are, and weights become float32.
struct FloatTerms {
  using V = F32;
  static constexpr int kPerWord = 1;
  static constexpr bool kScalesInputs = false;

  static TILEMUL_INLINE void pack_group(F32 (&x)[kVectorsOfGroup], bool, char* words, char*) {
    std::memcpy(words, x, sizeof x);
  }
  static TILEMUL_INLINE V widen(const char* weights) {
    return as_floats((I32)(extend_bytes(weights) << 24) >> 24);
  }
  // Of the four weights in each word.
  static TILEMUL_INLINE V part(U32 quads, int i) {
    return as_floats((I32)(quads << (24 - 8 * i)) >> 24);
  }
  static TILEMUL_INLINE V product(V a, V b) { return a * b; }
  static TILEMUL_INLINE V step(V a, V b, V sum) { return multiply_add(a, b, sum); }
  static TILEMUL_INLINE void step_two(V a, const V (&b)[2], V (&sums)[2]) {
    sums[0] = step(a, b[0], sums[0]), sums[1] = step(a, b[1], sums[1]);
  }
  static TILEMUL_INLINE F32 total(V sum) { return sum; }
};

// Both become pairs of int16. The inputs of a group share a power of two, which leaves 15 bits to
// the largest: a hundredth of the weights' own error. 8 bits would double that error, and more
// beside an outlier, for a tenth less time.
template <class Instruction>
struct PairTerms : Instruction {
  using V = U32;
  static constexpr int kPerWord = 2;
  static constexpr bool kScalesInputs = true;

  static TILEMUL_INLINE void pack_group(F32 (&x)[kVectorsOfGroup], bool for_panels, char* words,
                                        char* scale) {
    const auto larger = [](auto a, auto b) {  // as integers, of which a NaN is the largest
      using Bits = decltype(a < b);
      return (decltype(a))((Bits)a > (Bits)b ? (Bits)a : (Bits)b);
    };
    F32 sizes = (F32)((U32)x[0] & 0x7fffffff);
    TILEMUL_UNROLL for (int i = 1; i < kVectorsOfGroup; ++i) {
      sizes = larger(sizes, (F32)((U32)x[i] & 0x7fffffff));
    }
    const float largest = across_lanes(sizes, larger);
    const I32 bits = splat<I32>(load<std::int32_t>(reinterpret_cast<const char*>(&largest)));
    // One that would round up to 2^15 takes the next exponent.
    const I32 wanted = (I32)(((U32)bits + 0x100) & 0xff800000), least = splat<I32>(15 << 23);
    const I32 power = (wanted > least ? wanted : least) - (14 << 23);
    store(scale, (power | (bits > 0x7f7fffff))[0]);  // all bits set are a NaN
    const F32 inverse = (F32)((254 << 23) - power);
    TILEMUL_UNROLL for (F32& vector : x) {
      // Adding this leaves the nearest whole number in the lowest bits.
      vector = multiply_add(vector, inverse, splat<F32>(0x1.8p23f));
      if (for_panels) vector = shuffle<0, 2, 1, 3>(vector, vector);
    }
    typedef std::int32_t Two __attribute__((vector_size(2 * kVectorBytes)));
    TILEMUL_UNROLL for (int i = 0; i < kVectorsOfGroup; i += 2) {
      Two two;
      std::memcpy(&two, &x[i], sizeof two);
      store(words + i / 2 * kVectorBytes, __builtin_convertvector(two, I16));
    }
  }
  static TILEMUL_INLINE V widen(const char* weights) {
    return widen_bytes<true>(load<Halves>(weights));
  }
  // The first and third, or the second and fourth.
  static TILEMUL_INLINE V part(U32 quads, int i) { return (V)((I16)(i ? quads : quads << 8) >> 8); }
  static TILEMUL_INLINE F32 total(V sum) { return as_floats((I32)sum); }
};

template <class Terms>
struct Scaled {
  using V = typename Terms::V;
  static constexpr int kSteps = kScaleGroup / Terms::kPerWord, kGroupBytes = 4 * kSteps;
  // In a panel, a step is two vectors. Each group's steps end with one of scales.
  static constexpr Int kStepBytes = 2 * kVectorBytes, kPanelGroupBytes = (kSteps + 1) * kStepBytes;

  template <class Stored>
  static void pack_row(const InputRow& row) {
    const char* from = row.x;
    char *words = row.words, *scale = row.scales;
    const Int tile_rows = row.tile_rows;
    const bool for_panels = row.is_for_panels;
    for (Int left = row.depth; left > 0; left -= kScaleGroup) {
      char padded[kScaleGroup * Stored::kBytes];
      if (__builtin_expect(left < kScaleGroup, 0)) {
        std::memset(padded, 0, sizeof padded);
        from = static_cast<char*>(std::memcpy(padded, from, left * Stored::kBytes));
      }
      F32 x[kVectorsOfGroup];
      TILEMUL_UNROLL for (F32& vector : x) {
        vector = Stored::read(from), from += kWords * Stored::kBytes;
      }
      Terms::pack_group(x, for_panels, words, scale);
      words += tile_rows * kGroupBytes, scale += tile_rows * 4;
    }
  }

  // Four words from each of a vector's worth of rows, with a lane for each row.
  static TILEMUL_INLINE void read_across(const char* from, Int row_bytes, U32 (&words)[4]) {
    TILEMUL_UNROLL for (int i = 0; i < 4; ++i) {
      Granule parts[kGranules];
      TILEMUL_UNROLL for (int g = 0; g < kGranules; ++g) {
        parts[g] = load<Granule>(from + (4 * g + i) * row_bytes);
      }
      words[i] = (U32)join(parts);
    }
    transpose_granules(words);
  }

  static void pack_panel(const ScaledBox& box, char* panel) {
    constexpr int kParts = 4 / Terms::kPerWord;
    const Int groups = box.groups, row_bytes = box.row_bytes;
    U32 words[4];
    for (int half = 0; half < 2; ++half, panel += kVectorBytes) {
      const char* from = box.values + half * kWords * row_bytes;
      for (char* to = panel; to != panel + groups * kPanelGroupBytes; to += kStepBytes) {
        TILEMUL_UNROLL for (int k = 0; k < kScaleGroup; k += 16, from += 16) {
          read_across(from, row_bytes, words);
          TILEMUL_UNROLL for (int i = 0; i < 4 * kParts; ++i, to += kStepBytes) {
            store(to, Terms::part(words[i / kParts], i % kParts));
          }
        }
      }
      from = box.scales + half * kWords * box.scale_row_bytes;
      for (Int first = 0; first < groups; first += kScalesReadAtOnce) {
        read_across(from + 2 * first, box.scale_row_bytes, words);
        TILEMUL_UNROLL for (int i = 0; i < kScalesReadAtOnce; ++i) {
          if (first + i == groups) break;
          store(panel + (first + i + 1) * kPanelGroupBytes - kStepBytes,
                i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
        }
      }
    }
  }

  // The inputs' scale comes first: the product of the two could underflow.
  static TILEMUL_INLINE F32 add_group(V sum, const char* x_scale, F32 scale, F32 to) {
    const F32 total = Terms::total(sum);
    return multiply_add(Terms::kScalesInputs ? total * load<float>(x_scale) : total, scale, to);
  }

  // The registers hold one group's sums, so the totals need as many again, or else memory.
  template <int Rows>
  static void tiles(const ScaledSweep& s) {
    Ahead<kLinesPerFetch> ahead(s);
    const char *x = s.words, *x_scales = s.scales;
    const char* const end = s.panel + s.weights.groups * kPanelGroupBytes;
    char *c = s.sums, *out = s.out;
    const Int out_row_bytes = s.out_row_bytes;
    const auto each = [](auto body) __attribute__((always_inline)) {
      TILEMUL_UNROLL for (int i = 0; i < 2 * Rows; ++i) body(i / 2, i % 2);
    };
    for (Int tile = 0; tile < s.tiles; ++tile, c += Rows * kStepBytes) {
      F32 totals[Rows][2];
      if (s.resumes) {
        each([&](int i, int j) { totals[i][j] = load<F32>(c + (2 * i + j) * kVectorBytes); });
      } else {
        each([&](int i, int j) { totals[i][j] = F32{}; });
      }
      for (int i = 0; out && i < Rows; ++i) __builtin_prefetch(out + i * out_row_bytes, 1);
      for (const char* b = s.panel; b != end; b += kStepBytes, x_scales += 4 * Rows) {
        V sums[Rows][2];
        TILEMUL_UNROLL for (int step = 0; step < kSteps; ++step) {
          if (step % kStepsPerFetch == 0) ahead.fetch();
          const V weights[2] = {load<V>(b + step * kStepBytes),
                                load<V>(b + step * kStepBytes + kVectorBytes)};
          TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
            const V a = (V)splat<U32>(load<std::uint32_t>(x + i * kGroupBytes + 4 * step));
            if (step) Terms::step_two(a, weights, sums[i]);
            if (!step) TILEMUL_UNROLL for (int j : {0, 1}) sums[i][j] = Terms::product(a, weights[j]);
          }
          asm volatile("" : "+r"(x), "+r"(b));  // no loads hoisted into spills
        }
        x += Rows * kGroupBytes, b += kSteps * kStepBytes;
        const F32 scales[2] = {load<F32>(b), load<F32>(b + kVectorBytes)};
        if constexpr (kRegisters < 32) asm("" : "+m"(totals));
        each([&](int i, int j) {
          totals[i][j] = add_group(sums[i][j], x_scales + 4 * i, scales[j], totals[i][j]);
        });
        if constexpr (kRegisters < 32) asm("" : "+m"(totals));
      }
      if (!out) {
        each([&](int i, int j) { store(c + (2 * i + j) * kVectorBytes, totals[i][j]); });
        continue;
      }
      const char* const bias = s.bias;
      each([&](int i, int j) {
        const F32 added = bias ? load<F32>(bias + j * kVectorBytes) : F32{};
        store(out + i * out_row_bytes + j * kVectorBytes, totals[i][j] + added);
      });
      out += Rows * out_row_bytes;
    }
  }

  // With the lanes along the inputs, for `Outputs` rows of weights that lie `apart` rows apart.
  template <int Rows, int Outputs>
  static TILEMUL_INLINE void dot_tile(const ScaledSweep& s, Int output, Int apart) {
    constexpr int kVectors = kSteps / kWords, kBytesAhead = 512;
    const ScaledBox& box = s.weights;
    const char *values[Outputs], *scales[Outputs];
    F32 totals[Outputs][Rows] = {};
    TILEMUL_UNROLL for (int j = 0; j < Outputs; ++j) {
      values[j] = box.values + (output + j * apart) * box.row_bytes;
      scales[j] = box.scales + (output + j * apart) * box.scale_row_bytes;
    }
    const char *x = s.words, *x_scales = s.scales;
    for (Int g = 0; g < box.groups; ++g, x += Rows * kGroupBytes, x_scales += 4 * Rows) {
      TILEMUL_UNROLL for (int j = 0; j < Outputs; ++j) {
        const char* const from = values[j] + g * kScaleGroup;
        __builtin_prefetch(from + kBytesAhead);
        V weights[kVectors];
        TILEMUL_UNROLL for (int v = 0; v < kVectors; ++v) {
          weights[v] = Terms::widen(from + v * kWords * Terms::kPerWord);
        }
        const F32 scale = read_scale(scales[j] + 2 * g);
        TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
          V sum = Terms::product(load<V>(x + i * kGroupBytes), weights[0]);
          TILEMUL_UNROLL for (int v = 1; v < kVectors; ++v) {
            sum = Terms::step(load<V>(x + i * kGroupBytes + v * kVectorBytes), weights[v], sum);
          }
          totals[j][i] = add_group(sum, x_scales + 4 * i, scale, totals[j][i]);
        }
      }
    }
    TILEMUL_UNROLL for (int j = 0; j < Outputs; ++j) {
      const std::uint64_t column = output + j * apart;
      char* const c = s.sums + column / (2 * kWords) * Rows * kStepBytes + column % (2 * kWords) * 4;
      TILEMUL_UNROLL for (int i = 0; i < Rows; ++i) {
        const float total = across_lanes(totals[j][i], [](Granule a, Granule b) { return a + b; });
        store(c + i * kStepBytes, s.resumes ? load<float>(c + i * kStepBytes) + total : total);
      }
    }
  }

  template <int Rows>
  static void dots(const ScaledSweep& s) {
    // One stream through memory is a tenth slower than four.
    constexpr int kStreams = Rows <= 2 ? 4 : 2;
    const Int each = s.weights.rows / kStreams;
    for (Int output = 0; output < each; ++output) dot_tile<Rows, kStreams>(s, output, each);
  }

  template <class Stored>
  static void write_row(const OutputRow& row) {
    const char *sums = row.sums, *bias = row.bias;
    char* out = row.out;
    Int left = row.columns;
    for (int half = 0; left > 0; left -= kWords, half ^= 1) {
      F32 value = load<F32>(sums);
      sums += half ? row.panel_bytes - kVectorBytes : kVectorBytes;
      if (__builtin_expect(left < kWords, 0)) {
        char whole[kVectorBytes];
        Stored::write(whole, bias ? value + Stored::read_some(bias, left) : value);
        return (void)std::memcpy(out, whole, left * Stored::kBytes);
      }
      if (bias) value += Stored::read(bias), bias += kWords * Stored::kBytes;
      Stored::write(out, value), out += kWords * Stored::kBytes;
    }
  }

  static void widen(const ScaledBox& box, char* panels) {
    const Int panel_bytes = box.rows * kStepBytes;
    for (Int row = 0; row < box.rows; ++row) {
      const char* from = box.values + row * box.row_bytes;
      char* to = panels + row * kStepBytes;
      for (Int g = 0; g < box.groups; ++g) {
        const F32 scale = read_scale(box.scales + row * box.scale_row_bytes + 2 * g);
        TILEMUL_UNROLL for (int v = 0; v < kVectorsOfGroup; ++v, from += kWords) {
          store(to + v % 2 * kVectorBytes, FloatTerms::widen(from) * scale);
          if (v % 2) to += panel_bytes;
        }
      }
    }
  }

  template <class Stored>
  static constexpr ScaledKernels::OfType kOfType = {pack_row<Stored>, write_row<Stored>};

  static constexpr ScaledKernels kKernels = {
      kOfType<Plain<4>>,
      kOfType<Half<DType::float16>>,
      kOfType<Half<DType::bfloat16>>,
      pack_panel,
      {nullptr, nullptr, tiles<3>, tiles<4>, tiles<5>, tiles<6>},
      {dots<1>, dots<2>, dots<3>, dots<4>},
      widen};
};

}  // namespace
}  // namespace tilemul
