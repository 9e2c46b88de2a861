// What an instruction set provides. Plain data only: an inline function shared with the kernel
// files could be linked in a version that this CPU cannot run. All offsets are in bytes.
#pragma once

#include "base/dtype.h"

namespace tilemul {

enum class Kernel : std::uint8_t {
  outer,     // lanes along N; A is broadcast
  lanewise,  // lanes along the batch
  dot,       // lanes along K
};
constexpr int kKernels = 3;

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
  Int partial_lanes;   // of a narrow tile's only vector, or of the dot kernel's last
  bool b_is_whole;     // no vector of B steps back
  bool fetches_pairs;  // two lines at a time
  Run** ahead;         // the kernel moves it on
  Epilogue epilogue;
};
using TileKernel = void (*)(const Sweep&);

constexpr int kMaxTileRows = 8;
constexpr int kMaxTileColumns = 4;

// by_shape[rows - 1][columns], null where the tile would not fit the registers. Zero columns mean
// a narrow tile: less than one vector.
struct TileTable {
  TileKernel by_shape[kMaxTileRows][kMaxTileColumns + 1];
  // Of one row, by columns, with each sum split over several accumulators to hide their latency.
  // That changes the order of the sum, so a plan takes these for all its tiles or for none.
  TileKernel chained[3];
};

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
  Int run;  // this many places in a row are contiguous in the operand
};
using MoveKernel = void (*)(const Move&, char* operand, char* packed);

// Norms of `count` runs of `length` elements, or of `count` adjacent columns of `length` rows.
struct NormSweep {
  const char* x;
  char* out;
  Int count, length, count_step, length_step;
  bool l2;
};

// The kernels for one stored type. For a half type, the tiles read it in their streamed operand
// (B of `outer`, A of `dot`), and float32 in the other.
struct KernelSet {
  TileTable tiles[kKernels];
  MoveKernel pack, unpack;
  void (*add)(char* sum, const char* term, Int bytes);
  void (*scale)(char* data, double factor, Int bytes);
  void (*norms_across)(const NormSweep&);
  void (*norms_along)(const NormSweep&);
};

struct Isa {
  const char* name;
  int vector_bytes;
  // Typical, not detected: blocking fixes the order of a sum, which may depend on the instruction
  // set but not on the machine.
  Int l2_bytes;
  KernelSet sets[kAccumulators + 2];             // by DType, up to bfloat16
  double (*spin)(DType type, Int rounds);        // multiply-adds in registers; returns their flops
  float (*stream)(const char* data, Int bytes);  // reads and sums
};

// The best that this CPU runs, or the one that TILEMUL_ISA names.
const Isa& isa();

}  // namespace tilemul
