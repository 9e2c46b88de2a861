#include "plan/quantized.h"

#include <cmath>

#include "base/float_mode.h"
#include "base/refusal.h"
#include "plan/cost/kernel_cost.h"
#include "plan/shares.h"

namespace tilemul {
namespace {

// These were set by hand, from timings on Zen 3 and Zen 5.
// A packed panel so many quantization blocks deep stays in L2, while so many rows pass it.
constexpr Int kMostPanelBlocks = 64, kMostRows = 270, kLeastNc = 16;
// A GEMV reads each row of weights from end to end, unless it is longer than any in use.
constexpr Int kMostGemvBlocks = 512, kMostGemvOutputs = 4096, kMostGemvTasksPerThread = 16;
// A task begins on weights that nothing has prefetched, which so many bytes of them make up for.
constexpr Int kLeastTaskBytes = 400 << 10, kRowsAsSlowAsReading = 4;
// A GEMV prefetches on into the task that follows, so shorter ones even out the threads for free.
constexpr Int kLeastGemvBytes = 128 << 10;
// Quantizing a row of inputs takes as long as packing so many rows of weights.
constexpr double kOutputsPerRow = 4;
constexpr Int kLeastRowsOfThread = 24;
// Fetching and packing the weights takes as long as multiplying so many more rows.
constexpr double kRowsPerPacking = 3, kRowsPerDequantizing = 4, kStepsPerCycle = 2;
// Dequantized, a cache block of the gradient's weights fills a quarter of L2.
constexpr Int kGradientKc = 256, kGradientNc = 4 * kQuantBlock, kGradientMc = 256;

const WeightFormat& format_named(const std::string& name, const Family& family) {
  const QuantizedKernels& kernels = *family.quantized;
  for (int i = 0; i < kernels.format_count; ++i) {
    if (name == kernels.formats[i].name) return kernels.formats[i];
  }
  refuse("there is no format of weights named '", name, "'");
}

// The fastest that keeps enough of the inputs' bits.
const Family& family_of(const QuantizedProblem& problem, const Isa& target) {
  for (const auto& [set, family] : dot_product_families(target)) {
    if (problem.is_gradient || set != &target || !family->quantized) continue;
    const bool takes_rows =
        problem.rows > kMaxGemvRows || format_named(problem.format, *family).gemv[0];
    if (takes_rows && family->quantized->input_bits >= problem.input_bits) return *family;
  }
  return family_for(target, DType::float32);
}

// B's strides only inform the loops: its source finds the weights by their indices.
Problem as_axes(const QuantizedProblem& given) {
  const Int element = size_of(given.type),
            columns = given.is_gradient ? given.inputs : given.outputs;
  const std::optional<DType> bias = given.post_ops.bias_type();
  Problem problem;
  problem.types = {{{given.type}, {DType::int8}, {given.type}}, given.type};
  problem.types.post_ops = given.post_ops;
  Axis n{columns, {0, 1, element, bias ? size_of(*bias) : 0}, 1, Role::n, 0};
  Axis k{given.outputs, {element, given.inputs, 0, 0}, 1, Role::k, 0};
  Axis m{given.rows, {given.x_row_bytes, 0, columns * element, 0}, 1, Role::m, 0};
  if (!given.is_gradient) {
    problem.k_pack = {kQuantBlock, {element, 1}};
    n.stride[B] = given.inputs;
    k.extent = ceil_div(given.inputs, kQuantBlock);
    k.stride[A] = kQuantBlock * element, k.stride[B] = kQuantBlock;
  }
  if (!given.chosen_rows.empty()) {
    OffsetTables tables{given.chosen_rows, given.chosen_rows};
    for (Int& row : tables[0]) row *= m.stride[A];
    for (Int& row : tables[1]) row *= m.stride[C];
    m.table[A] = 1, m.table[C] = 2;
    problem.tables = std::make_shared<OffsetTables>(std::move(tables));
  }
  problem.axes = {n, k, m};
  return problem;
}

void cut_evenly(Axis& axis, Int parts, Int multiple) {
  axis.cache_block = std::min(round_up(ceil_div(axis.extent, parts), multiple), axis.extent);
}

// Threads that share some rows each quantize those, and threads with different rows each pack the
// weights. The two costs balance at this many parts.
Int row_parts(Int rows, Int outputs, int threads) {
  const double balanced = std::sqrt(kOutputsPerRow * threads * double(rows) / double(outputs));
  const Int wanted = std::min<Int>({std::lround(balanced), threads, rows / kLeastRowsOfThread});
  return std::max(wanted, ceil_div(rows, kMostRows));
}

void block_layer(Plan& plan, int threads) {
  Axis &n = plan.axes[kAxisN], &k = plan.axes[kAxisK], &m = plan.axes[kAxisM];
  const Int panel = kQuantizedNr * plan.vector_lanes();
  const Int parts = row_parts(m.extent, n.extent, threads);
  const double steps = double(ceil_div(n.extent, panel) * k.extent * input_block_bytes(plan) / 2);
  plan.cycles = steps * plan.family->slots * (double(m.extent) + kRowsPerPacking * double(parts)) /
                kStepsPerCycle;
  plan.nr = kQuantizedNr;
  plan.mr = kMaxQuantizedMr - !plan.family->quantized->tiles[kMaxQuantizedMr - 1];
  plan.packed[A] = true;
  cut_evenly(m, parts, 1);
  if (m.extent > kMaxGemvRows) {
    cut_evenly(k, ceil_div(k.extent, kMostPanelBlocks), kScalesReadAtOnce);
    const PostOps& post_ops = plan.types.post_ops;
    plan.fuses_bias =
        post_ops.bias_type() == DType::float32 && post_ops.begin()->kind == PostOp::Kind::add_bias;
    n.cache_block = std::min(std::max(panel, kLeastNc), n.extent);
    return;
  }
  plan.weights.is_read_in_place = true;
  cut_evenly(k, ceil_div(k.extent, kMostGemvBlocks), 1);
  share_outputs(plan, threads_worth(plan.cycles, threads));
}

// The scales change with every step of this sum, so the packer applies them, for ordinary tiles.
void block_gradient(Plan& plan) {
  Axis &n = plan.axes[kAxisN], &k = plan.axes[kAxisK], &m = plan.axes[kAxisM];
  const Int parts = ceil_div(m.extent, kGradientMc);
  n.cache_block = std::min(kGradientNc, n.extent), k.cache_block = std::min(kGradientKc, k.extent);
  cut_evenly(m, parts, 1);
  plan.packed[A] = !plan.is_plain(A);
  choose_tile(plan, plan.cache_block(), k.cache_block);
  plan.cycles = plan.flops() / plan.target->vector_bytes *
                (1 + kRowsPerDequantizing * double(parts) / double(m.extent));
}

}  // namespace

Plan plan_quantized(const QuantizedProblem& problem, const Isa& target, int threads) {
  const InFloatMode standard;
  if (accumulator_of(problem.type) != DType::float32)
    refuse(problem.format, " weights take float32 or a half type, not ", name_of(problem.type));
  if (std::min({problem.rows, problem.outputs, problem.inputs}) < 1)
    refuse("there is nothing to plan for the sides ",
           Ints{problem.rows, problem.outputs, problem.inputs});
  if (problem.input_bits < 1 || problem.input_bits > 32)
    refuse("inputs keep from 1 to 32 bits, not ", problem.input_bits);
  const Family& family = family_of(problem, target);
  Plan plan(as_axes(problem), target, family);
  plan.weights = {&format_named(problem.format, family), problem.outputs, problem.inputs,
                  problem.is_gradient, false};
  plan.lane_axes = 1;
  plan.packed[B] = true, plan.packed[C] = !plan.is_plain(C) || plan.tables;
  problem.is_gradient ? block_gradient(plan) : block_layer(plan, threads);
  return plan;
}

void share_rows(Plan& plan, Int outputs, int threads) {
  Axis& m = plan.axes[kAxisM];
  cut_evenly(m, row_parts(m.extent, outputs, threads), 1);
}

// Each task is one cache block, so that its streams through memory are as long as can be.
void share_outputs(Plan& plan, int threads) {
  Axis& n = plan.axes[kAxisN];
  const Int tasks = std::clamp<Int>(n.extent * plan.weights.columns / (threads * kLeastGemvBytes),
                                    1, kMostGemvTasksPerThread);
  cut_evenly(n, threads * std::max(tasks, ceil_div(n.extent, threads * kMostGemvOutputs)),
             std::max<Int>(kQuantizedNr * plan.vector_lanes(), kQuantBlock));
}

Int least_quantized_task(const Plan& plan) {
  if (plan.weights.is_read_in_place) return 1;
  const CacheBlockShape block = plan.cache_block();
  const Int bytes = block.lanes * plan.weights.columns;
  return ceil_div(kLeastTaskBytes, bytes * ceil_div(block.rows, kRowsAsSlowAsReading));
}

Int padded_panel_bytes(const Plan& plan) {
  const Int blocks = kQuantizedNr * plan.vector_lanes() * plan.axes[kAxisK].cache_block;
  const Int over_read = kScalesReadAtOnce * kScaleBytes;
  return round_up(blocks * (plan.weights.format->block_bytes + kScaleBytes) + over_read, 64);
}

}  // namespace tilemul
