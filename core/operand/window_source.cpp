#include "operand/window_source.h"

#include "operand/packer.h"
#include "operand/padding.h"
#include "plan/patch.h"

namespace tilemul {
namespace {

Extents cache_block_of(const Plan& plan) {
  Extents extents;
  for (const Axis& axis : plan.axes) extents.push_back(axis.cache_block);
  return extents;
}

// It packs as if the array went on beyond its edges, and then overwrites what lay there. So rows
// that follow each other in memory are moved by whole vectors, across their ends.
class WindowSource : public Source {
 public:
  // `copy` has the extents of the packed copy as its cache block.
  WindowSource(const Plan& copy, const View& view, const Vectors& vectors)
      : window_(copy.window),
        packer_(copy, copy.window_operand(), view, cache_block_of(copy), vectors, nullptr),
        padding_(copy, view, vectors) {
    for (const Axis& axis : copy.axes) {
      const Int span = (axis.cache_block - 1) * axis.stride[copy.window_operand()];
      (span < 0 ? span_.lowest : span_.highest) += span;
    }
  }

  void pack(const Origin& origin, char* packed) const override {
    const Int start = origin.data - origin.arrays[0];
    const Packer::Span array{window_->lowest - start, window_->highest - start};
    if (array.lowest <= span_.lowest && span_.highest <= array.highest) {
      packer_.pack(origin.data, packed);
    } else {
      packer_.pack_within(array, origin.data, packed);
    }
    if (window_->is_padded) padding_.fill(origin, packed);
  }
  Int table_bytes() const override {
    return sizeof(*this) + packer_.heap_bytes() + padding_.heap_bytes();
  }

 private:
  std::shared_ptr<const Window> window_;
  Packer packer_;
  Padding padding_;
  Packer::Span span_{0, 0};  // of a cache block
};

}  // namespace

std::unique_ptr<const Source> window_source_of(const Plan& plan, const View& view,
                                               const Extents& extents, const Vectors& vectors) {
  const Plan copy = patch_plan(plan, extents);
  if (!plan.packs_patch) return std::make_unique<WindowSource>(copy, view, vectors);
  const View patch = view_of(patch_plan(plan), plan.window_operand());
  Int lanes = 1;
  for (int i : patch.lanes) lanes *= copy.axes[i].cache_block;
  return std::make_unique<WindowSource>(
      copy, patch, dense_vectors(lanes, plan.vector_lanes(), patch.element_bytes));
}

}  // namespace tilemul
