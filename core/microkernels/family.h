// What an instruction set provides. Plain data only: an inline function shared with the kernel
// files could be linked in a version that this CPU cannot run. All offsets are in bytes.
#pragma once

#include <vector>

#include "base/dtype.h"

namespace tilemul {

enum class Kernel : std::uint8_t {
  outer,     // lanes along N; A is broadcast
  lanewise,  // lanes along the batch
  dot,       // lanes along K
  sliding,   // lanes along M, for a window with few weights; B is broadcast
};
constexpr int kKernels = 3;  // that have a TileTable

// A micro-kernel finds a cache block through tables of offsets: a BatchOffset for each matrix of
// its batch, a Row for each row, a Column for each column of tiles, and a Segment for each run of
// evenly spaced steps of K.
struct BatchOffset {
  Int a, b, c;
};
struct Row {
  Int a, c;
};
struct Segment {
  Int a, b;
};

// Segments that a float32 tile sums apart from the others, so that rounding errors grow more
// slowly. A list of these ends with no segments.
struct Subtotal {
  Int segment_count, depth;
};

// A tile's worth of vectors; for the dot kernel, one column. The last vector may step back over
// its neighbour, so that ragged lanes need no mask.
struct Column {
  Int a, b, c;
  Int last, last_in_b;
};

// What a micro-kernel does as it writes a tile: c = alpha * sum + beta * c.
struct Epilogue {
  Scalar alpha, beta;
  bool scales, reads_c, conj_a, conj_b;
  // The operand, A or B, that is the number 1 when the other is only summed, or else -1.
  std::int8_t implicit_one = -1;
  // A float32 for each column, to add last. Only for a plan that `fuses_bias`.
  const char* bias = nullptr;
};

// Memory to prefetch. A list of these ends with a zero.
struct PrefetchRange {
  std::uintptr_t line, end;
};
constexpr int kStepsPerFetch = 4;
// The most cache lines that a tile prefetches at once. With vectors as wide as a line, it reads B
// so fast that it needs more, and most where it reads B in place.
constexpr int most_lines_per_fetch(int vector_bytes, bool b_is_packed) {
  return vector_bytes < 64 ? 2 : b_is_packed ? 4 : 8;
}

// One call of a micro-kernel: tiles of one shape, for every matrix, row of tiles and column of
// tiles. Each tile stays in registers over all segments, of `depth` steps each.
struct TileArgs {
  const char* a;
  const char* b;
  char* c;
  const BatchOffset* batch;
  const Row* rows;
  const Column* columns;
  const Segment* segments;
  Int batch_count, row_tiles, column_tiles, segment_count;
  Int depth, a_step, b_step;
  Int mr;             // only for kernels that take any height
  Int partial_lanes;  // of a narrow tile's only vector, or of the dot kernel's last
  bool b_is_whole;    // no vector of B steps back
  Int lines_per_fetch;
  PrefetchRange** prefetcher;  // the kernel moves it on
  Epilogue epilogue;
  const Subtotal* later_subtotals = nullptr;  // whose segments follow the first `segment_count`
  // Where a packing kernel finds B, with its lanes as far apart as C's. It writes `b`.
  const char* unpacked_b;
  Int unpacked_b_step;
};
using MicroKernel = void (*)(const TileArgs&);

constexpr int kMaxMr = 8;  // of tiles whose height is a constant
constexpr int kMaxNr = 4;
// A floating-point tile of at most so many rows takes a sum of at most so many terms one row at a
// time, since starting the whole tile would take longer than the sum.
constexpr int kMaxShallowRows = 2, kMaxShallowTerms = 4;

// by_shape[rows - 1][columns], null where the tile would not fit the registers. Zero columns mean
// a narrow tile: less than one vector.
struct TileTable {
  MicroKernel by_shape[kMaxMr][kMaxNr + 1];
  bool prefetches[kMaxMr][kMaxNr + 1];  // whether the tile's loop is unrolled, and has prefetches
  // Tiles that read B in place, and pack it as they go. They take one matrix, one axis of K, and an
  // A whose steps are adjacent.
  MicroKernel packing[kMaxMr][kMaxNr + 1];
  // Of one row, by columns, with each sum split over several accumulators to hide their latency.
  // That changes the order of the sum, so a plan takes these for all its tiles or for none.
  MicroKernel chained[3];
  // The B-stationary kernels by columns, for a cache block that is exactly `stationary_depth` deep.
  // They take each row as a tile.
  MicroKernel stationary[kMaxNr + 1];
  int stationary_depth;
  // In place of `by_shape`, where the height is a setting of the processor. Such a kernel makes
  // that setting in each call and then clears it, since other libraries have settings of their own.
  MicroKernel of_any_height[kMaxNr + 1];
  int most_rows;
};

// Outer kernels that hold all of B in registers, by [depth - 1][lanes - 1], where it fits. They
// take one segment and one column, each row as a tile, and evenly spaced rows and matrices.
constexpr int kMaxTinySide = 8;
// Whether the loop over the rows is unrolled: for the smallest square matrices, times squares or
// vectors.
constexpr bool unrolls_square(Int side, Int lanes) {
  return side > 1 && side <= 4 && (lanes == 1 || lanes == side);
}
struct TinyTable {
  MicroKernel by_shape[kMaxTinySide][kMaxTinySide];
};

// The sliding kernels, by [rows - 1][vectors]. They take at least one segment. Those of several
// rows are at most kMaxNr wide, and only for rows that lie one step of K apart.
constexpr int kMaxSlidingMr = 3, kMaxSlidingNr = 8;
struct SlidingTable {
  MicroKernel by_shape[kMaxSlidingMr][kMaxSlidingNr + 1];
};

// The offsets of a vector, or of an element, in an operand and in its packed copy.
struct Place {
  Int operand, packed;
};

// Copies a cache block between an operand and its packed copy: each of the vectors that make up the
// lanes, at each of the `places` that the other axes give.
struct Move {
  const Place* whole;      // vectors that are contiguous in the operand
  const Place* scattered;  // the others; `operand` indexes `lanes`
  const Int* lanes;        // each lane's offset in the operand, the last repeated to fill a vector
  const Place* places;
  Int whole_count, scattered_count, place_count;
  Int run;          // this many places in a row are contiguous in the operand
  Int step_stride;  // between the steps of K that are to share an element
  // Vectors that take every second element. Only float32 has them, and only to pack.
  const Place* alternate = nullptr;
  Int alternate_count = 0;
  // For the 3M method: the bytes from one packed plane to the next, and the sign of the imaginary
  // one.
  Int plane = 0;
  bool conjugates = false;
};
using MoveKernel = void (*)(const Move&, char* operand, char* packed);

// Norms of `count` runs of `length` elements, or of `count` adjacent columns of `length` rows.
struct NormArgs {
  const char* x;
  char* out;
  Int count, length, count_step, length_step;
  bool l2;  // else the largest magnitude
};

// The post-ops over finished sums: activation(sum * scale + bias + residual), in lines of `length`
// adjacent sums.
struct Line {
  Int sums, bias;
};
struct PostOpArgs {
  char* sums;
  const char* bias;  // null if there is none
  const Line* lines;
  Int line_count, length;
  bool bias_moves;  // along a line; if not, each line has one number
  Activation activation;
  // Each may be null. The first is laid out as the bias is, and the second as the sums are.
  const char *scale = nullptr, *residual = nullptr;
};

// A family's kernels for operands that are stored as one type. If that is not the packed type, the
// tiles read it in their streamed operand (B of `outer`, A of `dot`), and the packed type in the
// other.
struct StoredKernels {
  DType type;
  TileTable tiles[kKernels];
  MoveKernel pack, unpack;
  MoveKernel interleave;  // packs k-packs whose steps are not adjacent
  // These are null but for real floating-point types.
  void (*post_ops)(const PostOpArgs&);  // with a bias of this type
  void (*norms_across)(const NormArgs&);
  void (*norms_along)(const NormArgs&);
};

struct IndexKernels;
struct QuantizedKernels;
struct RowKernels;
struct SmallBlockKernels;
struct SoftmaxKernels;

// What a processor can do, as bits.
using Features = unsigned;
constexpr Features kAvx2 = 1, kAvx512 = 2, kAvx512Vnni = 4, kAvx512Bf16 = 8, kNeonDot = 16,
                   kNeonBf16 = 32, kAvxVnni = 64, kNeonI8mm = 128, kNeonBf16Matrices = 256,
                   kAmxInt8 = 512, kAmxBf16 = 1024;

// The micro-kernels that share one multiply-add, and so one packed form of their operands.
struct Family {
  const char* instruction;       // if it is a dot-product instruction
  Features needs;                // beyond those of its instruction set
  DType accumulator, packed[2];  // of A and B
  int kr = 1;             // a packed element holds this many steps of K, and is as wide as a sum
  int steps = 1;          // the packed elements of K that one instruction takes
  bool needs_seven_bits;  // in its unsigned operand, or else it would saturate
  int parts;              // registers for each sum
  double slots;           // the issue slots of a multiply-add, relative to a floating-point one
  // Its own packed type comes first. Types that it does not list are converted as they are packed.
  const StoredKernels* stored;
  int stored_count;
  // For the 3M method, by operand: complex numbers of this real type, as three planes. Or null.
  const StoredKernels* planes;
  const TinyTable* tiny;              // or null
  const SoftmaxKernels* softmax;      // of a real floating-point type's plain family
  const QuantizedKernels* quantized;  // or null
  const SlidingTable* sliding;        // of a real floating-point type's plain family
  const SlidingTable* maxima;         // for max pooling; only float32's has them
  void (*add)(char* sum, const char* term, Int bytes);
  void (*scale)(char* data, double factor, Int bytes);
};

struct Families {
  const Family* first;
  int count;
};

struct Isa {
  const char* name;
  Features needs;
  int vector_bytes;
  // Typical, not detected: blocking fixes the order of a sum, which may depend on the instruction
  // set but not on the machine.
  Int l2_bytes;
  const Families* plain[4];               // one family for each accumulator
  const Families* k_packs;                // those of dot-product instructions, the fastest first
  const SmallBlockKernels* small_blocks;  // by accumulator
  const IndexKernels* index;
  const RowKernels* rows;                        // of the row-wise operation
  double (*spin)(DType type, Int rounds);        // multiply-adds in registers; returns their flops
  float (*stream)(const char* data, Int bytes);  // reads and sums
};

// The best that this CPU runs, or the one that TILEMUL_ISA names.
const Isa& isa();

// The family that takes one step of K at a time. It packs operands of any type.
const Family& family_for(const Isa& target, DType accumulator);

// A family of dot-product instructions, and the instruction set that it belongs to.
struct DotProductFamily {
  const Isa* target;
  const Family* family;
};
// Those that this CPU runs, the fastest first: the target's own, and then a narrower set's.
std::vector<DotProductFamily> dot_product_families(const Isa& target);

// Whether its tiles are AMX's, in registers of their own. It then has only the outer kernel.
bool has_tile_registers(const Family& family);

// The family's `slots` on this processor, whose maker may matter.
double slots_of(const Family& family);

// Whether a core reads memory faster along one stream than along several, and its vectors are so
// wide that a single sum keeps up. On Zen 5 that gains 15-40% for four vectors, and little for one.
bool prefers_one_stream(const Isa& target);

// Null if only `convert` knows the format. Integers as wide as the packed type share its kernels.
const StoredKernels* kernels_for(const Family& family, Format format);

// Whether the format is the accumulator's own, or an integer as wide.
bool is_plain(const Isa& target, DType accumulator, Format format);

}  // namespace tilemul
