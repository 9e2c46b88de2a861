// The output stage of every product: alpha and beta, split-K's partial sums, and the post-ops.
#pragma once

#include "base/operation.h"
#include "plan/plan.h"

namespace tilemul {

// How a micro-kernel writes its tile: c = alpha * sum + beta * c.
constexpr Epilogue epilogue_of(const Scalar& alpha, const Scalar& beta, bool conj_a = false,
                               bool conj_b = false) {
  return {alpha, beta, !is_one(alpha), !is_zero(beta), conj_a, conj_b};
}

using Lines = ShortList<Line, 64>;

// A part of the result that is summed at one time: in C itself, or in a buffer of the accumulator's
// type. Each kind of region knows how its elements are laid out, and nothing else.
class OutputRegion {
 public:
  Int offset, bias_offset;  // of its first element
  char* buffer;             // null if it is summed in C
  char* spare = nullptr;    // a second buffer, if there is a first and a residual

  // Between a buffer and `first`, the region's first element in an array laid out as C is.
  virtual void pack(const char* first, char* to) const = 0;
  // It applies `beta` only if C has a format that the micro-kernels could not have read.
  virtual void unpack(char* first, const Scalar& beta) const = 0;
  // The runs of adjacent sums, with no pointers set yet. They may be listed in `room`.
  virtual PostOpArgs lines(Lines& room) const = 0;

 protected:
  OutputRegion(Int in_c, Int in_bias, char* sums)
      : offset(in_c), bias_offset(in_bias), buffer(sums) {}
  ~OutputRegion() = default;
};

// For one run of a product. The inputs from `first_operand` on are those of the post-ops.
class Output {
 public:
  Output(const Types& types, const Arguments& arguments, int first_operand)
      : Output(types, arguments, first_operand, false, true, false) {}
  Output(const Plan& plan, const Arguments& arguments, int first_operand)
      : Output(plan.types, arguments, first_operand, plan.no_terms, plan.stored[C],
               plan.fuses_bias) {}

  // For a product in which this operand is the number 1.
  void set_implicit_one(int operand) {
    on_c_.implicit_one = on_nothing_.implicit_one = on_sums_.implicit_one = operand;
  }

  char* sums(const OutputRegion& region) const {
    return region.buffer ? region.buffer : c_ + region.offset;
  }

  // Before a region's first multiplication, and returns the epilogue for that one. Of several
  // partial sums, the one that `leads` takes in what C held.
  const Epilogue& open(const OutputRegion& region, bool leads) const;
  // The epilogue of every later multiplication.
  const Epilogue& resume() const { return on_sums_; }
  // Before the last, if the plan leaves the first post-op to its micro-kernels.
  void fuse_bias(const OutputRegion& region, Epilogue& epilogue) const {
    if (fuses_bias_) epilogue.bias = operands_[0] + region.bias_offset;
  }
  // After the last: runs the post-ops, and moves any buffer to C.
  void close(const OutputRegion& region) const;
  // The same for `count` partial sums of `bytes` each, which lie `apart` bytes apart from the
  // buffer on. They are added in their order, whichever threads made them.
  void close(const OutputRegion& region, Int count, Int bytes, Int apart) const;

 private:
  Output(const Types& types, const Arguments& arguments, int first_operand, bool no_terms,
         bool can_pack_c, bool fuses_bias);
  void run_post_ops(const OutputRegion& region) const;
  void store(const OutputRegion& region, const PostOpArgs& sums, char* array) const;

  const Types& types_;
  char* c_;
  char* const* operands_;
  void (*post_op_kernel_)(const PostOpArgs&) = nullptr;
  Epilogue on_c_, on_nothing_, on_sums_;
  bool can_pack_c_, fuses_bias_;
};

// Whether there are kernels for these post-ops, or else there are none to run.
bool can_run_post_ops(const Types& types);
// Throws std::invalid_argument unless the plan's post-ops can run.
void check_post_ops(const Plan& plan);

}  // namespace tilemul
