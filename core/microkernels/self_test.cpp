#include "microkernels/self_test.h"

#include <cstring>
#include <vector>

#include "base/convert.h"
#include "microkernels/weight_format.h"

namespace tilemul {
namespace {

constexpr Int kLanes = 16;
constexpr BatchOffset kOneMatrix{0, 0, 0};
constexpr Segment kOneSegment{0, 0};

// Whole numbers of the type, so that every sum is exact. Bytes take their whole range.
std::vector<std::int32_t> numbers(DType type, Int count, std::uint32_t seed) {
  std::vector<std::int32_t> values(count);
  for (std::int32_t& value : values) {
    seed = seed * 1664525 + 1013904223;
    value = std::int32_t(seed >> 24) - (is_signed(type) ? 128 : 0);
  }
  return values;
}

std::vector<char> stored_as(DType type, const std::vector<std::int32_t>& values) {
  std::vector<char> bytes(values.size() * size_of(type));
  convert(DType::int32, reinterpret_cast<const char*>(values.data()), type, bytes.data(),
          values.size());
  return bytes;
}

// B's k-packs are laid out by steps, and then by columns.
std::vector<std::int32_t> product_of(const std::vector<std::int32_t>& a,
                                     const std::vector<std::int32_t>& b, Int rows, Int columns,
                                     Int kr) {
  const Int terms = Int(a.size()) / rows;
  std::vector<std::int32_t> c(rows * columns);
  for (Int i = 0; i < rows * columns; ++i) {
    for (Int k = 0; k < terms; ++k)
      c[i] += a[i / columns * terms + k] * b[(k / kr * columns + i % columns) * kr + k % kr];
  }
  return c;
}

bool is_exact(const Family& family, Int height, int width) {
  constexpr Int kDepth = 35;  // two whole registers, and a part of one
  const Int columns = width ? width * kLanes : 5, last = width > 1 ? 4 * kLanes : 0;
  const auto a = numbers(family.packed[0], height * kDepth * family.kr, 1);
  const auto b = numbers(family.packed[1], columns * kDepth * family.kr, 2);
  const auto packed_a = stored_as(family.packed[0], a), packed_b = stored_as(family.packed[1], b);
  std::vector<char> c(4 * height * columns);
  std::vector<Row> rows;
  for (Int i = 0; i < height; ++i) rows.push_back({4 * i * kDepth, 4 * i * columns});
  const Column column{0, 0, 0, last, last};
  PrefetchRange nothing{}, *cursor = &nothing;
  TileArgs args{};
  args.a = packed_a.data(), args.b = packed_b.data(), args.c = c.data();
  args.batch = &kOneMatrix, args.rows = rows.data(), args.columns = &column,
  args.segments = &kOneSegment;
  args.batch_count = args.row_tiles = args.column_tiles = args.segment_count = 1;
  args.depth = kDepth, args.a_step = 4, args.b_step = 4 * columns, args.mr = height;
  args.partial_lanes = width ? 0 : columns, args.prefetcher = &cursor;
  family.stored->tiles[int(Kernel::outer)].of_any_height[width](args);
  return c == stored_as(family.accumulator, product_of(a, b, height, columns, family.kr));
}

// One tile of int8 weights, with scales of 1 and no zero point.
bool is_exact(const QuantizedKernels& kernels, Int height) {
  constexpr Int kBlocks = 3, kTerms = kBlocks * kQuantBlock, kColumns = kQuantizedNr * kPanelRows;
  const auto x = numbers(DType::int8, height * kTerms, 3),
             weights = numbers(DType::uint8, kColumns * kTerms, 4);
  const Int row_bytes = kBlocks * (kQuantBlock + sizeof(InputScale));
  std::vector<char> inputs(height * row_bytes), values(weights.size()), c(4 * height * kColumns);
  for (Int i = 0; i < height * kTerms; ++i)
    inputs[(i % kTerms / kQuantBlock * height + i / kTerms) * kQuantBlock + i % kQuantBlock] =
        char(x[i]);
  for (Int i = 0; i < height * kBlocks; ++i) {
    constexpr InputScale kUnscaled{1, 0};
    std::memcpy(&inputs[height * kTerms + i * sizeof kUnscaled], &kUnscaled, sizeof kUnscaled);
  }
  for (Int i = 0; i < kColumns * kTerms; ++i) {
    const Int step = i / (4 * kColumns), column = i / 4 % kColumns;
    values[column / kPanelRows * kPanelRows * kTerms + step * kPanelLineBytes +
           column % kPanelRows * 4 + i % 4] = char(weights[i]);
  }
  const auto scales = stored_as(DType::bfloat16, std::vector<std::int32_t>(kBlocks * kColumns, 1));
  const QuantizedMatrix matrix{values.data(), scales.data(), kColumns, kTerms, kBlocks};
  std::vector<Row> rows;
  for (Int i = 0; i < height; ++i) rows.push_back({i * row_bytes, 4 * i * kColumns});
  TileArgs args{};
  args.a = inputs.data(), args.b = reinterpret_cast<const char*>(&matrix), args.c = c.data();
  args.rows = rows.data(), args.row_tiles = height, args.depth = kBlocks;
  kernels.formats[0].multiply(args);
  return c == stored_as(DType::float32, product_of(x, weights, height, kColumns, 4));
}

}  // namespace

bool passes_self_test(const Family& family) {
  return is_exact(family, 31, 2) && is_exact(family, 16, 1) && is_exact(family, 3, 0) &&
         (!family.quantized || is_exact(*family.quantized, family.quantized->mr));
}

}  // namespace tilemul
