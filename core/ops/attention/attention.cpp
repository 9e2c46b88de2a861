#include "ops/attention/attention.h"

#include <cfloat>
#include <cmath>

#include "base/float_mode.h"
#include "base/refusal.h"

namespace tilemul {
namespace {

constexpr Int kMostFeatures = 1 << 20;  // a thread's scratch holds whole queries and keys

void check_shapes(const AttentionProblem& x) {
  const Ints &q = x.q.shape, &k = x.k.shape, &v = x.v.shape;
  for (const auto& [name, shape] : {std::pair("q", &q), std::pair("k", &k), std::pair("v", &v)}) {
    if (shape->size() != 4)
      refuse(name, " must have the axes (batch, heads, sequence, features), not the shape ",
             *shape);
  }
  if (k[kBatch] != q[kBatch] || k[kFeatures] != q[kFeatures])
    refuse("q has shape ", q, " and k has shape ", k, ", but their batch and features must agree");
  if (!std::equal(k.begin(), k.end() - 1, v.begin()))
    refuse("k has shape ", k, " and v has shape ", v, ", but only their features may differ");
  if (const Int features = std::max(q[kFeatures], v[kFeatures]); features > kMostFeatures)
    refuse("a head has ", features, " features, but the limit is ", kMostFeatures);
  if (k[kHeads] == 0 ? q[kHeads] != 0 : q[kHeads] % k[kHeads] != 0)
    refuse("the ", q[kHeads], " heads of q are no multiple of the ", k[kHeads], " heads of k");
  if (const Ints mask{k[kBatch], k[kSequence]}; x.key_mask && !(x.key_mask->shape == mask))
    refuse("key_mask has shape ", x.key_mask->shape, ", but needs (batch, keys) = ", mask);

  if (const Int count = x.layouts.size(); count > 1 && count != q[kHeads])
    refuse("there are ", count, " layouts for ", q[kHeads], " heads");
  for (const auto& layout : x.layouts) {
    const Ints given{layout->side(0).size, layout->side(1).size},
        needed{q[kSequence], k[kSequence]};
    if (!(given == needed))
      refuse("the layout has shape ", given, ", but needs (queries, keys) = ", needed);
  }
}

void check_mask(const AttentionProblem& x) {
  if (const Ints needed = x.shape_per_query(x.k.shape[kSequence]); !(x.mask->shape == needed))
    refuse("mask has shape ", x.mask->shape,
           ", but needs (batch, heads, queries, keys) = ", needed);
  if (const auto type = x.mask->bias_type; type && type != x.type && type != DType::float32)
    refuse("an additive mask must have the type of q or float32, not ", name_of(*type));
  if (x.key_mask || !x.layouts.empty()) refuse("a mask goes with no key mask and no layout");
}

// The share of a block row's blocks that the next block row has too, from a few samples.
double overlap_of(const BlockIndex& layout) {
  const BlockIndex::Rows& index = layout.rows(false);
  const Int followed = layout.side(0).blocks() - 1, samples = std::min(followed, kOverlapSamples);
  double common = 0, all = 0;
  for (Int sample = 0; sample < samples; ++sample) {
    const Int row = part_start(followed, 2 * samples, 2 * sample + 1);
    const Int first = index.starts[row], second = index.starts[row + 1],
              end = index.starts[row + 2];
    for (Int i = first, j = second; i < second && j < end;) {
      const Int upper = index.columns[i], lower = index.columns[j];
      common += upper == lower, i += upper <= lower, j += lower <= upper;
    }
    all += double(end - first) / 2;
  }
  return all > 0 ? common / all : 1;
}

}  // namespace

void AttentionProblem::set_mask(AttentionMask given) {
  check_shapes(*this);
  const Ints needed = shape_per_query(k.shape[kSequence]);
  for (int axis = 0; axis < needed.size() && given.shape.size() == needed.size(); ++axis) {
    if (given.shape[axis] == 1) given.shape[axis] = needed[axis], given.strides[axis] = 0;
  }
  const Ints& strides = given.strides;
  if (!given.bias_type && given.shape == needed && !strides[kHeads] && !strides[kSequence]) {
    key_mask = {{needed[kBatch], needed[kKeys]}, {strides[kBatch], strides[kKeys]}};
  } else {
    mask = given;
  }
}

void AttentionProblem::check() const {
  if (is_integer(type) || is_complex(type))
    refuse("attention needs real floating-point numbers, not ", name_of(type));
  check_shapes(*this);
  if (mask) check_mask(*this);
  if (window && *window < 1) refuse("window must be at least 1, not ", *window);
  const double largest = type == DType::float64 ? DBL_MAX : FLT_MAX;
  if (!(std::abs(scale_or_default()) < largest / 2))
    refuse("scale must be a finite number that ", name_of(accumulator_of(type)), " can hold");
}

AttentionSizes AttentionProblem::sizes() const {
  const Ints &of_q = q.shape, &of_k = k.shape;
  AttentionSizes sizes{type,
                       of_q[kBatch],
                       of_q[kHeads],
                       of_k[kHeads],
                       of_q[kSequence],
                       of_k[kSequence],
                       of_q[kFeatures],
                       v.shape[kFeatures],
                       causal,
                       window};
  if (layouts.empty()) return sizes;
  const InFloatMode standard;
  const BlockIndex& first = *layouts[0];
  const double blocks_per_row = double(first.count()) / double(first.side(0).blocks());
  sizes.layout = {layouts.size() > 1, first.side(0).block, first.side(1).block, blocks_per_row,
                  overlap_of(first)};
  return sizes;
}

double AttentionProblem::scale_or_default() const {
  return scale ? *scale : 1 / std::sqrt(double(std::max<Int>(q.shape[kFeatures], 1)));
}

}  // namespace tilemul
