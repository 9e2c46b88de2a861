#include "output/output.h"

#include <cstring>
#include <stdexcept>

namespace tilemul {
namespace {

auto post_op_kernel(const Types& types) {
  const DType sum = types.accumulator();
  const StoredKernels* const kernels =
      kernels_for(family_for(isa(), sum), {types.post_ops.bias_type().value_or(sum)});
  return kernels ? kernels->post_ops : nullptr;
}

Epilogue epilogue_for(const Types& types, bool no_terms, const Scalar& alpha, const Scalar& beta) {
  // An empty sum is zero, even times infinity.
  return epilogue_of(no_terms ? kOne : alpha, beta, types.conj[A], types.conj[B]);
}

}  // namespace

bool can_run_post_ops(const Types& types) {
  return types.post_ops.empty() || post_op_kernel(types);
}

void check_post_ops(const Plan& plan) {
  const PostOps& post_ops = plan.types.post_ops;
  const bool scales = !post_ops.empty() && post_ops.begin()->kind == PostOp::Kind::scale;
  if (scales && post_ops.bias_type() != plan.types.accumulator())
    throw std::invalid_argument("a scale needs a bias, and both need the type of the sums");
  if (plan.types.post_ops.empty() || (can_run_post_ops(plan.types) && plan.stored[C])) return;
  throw std::invalid_argument(
      "a bias or an activation needs real numbers of the product's precision");
}

Output::Output(const Types& types, const Arguments& arguments, int first_operand, bool no_terms,
               bool can_pack_c, bool fuses_bias)
    : types_(types),
      c_(arguments.out),
      operands_(arguments.inputs + first_operand),
      on_c_(epilogue_for(types, no_terms, arguments.alpha, arguments.beta)),
      on_nothing_(epilogue_for(types, no_terms, arguments.alpha, kZero)),
      on_sums_(epilogue_for(types, no_terms, arguments.alpha, kOne)),
      can_pack_c_(can_pack_c),
      fuses_bias_(fuses_bias) {
  if (types.post_ops.begin() + fuses_bias != types.post_ops.end())
    post_op_kernel_ = post_op_kernel(types);
}

const Epilogue& Output::open(const OutputRegion& region, bool leads) const {
  if (!leads) return on_nothing_;
  if (!region.buffer || !on_c_.reads_c) return on_c_;
  // The buffer's type could not hold all of such a C, so beta waits for the unpacking.
  if (!can_pack_c_) return on_nothing_;
  region.pack(c_ + region.offset, region.buffer);
  return on_c_;
}

void Output::run_post_ops(const OutputRegion& region) const {
  Lines room;
  PostOpArgs args = region.lines(room);
  args.sums = sums(region);
  char* const* operand = operands_;
  for (const PostOp& post_op : types_.post_ops) {
    // One kernel takes all that comes before an activation or a store, so these wait for that.
    if (post_op.kind == PostOp::Kind::scale) {
      args.scale = *operand++ + region.bias_offset;
      continue;
    }
    if (post_op.kind == PostOp::Kind::add) {
      args.residual = *operand++ + region.offset;
      if (region.buffer) region.pack(args.residual, region.spare), args.residual = region.spare;
      continue;
    }
    if (post_op.kind == PostOp::Kind::add_bias) {
      if (!fuses_bias_) args.bias = *operand + region.bias_offset;
      ++operand;
      continue;
    }
    const bool activates = post_op.kind == PostOp::Kind::activate;
    args.activation = activates ? post_op.activation : Activation::none;
    if (activates || args.bias || args.residual) post_op_kernel_(args);
    args.bias = args.scale = args.residual = nullptr, args.activation = Activation::none;
    if (post_op.kind == PostOp::Kind::store) store(region, args, *operand++);
  }
  if (args.bias || args.residual) post_op_kernel_(args);
}

void Output::store(const OutputRegion& region, const PostOpArgs& sums, char* array) const {
  char* const first = array + region.offset;
  if (region.buffer) return region.unpack(first, kZero);
  const Int bytes = sums.length * size_of(types_.accumulator());
  for (const Line* line = sums.lines; line != sums.lines + sums.line_count; ++line)
    std::memcpy(first + line->sums, sums.sums + line->sums, bytes);
}

void Output::close(const OutputRegion& region) const {
  if (post_op_kernel_) run_post_ops(region);
  if (region.buffer) region.unpack(c_ + region.offset, on_c_.beta);
}

void Output::close(const OutputRegion& region, Int count, Int bytes, Int apart) const {
  const auto add = family_for(isa(), types_.accumulator()).add;
  for (Int i = 1; i < count; ++i) add(region.buffer, region.buffer + i * apart, bytes);
  close(region);
}

}  // namespace tilemul
