#include "capi/table_product.h"

#include "base/convert.h"
#include "plan/boxes.h"
#include "plan/contraction.h"
#include "plan/planner.h"

namespace tilemul {
namespace {

constexpr int kWideC = 3, kEnd = 4;

// What a tile may gather: much if that makes each element serve more terms, else what stays in L2.
constexpr Int kLargeTileBytes = 2 << 20, kThinTileBytes = 256 << 10;
constexpr Int kLongSide = 256;

// Smaller matrices share a tile, as a call each would cost more than gathering them.
constexpr Int kTinyTerms = 2048, kSmallElements = 8 << 10;

// Tiles are shaped for this many threads, whatever their number, since shapes fix the order of
// sums.
constexpr Int kSharedTiles = 8;

}  // namespace

TableProduct::TableProduct(TableProblem problem) : problem_(std::move(problem)) {
  input_count = 2;
  for (int operand : {A, B, C}) {
    const OffsetTable* const tables = problem_.tables[operand];
    std::copy_n(kRolesOf[operand], 3, order_[operand]);
    std::stable_sort(order_[operand], order_[operand] + 3,
                     [&](int x, int y) { return tables[x].spread() > tables[y].spread(); });
  }
  size_tiles();
  for (int operand : {A, B, C, kWideC}) {
    buffers_[operand + 1] = buffers_[operand] + round_up(dense_bytes(operand), 64);
  }
  for (int shape = 0; shape < 16; ++shape) {
    Int count[4];
    double tiles = 1;
    for (int role = 0; role < 4; ++role) {
      const Int extent = problem_.extents[role], rest = extent % tile_[role];
      count[role] = shape >> role & 1 ? rest : std::min(extent, tile_[role]);
      tiles *= double(shape >> role & 1 ? rest > 0 : std::max<Int>(extent / tile_[role], 1));
    }
    if (tiles == 0) continue;
    products_[shape] = plan_tile(count);
    cycles += tiles * (products_[shape]->cycles + double(buffers_[kEnd]) / 4);
    flops += tiles * products_[shape]->flops;
    scratch_bytes = std::max(scratch_bytes, buffers_[kEnd] + products_[shape]->scratch_bytes);
  }
}

bool TableProduct::is_gathered(int operand) const {
  if (operand == C && widens_c()) return true;
  return std::any_of(kRolesOf[operand], kRolesOf[operand] + 3, [&](int role) {
    return tile_[role] > 1 && !problem_.tables[operand][role].is_even();
  });
}

bool TableProduct::widens_c() const {
  return is_half(problem_.types.result) && tile_[kK] < problem_.extents[kK];
}

Int TableProduct::dense_bytes(int buffer) const {
  const int operand = std::min(buffer, C);
  if (buffer == kWideC ? !widens_c() : !is_gathered(operand)) return 0;
  const Types& types = problem_.types;
  double bytes = size_of(buffer == kWideC ? types.accumulator() : types.format[operand].type);
  for (int role : kRolesOf[operand]) bytes *= double(tile_[role]);
  return static_cast<Int>(std::min(bytes, 1e18));
}

bool TableProduct::shares_tiles(int threads) const {
  const Int tiles = result_tiles();
  if (buffers_[kEnd] > 0) return 2 * tiles > threads && tiles > 1;
  return tiles >= 8 * threads || tiles % threads == 0;
}

void TableProduct::set_tile(int role, Int extent) {
  tile_[role] = std::max<Int>(extent, 1);
  tiles_[role] = std::max<Int>(ceil_div(problem_.extents[role], tile_[role]), 1);
}

void TableProduct::size_tiles() {
  for (int role = 0; role < 4; ++role) set_tile(role, problem_.extents[role]);
  const auto gathered_bytes = [&] {
    return dense_bytes(A) + dense_bytes(B) + dense_bytes(C) + dense_bytes(kWideC);
  };
  if (gathered_bytes() == 0) return;

  const Int count = tile_[kBatch], m = tile_[kM], n = tile_[kN], k = tile_[kK];
  set_tile(kBatch, 1);
  if (m * n * k < kTinyTerms || gathered_bytes() > 0) {
    set_tile(kBatch, std::min(kSmallElements / (k * (m + n) + m * n), count));
  }
  const auto halve = [&](int role) {
    const Int half = ceil_div(tile_[role], 2);
    set_tile(role, half > 48 ? round_up(half, 16) : half);
  };
  const Int budget = std::min(m, n) >= kLongSide ? kLargeTileBytes : kThinTileBytes;
  while (gathered_bytes() > budget) {
    int longest = -1;
    for (int operand : {A, B, C}) {
      if (!is_gathered(operand)) continue;
      // Long lines gather best, so the operand's fastest axis counts for less.
      const auto length = [&](int role) {
        return tile_[role] / (role == order_[operand][2] ? 2 : 1);
      };
      for (int role : kRolesOf[operand]) {
        if (longest < 0 || length(role) > length(longest)) longest = role;
      }
    }
    halve(longest);
  }
  // Gathering is shared only by tiles, and A is gathered again for each one along N.
  while (gathered_bytes() > 0 && result_tiles() < kSharedTiles) {
    const int role = tile_[kM] >= tile_[kN] ? kM : kN;
    if (tile_[role] < (result_tiles() == 1 ? 64 : 2 * kLongSide)) break;
    halve(role);
  }
}

std::unique_ptr<Product> TableProduct::plan_tile(const Int (&count)[4]) const {
  Contraction contraction;
  Types& types = contraction.types = problem_.types;
  if (widens_c()) types.result = types.format[C].type = types.accumulator();
  for (int operand : {A, B, C}) {
    Tensor& tensor = contraction.tensors[operand];
    Int dense_step = size_of(types.format[operand].type);
    for (int i = 2; i >= 0; --i) {
      const int role = order_[operand][i];
      tensor.labels.push_back(role), tensor.shape.push_back(count[role]);
      tensor.strides.push_back(is_gathered(operand) ? dense_step
                                                    : problem_.tables[operand][role].step());
      if (is_gathered(operand)) dense_step *= count[role];
    }
  }
  const int threads = shares_tiles(available_threads()) ? 1 : available_threads();
  return std::make_unique<Product>(best_plan(contraction.problem(), isa()), threads);
}

void TableProduct::run(const Arguments& arguments) const {
  if (std::count(problem_.extents, problem_.extents + kK, 0)) return;
  const Int tiles = result_tiles();
  const int threads = threads_worth(cycles, arguments.threads);
  const bool is_shared = shares_tiles(threads);
  const Int tasks = is_shared ? std::min<Int>(tiles, 16 * threads) : 1;
  parallel_for(tasks, threads, buffers_[kEnd], [&](Int task, Worker& worker) {
    const Int end = part_start(tiles, tasks, task + 1);
    for (Int index = part_start(tiles, tasks, task); index < end; ++index) {
      run_tile(arguments, index, is_shared ? 1 : threads, worker.scratch);
    }
  });
}

void TableProduct::run_tile(const Arguments& arguments, Int index, int threads,
                            char* scratch) const {
  Tile tile;
  const auto place = [&](int role, Int position) {
    tile.first[role] = position * tile_[role];
    tile.count[role] = std::min(tile_[role], problem_.extents[role] - tile.first[role]);
  };
  for (int role : {kN, kM}) place(role, index % tiles_[role]), index /= tiles_[role];
  place(kBatch, index);

  const Types& types = problem_.types;
  const auto has_buffer = [&](int buffer) { return buffers_[buffer + 1] > buffers_[buffer]; };
  OffsetTable::Range boxes[3][3];
  // The operand's part of the tile, as the product sees it.
  const auto fetch = [&](int operand, char* data, bool is_read) {
    Int offset = 0;
    for (int i = 0; i < 3; ++i) {
      const int role = order_[operand][i];
      boxes[operand][i] = {&problem_.tables[operand][role], tile.first[role], tile.count[role]};
      offset += problem_.tables[operand][role][tile.first[role]];
    }
    if (!has_buffer(operand)) return data + offset;
    char* const dense = scratch + buffers_[operand];
    if (is_read)
      OffsetTable::gather(boxes[operand], size_of(types.format[operand].type), data, dense);
    return dense;
  };

  const bool reads_c = !is_zero(arguments.beta);
  const Int elements = tile.count[kBatch] * tile.count[kM] * tile.count[kN];
  char* const c = fetch(C, arguments.out, reads_c);
  char* const sums = has_buffer(kWideC) ? scratch + buffers_[kWideC] : c;
  if (sums != c && reads_c) convert(types.result, c, types.accumulator(), sums, elements);
  for (Int step = 0; step < tiles_[kK]; ++step) {
    place(kK, step);
    int shape = 0;
    for (int role = 0; role < 4; ++role) {
      shape |= (tile.count[role] > 0 && tile.count[role] < tile_[role]) << role;
    }
    char* const inputs[2] = {fetch(A, arguments.inputs[A], true),
                             fetch(B, arguments.inputs[B], true)};
    products_[shape]->run(
        {inputs, sums, arguments.alpha, step == 0 ? arguments.beta : kOne, nullptr, threads});
  }
  if (sums != c) convert(types.accumulator(), sums, types.result, c, elements);
  if (has_buffer(C)) OffsetTable::scatter(boxes[C], size_of(types.result), arguments.out, c);
}

std::string TableProduct::describe() const {
  std::string text = "tile:", gathered;
  for (int role = 0; role < 4; ++role) {
    text += std::string(" ") + name_of(Role(role)) + " " + std::to_string(tile_[role]) + "/" +
            std::to_string(problem_.extents[role]);
  }
  for (int operand : {A, B, C}) {
    if (is_gathered(operand)) gathered += "abc"[operand];
  }
  return text + "\ngathered: " + (gathered.empty() ? "none" : gathered) + "\n" +
         products_[0]->describe();
}

}  // namespace tilemul
