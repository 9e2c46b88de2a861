// What an instruction set provides. Plain data only: an inline function shared with the kernel
// files could be linked in a version that this CPU cannot run. All offsets are in bytes.
#pragma once

#include <vector>

#include "base/dtype.h"
#include "base/narrow_ints.h"

namespace tilemul {

enum class Kernel : std::uint8_t {
  outer,     // lanes along N; A is broadcast
  lanewise,  // lanes along the batch
  dot,       // lanes along K
};
constexpr int kKernels = 3;

// A box, as offsets: a site for each entry of its batch, and a segment for each run of its sum.
struct Site {
  Int a, b, c;
};
struct Row {
  Int a, c;
};
struct Segment {
  Int a, b;
};

// A tile's worth of vectors; for the dot kernel, one column. The last vector may step back over
// its neighbour, so that ragged lanes need no mask.
struct Column {
  Int a, b, c;
  Int last, last_in_b;
};

// c = alpha * sum + beta * c
struct Epilogue {
  Scalar alpha, beta;
  bool scales, reads_c, conj_a, conj_b;
  std::int8_t unit =
      -1;  // the operand, A or B, that is the number 1, when the other is only summed
};

// Memory to prefetch. A list of these ends with a zero.
struct Run {
  std::uintptr_t line, end;
};
constexpr int kStepsPerFetch = 4;
// The most that a tile fetches at once. Vectors of a whole line read B in place so fast that they
// need more.
constexpr int kLinesPerFetch = 2, kLinesPerLongFetch = 8;

// One kernel call: tiles of one shape, for every site, row tile and column tile. Each tile stays in
// registers over all segments, of `depth` steps each.
struct Sweep {
  const char* a;
  const char* b;
  char* c;
  const Site* sites;
  const Row* rows;
  const Column* columns;
  const Segment* segments;
  Int site_count, row_tiles, column_tiles, segment_count;
  Int depth, a_step, b_step;
  Int partial_lanes;  // of a narrow tile's only vector, or of the dot kernel's last
  bool b_is_whole;    // no vector of B steps back
  Int lines_per_fetch;
  Run** ahead;  // the kernel moves it on
  Epilogue epilogue;
};
using TileKernel = void (*)(const Sweep&);

constexpr int kMaxTileRows = 8;
constexpr int kMaxTileColumns = 4;
// Floating-point tiles so low take sums so short row by row. Taller ones share their start enough.
constexpr int kMaxShallowRows = 2, kMaxShallowTerms = 4;

// by_shape[rows - 1][columns], null where the tile would not fit the registers. Zero columns mean
// a narrow tile: less than one vector.
struct TileTable {
  TileKernel by_shape[kMaxTileRows][kMaxTileColumns + 1];
  // Of one row, by columns, with each sum split over several accumulators to hide their latency.
  // That changes the order of the sum, so a plan takes these for all its tiles or for none.
  TileKernel chained[3];
  // By columns, for a box of exactly this depth, if it is not 0. They take each row as a tile.
  TileKernel patches[kMaxTileColumns + 1];
  int patch_depth;
};

// Outer kernels that hold all of B in registers, by [depth - 1][lanes - 1], where it fits. They
// take one segment and one column, each row as a tile, and evenly spaced rows and sites.
constexpr int kMaxTinySide = 8;
// The smallest squares, times squares or vectors, are too short even for a loop over their rows.
constexpr bool unrolls_square(Int side, Int lanes) {
  return side > 1 && side <= 4 && (lanes == 1 || lanes == side);
}
struct TinyTable {
  TileKernel by_shape[kMaxTinySide][kMaxTinySide];
};

// Where something lies in an operand, and in its packed copy.
struct Place {
  Int operand, packed;
};

// Carries a box between an operand and its packed copy: every vector of lanes, at every place.
struct Move {
  const Place* whole;      // vectors that are contiguous in the operand
  const Place* scattered;  // the others; `operand` indexes `lanes`
  const Int* lanes;        // each lane's offset in the operand, the last repeated to fill a vector
  const Place* places;
  Int whole_count, scattered_count, place_count;
  Int run;           // this many places in a row are contiguous in the operand
  Int group_stride;  // between the steps of K that are to share an element
};
using MoveKernel = void (*)(const Move&, char* operand, char* packed);

// Norms of `count` runs of `length` elements, or of `count` adjacent columns of `length` rows.
struct NormSweep {
  const char* x;
  char* out;
  Int count, length, count_step, length_step;
  bool l2;  // else the largest magnitude
};

// The last pass over finished sums: activation(sum + bias), in lines of `length` adjacent sums.
struct Line {
  Int sums, bias;
};
struct LastSweep {
  char* sums;
  const char* bias;  // null if there is none
  const Line* lines;
  Int line_count, length;
  bool bias_moves;  // along a line; if not, each line has one number
  Activation activation;
};

// A family's kernels for operands that are stored as one type. If that is not the packed type, the
// tiles read it in their streamed operand (B of `outer`, A of `dot`), and the packed type in the
// other.
struct StoredKernels {
  DType type;
  TileTable tiles[kKernels];
  MoveKernel pack, unpack;
  MoveKernel interleave;  // packs groups of K whose steps are not adjacent
  // These are null but for real floating-point types.
  void (*last_pass)(const LastSweep&);  // with a bias of this type
  void (*norms_across)(const NormSweep&);
  void (*norms_along)(const NormSweep&);
};

// One call of a kernel for small blocks: some rows of every block in a run of block rows, times
// some vectors. A gather sums `by_column` into `by_row`, and applies the epilogue. A scatter is the
// transposed product: it adds alpha times its terms to `by_column`, within a range of columns.
struct BlockSweep {
  NarrowView starts, columns;
  NarrowView blocks;  // each entry's position among the values; no data if that is its own
  Int entries, first_row, end_row;
  const char* values;  // with `blocks`, the first of all; else the first block of `first_row`
  Int block_bytes, row_step, column_step;
  Int block_rows, block_columns;
  Int ragged_column, ragged_width;  // the block column that is cut short, or -1
  Int first_column, end_column;     // a scatter's range; the end is -1 if it has all columns
  char* by_row;                     // at `first_row`
  char* by_column;
  Int block_row_stride, row_stride, column_stride;
  Epilogue epilogue;
};
using BlockKernel = void (*)(const BlockSweep&);

// For each pair, c += alpha * a * b. The rows of b are contiguous, and so is all of c.
struct PairSweep {
  const char* a;
  const char* b;
  char* c;
  const Site* pairs;
  Int count, depth, a_row_step, a_step, b_step;
  Int next_row;  // about how far on the next block row of c lies, to be fetched
  Epilogue epilogue;
};
using PairKernel = void (*)(const PairSweep&);

constexpr int kMaxPairSide = 8;
constexpr int kMaxSmallSide = 16, kMaxSlabRows = 4, kSlabWidths = 7;
constexpr int kMaxWideVectors = 8, kMaxWideRows = 128;

// Null where there is none. The last index tells a gather (0) from a scatter.
struct SmallBlockKernels {
  // For one contiguous vector, by [rows - 1][columns - 1] of a block that is contiguous too.
  BlockKernel whole[kMaxSmallSide][kMaxSmallSide][2];
  // The same for a block of any height, whose rows fill a vector and reach into [i + 1] of them.
  BlockKernel wide[kMaxWideVectors][2];
  // For a slab of [rows - 1] of any block, times 2^[i] adjacent vectors.
  BlockKernel slabs[kMaxSlabRows][kSlabWidths][2];
  // The same for blocks of one element.
  BlockKernel singles[kSlabWidths][2];
  PairKernel pairs[kMaxPairSide];  // by [side - 1] of the result's blocks
};

// A panel of attention's scores: for each key `step` bytes, with a lane for each query. A score's
// weight is 2^(rate (score - maximum)).
struct SoftmaxSweep {
  char* scores;
  Int keys, step;
  double rate;
  void *maxima, *sums;  // by lane
};
struct Hidden {
  std::uint32_t key, seen;  // a bit for each lane that sees it
};

struct SoftmaxKernels {
  void (*hide)(const SoftmaxSweep&, const Hidden* hidden, Int count);
  // Makes the scores weights, and brings the maxima and the sums up to date. Each lane's row of
  // `outputs` is rescaled as its sum is.
  void (*advance)(const SoftmaxSweep&, char* outputs, Int rows, Int row_bytes);
  // With the final maxima, and the inverse of each sum: makes the scores the softmax's weights, and
  // the `slopes` of these, less their `means`, those of the scores.
  void (*differentiate)(const SoftmaxSweep&, char* slopes, const void* means);
  bool (*is_finite)(const char* data, Int bytes);
};

// Weights of int8, with a bfloat16 scale for each group of a row.
constexpr int kScaleGroup = 32, kScalesReadAtOnce = 8;
constexpr int kMaxScaledRows = 6, kMaxScaledDotRows = 4;

// Some of them. The kernels read whole groups, and whole panels of two vectors' worth of rows.
struct ScaledBox {
  const char* values;
  const char* scales;
  Int rows, groups, row_bytes, scale_row_bytes;
};
// Packed, each group of a tile of inputs has the words of each row, and elsewhere a scale for each.
struct GroupScale {
  float scale;
  std::uint32_t offset;  // that the integer sum starts from
};
struct InputRow {
  const char* x;
  char* words;
  GroupScale* scales;
  Int depth, tile_rows;
  bool is_for_panels;  // else for dot products
};
// Makes float32 sums, which lie panel by panel and then row by row.
struct ScaledSweep {
  const char* words;
  const GroupScale* scales;
  char* sums;
  bool resumes;  // it adds to them
  ScaledBox weights;
  // The rest is for tiles.
  const char* panel;  // the weights, packed
  Int tiles;
  char* out;         // if not null, the sums go here instead, with any bias
  const char* bias;  // of float32
  Int out_row_bytes;
  Int lines_per_fetch;
  Run** ahead;
};
struct OutputRow {
  const char* sums;
  const char* bias;  // or null
  char* out;
  Int columns, panel_bytes;
};

struct ScaledKernels {
  struct OfType {
    void (*pack_row)(const InputRow&);
    void (*write_row)(const OutputRow&);
  } float32, float16, bfloat16;
  void (*pack_panel)(const ScaledBox&, char* panel);
  // By rows - 1, and null where there is none. Tiles take one packed panel; dots take one tile,
  // and any panels where they lie.
  void (*tiles[kMaxScaledRows])(const ScaledSweep&);
  void (*dots[kMaxScaledDotRows])(const ScaledSweep&);
  // To float32, in the outer kernel's panels of two vectors, whose steps are the box's rows.
  void (*widen)(const ScaledBox&, char* panels);
};

// What a processor can do, as bits.
using Features = unsigned;
constexpr Features kAvx2 = 1, kAvx512 = 2, kAvx512Vnni = 4, kAvx512Bf16 = 8, kNeonDot = 16,
                   kNeonBf16 = 32;

// The kernels that share one multiply-add, and so one packed form of their operands.
struct Family {
  const char* instruction;       // if it is a dot-product instruction
  Features needs;                // beyond those of its instruction set
  DType accumulator, packed[2];  // of A and B
  int k_group = 1;        // a packed element holds this many steps of K, and is as wide as a sum
  bool needs_seven_bits;  // in its unsigned operand, or else it would saturate
  int parts;              // registers for each sum
  double slots;  // what a multiply-add takes of the vector units, beside a floating-point one
  // Its own packed type comes first. Types that it does not list are converted as they are packed.
  const StoredKernels* stored;
  int stored_count;
  const TinyTable* tiny;          // or null
  const SoftmaxKernels* softmax;  // of a real floating-point type's plain family
  const ScaledKernels* scaled;    // or null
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
  const Families* plain[4];                // one family for each accumulator
  const Families* groups;                  // those of dot-product instructions, the fastest first
  const SmallBlockKernels* small_blocks;   // by accumulator
  double (*spin)(DType type, Int rounds);  // multiply-adds in registers; returns their flops
  float (*stream)(const char* data, Int bytes);  // reads and sums
};

// The best that this CPU runs, or the one that TILEMUL_ISA names.
const Isa& isa();

// The family that takes one step of K at a time. It packs operands of any type.
const Family& family_for(const Isa& target, DType accumulator);

// A family of dot-product instructions, and the instruction set that it belongs to.
struct GroupFamily {
  const Isa* target;
  const Family* family;
};
// Those that this CPU runs, the fastest first: the target's own, and then a narrower set's.
std::vector<GroupFamily> group_families(const Isa& target);

// Its `slots` on this processor.
double slots_of(const Family& family);

// Null if only `convert` knows the format. Integers as wide as the packed type share its kernels.
const StoredKernels* kernels_for(const Family& family, Format format);

// Whether the format is the accumulator's own, or an integer as wide.
bool is_plain(const Isa& target, DType accumulator, Format format);

}  // namespace tilemul
