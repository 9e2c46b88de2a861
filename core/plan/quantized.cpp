#include "plan/quantized.h"

#include <cmath>

#include "base/float_mode.h"
#include "base/refusal.h"
#include "plan/cost/kernel_cost.h"
#include "plan/shares.h"

namespace tilemul {
namespace {

// These were set by hand, from timings on Zen 3 and Zen 5.
// So many rows of inputs stay in L2, if they are so many quantization blocks deep.
constexpr Int kMostRows = 270, kMostBlocks = 64;
// Few rows wait for memory, so they read each panel from end to end, unless it is longer than any
// in use.
constexpr Int kMostFewRows = 32, kMostBlocksOfFewRows = 512;
// A cache block's sums are to stay in L1 for the post-ops, and transposed weights in L2.
constexpr Int kMostSums = 8192, kMostTransposedNc = 4 * kQuantBlock;
// A cache block reads at least so many weights, or does as much work. It prefetches on into the one
// that follows, so short ones even out the threads for free.
constexpr Int kLeastWeights = 128 << 10, kRowsAsSlowAsReading = 4, kMostTasksPerThread = 16;
// Quantizing a row of inputs takes as long as fetching so many rows of weights.
constexpr double kOutputsPerRow = 4;
constexpr Int kLeastRowsOfThread = 24;
// Each of these takes as long as multiplying so many more rows.
constexpr double kRowsPerFetching = 3, kRowsPerDequantizing = 4, kRowsPerTransposing = 16;
constexpr double kStepsPerCycle = 2;
// Dequantized, a cache block of the weights fills a quarter of L2.
constexpr Int kFloatKc = 256, kFloatNc = 4 * kQuantBlock, kFloatMc = 256;

const WeightFormat& format_named(const std::string& name, const Family& family) {
  const QuantizedKernels& kernels = *family.quantized;
  for (int i = 0; i < kernels.format_count; ++i) {
    if (name == kernels.formats[i].name) return kernels.formats[i];
  }
  refuse("there is no format of weights named '", name, "'");
}

// The fastest that keeps enough of the inputs' bits. Only the families of bytes transpose weights.
const Family& family_of(const QuantizedProblem& problem, const Isa& target) {
  for (const auto& [set, family] : dot_product_families(target)) {
    if (set != &target || !family->quantized || problem.rows < family->quantized->least_rows)
      continue;
    const WeightFormat& format = format_named(problem.format, *family);
    const int bits = family->quantized->input_bits;
    const bool gains = problem.is_gradient
                           ? format.transpose && double(problem.rows) >= kRowsPerTransposing
                           : bits > 8 || problem.rows > format.most_rows_unrounded;
    if (gains && bits >= problem.input_bits) return *family;
  }
  return family_for(target, DType::float32);
}

// B's strides only inform the loops: its source finds the weights by their indices.
Problem as_axes(const QuantizedProblem& given, bool quantizes_a) {
  const Int element = size_of(given.type),
            columns = given.is_gradient ? given.inputs : given.outputs;
  const std::optional<DType> bias = given.post_ops.bias_type();
  Problem problem;
  problem.types = {{{given.type}, {DType::int8}, {given.type}}, given.type};
  problem.types.post_ops = given.post_ops;
  const Int terms = given.is_gradient ? given.outputs : given.inputs;
  Axis n{columns, {0, terms, element, bias ? size_of(*bias) : 0}, 1, Role::n, 0};
  Axis k{terms, {element, 1, 0, 0}, 1, Role::k, 0};
  Axis m{given.rows, {given.x_row_bytes, 0, columns * element, 0}, 1, Role::m, 0};
  if (quantizes_a) {
    problem.k_pack = {kQuantBlock, {element, 1}};
    k.extent = ceil_div(terms, kQuantBlock);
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

// Threads that share some rows each quantize those, and threads with different rows each fetch the
// weights. The two costs balance at this many parts.
Int row_parts(Int rows, Int outputs, int threads) {
  const double balanced = std::sqrt(kOutputsPerRow * threads * double(rows) / double(outputs));
  const Int wanted = std::min<Int>({std::lround(balanced), threads, rows / kLeastRowsOfThread});
  return std::max(wanted, ceil_div(rows, kMostRows));
}

void block_quantized(Plan& plan, int threads) {
  Axis &n = plan.axes[kAxisN], &k = plan.axes[kAxisK], &m = plan.axes[kAxisM];
  const Int tiles = ceil_div(n.extent, kQuantizedNr * plan.vector_lanes());
  const double steps = double(tiles * k.extent * input_block_bytes(plan) / 2);
  const double more_rows = (plan.weights.is_transposed ? kRowsPerTransposing : kRowsPerFetching) *
                           double(row_parts(m.extent, n.extent, threads));
  plan.cycles = steps * plan.family->slots * (double(m.extent) + more_rows) / kStepsPerCycle;
  plan.mr = plan.family->quantized->mr, plan.nr = kQuantizedNr;
  plan.packed[A] = true;
  const PostOps& post_ops = plan.types.post_ops;
  plan.fuses_bias =
      post_ops.bias_type() == DType::float32 && post_ops.begin()->kind == PostOp::Kind::add_bias;
  const bool has_few_rows = m.extent <= kMostFewRows && !plan.weights.is_transposed;
  cut_evenly(k, ceil_div(k.extent, has_few_rows ? kMostBlocksOfFewRows : kMostBlocks), 1);
  share_quantized(plan, n.extent, threads, threads_worth(plan.cycles, threads));
}

void block_dequantized(Plan& plan) {
  Axis &n = plan.axes[kAxisN], &k = plan.axes[kAxisK], &m = plan.axes[kAxisM];
  const Int parts = ceil_div(m.extent, kFloatMc);
  n.cache_block = std::min(kFloatNc, n.extent), k.cache_block = std::min(kFloatKc, k.extent);
  cut_evenly(m, parts, 1);
  plan.packed[A] = !plan.is_plain(A) || plan.tables;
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
  // A gradient's scales change with every step of its sum, so the packer has to apply them.
  const bool quantizes_a =
      family.kr > 1 || (!problem.is_gradient && problem.rows <= family.quantized->mr);
  Plan plan(as_axes(problem, quantizes_a), target, family);
  plan.weights = {&format_named(problem.format, family), problem.outputs, problem.inputs,
                  problem.is_gradient, quantizes_a};
  plan.lane_axes = 1;
  plan.packed[B] = true, plan.packed[C] = !plan.is_plain(C) || plan.tables;
  quantizes_a ? block_quantized(plan, threads) : block_dequantized(plan);
  return plan;
}

void share_quantized(Plan& plan, Int outputs, int threads, int sharers) {
  Axis &n = plan.axes[kAxisN], &m = plan.axes[kAxisM];
  cut_evenly(m, row_parts(m.extent, outputs, threads), 1);
  const Int work = n.extent * terms_of(plan) * ceil_div(m.cache_block, kRowsAsSlowAsReading);
  const Int tasks = std::clamp<Int>(work / (sharers * kLeastWeights), 1, kMostTasksPerThread);
  const Int widest = plan.weights.is_transposed ? kMostTransposedNc : kMostSums / m.cache_block;
  cut_evenly(n, sharers * std::max(tasks, ceil_div(n.extent, sharers * widest)), kQuantBlock);
}

}  // namespace tilemul
