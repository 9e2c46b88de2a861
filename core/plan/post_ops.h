// Post-ops: what is done to a product's finished sums, in order, while they are still in the cache.
#pragma once

#include <algorithm>
#include <cassert>
#include <optional>

#include "base/dtype.h"

namespace tilemul {

struct PostOp {
  enum class Kind : std::uint8_t {
    scale,     // by an operand that is laid out as the bias is, which must follow
    add_bias,  // its operand has the strides `Axis::stride[kBias]`, so there is one at most
    add,       // a residual: its operand is laid out as C is, and has C's type
    store,     // copies the sums to its operand, an array that is laid out as C is
    activate,
  };
  Kind kind;
  DType bias_type;
  Activation activation;

  bool has_operand() const { return kind != Kind::activate; }
};

// Only real floating-point products can have any. Their operands follow the product's own inputs.
class PostOps {
 public:
  PostOps() = default;
  // Those of a layer: activation(sum * scale + bias + residual). The activation's gradient needs
  // its input stored.
  PostOps(std::optional<DType> bias, Activation activation, bool stores_input = false,
          bool scales = false, bool adds_residual = false) {
    if (scales) push_back({PostOp::Kind::scale, {}, {}});
    if (bias) push_back({PostOp::Kind::add_bias, *bias, {}});
    if (adds_residual) push_back({PostOp::Kind::add, {}, {}});
    if (stores_input) push_back({PostOp::Kind::store, {}, {}});
    if (activation != Activation::none) push_back({PostOp::Kind::activate, {}, activation});
  }

  void push_back(PostOp post_op) { assert(size_ < kMost), items_[size_++] = post_op; }
  const PostOp* begin() const { return items_; }
  const PostOp* end() const { return items_ + size_; }
  bool empty() const { return size_ == 0; }

  int operand_count() const {
    int count = 0;
    for (const PostOp& post_op : *this) count += post_op.has_operand();
    return count;
  }
  bool has_residual() const {
    return std::any_of(begin(), end(), [](const PostOp& x) { return x.kind == PostOp::Kind::add; });
  }
  std::optional<DType> bias_type() const {
    for (const PostOp& post_op : *this) {
      if (post_op.kind == PostOp::Kind::add_bias) return post_op.bias_type;
    }
    return std::nullopt;
  }

 private:
  static constexpr int kMost = 5;
  PostOp items_[kMost] = {};
  std::uint8_t size_ = 0;
};

}  // namespace tilemul
