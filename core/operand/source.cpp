#include "operand/source.h"

#include "operand/packer.h"
#include "operand/quantized.h"
#include "operand/window_source.h"

namespace tilemul {
namespace {

constexpr Int kFirstCorner[kMaxAxesWithTables] = {};

// The matrices of a cache block, if a table of the batch says where each lies.
struct TabledBatch {
  const Int* table = nullptr;
  int axis = 0;
  Int count = 1, packed_step = 0;
};

// All its cache blocks lie alike, or all the matrices of its `batch` do, so one packer serves them.
class UniformSource : public Source {
 public:
  UniformSource(const Plan& plan, int operand, const View& view, const Extents& extents,
                const Vectors& vectors, TabledBatch batch = {})
      : packer_(plan, operand, view, extents, vectors, kFirstCorner), batch_(batch) {}

  void pack(const Origin& origin, char* packed) const override {
    for (Int i = 0; i < batch_.count; ++i)
      packer_.pack(matrix(origin, i), packed + i * batch_.packed_step);
  }
  void unpack(const Origin& origin, char* packed, const Scalar& beta) const override {
    for (Int i = 0; i < batch_.count; ++i)
      packer_.unpack(matrix(origin, i), packed + i * batch_.packed_step, beta);
  }
  Int table_bytes() const override { return sizeof(*this) + packer_.heap_bytes(); }

 private:
  char* matrix(const Origin& origin, Int i) const {
    if (i == 0) return origin.data;
    const Int* const at = batch_.table + origin.corner[batch_.axis];
    return origin.data + (at[i] - at[0]);
  }

  Packer packer_;
  TabledBatch batch_;
};

// Each cache block has its own part of the operand's tables, and so gets its own packer.
class TableSource : public Source {
 public:
  TableSource(const Plan& plan, int operand, const View& view, const Extents& extents,
              const Vectors& vectors)
      : plan_(plan), operand_(operand), view_(view), extents_(extents), vectors_(vectors) {}

  void pack(const Origin& origin, char* packed) const override {
    packer_at(origin.corner).pack(origin.data, packed);
  }
  void unpack(const Origin& origin, char* packed, const Scalar& beta) const override {
    packer_at(origin.corner).unpack(origin.data, packed, beta);
  }
  Int table_bytes() const override { return sizeof(*this) + vectors_.heap_bytes(); }

 private:
  Packer packer_at(const Int* corner) const {
    return {plan_, operand_, view_, extents_, vectors_, corner};
  }

  Plan plan_;
  int operand_;
  View view_;
  Extents extents_;
  Vectors vectors_;
};

}  // namespace

Vectors dense_vectors(Int count, Int width, Int element_bytes) {
  Vectors vectors;
  vectors.resize(ceil_div(count, width));
  for (Int v = 0; v < vectors.size(); ++v) {
    const Int first = std::min<Int>(v * width, std::max<Int>(count - width, 0));
    vectors[v] = {first, first * element_bytes};
  }
  return vectors;
}

std::unique_ptr<const Source> source_of(const Plan& plan, int operand, const View& view,
                                        const Extents& extents, const Vectors& vectors) {
  if (operand == A ? plan.quantizes_a() : operand == B && plan.weights.format)
    return quantized_source_of(plan, operand, view, extents, vectors);
  if (plan.is_window(operand)) return window_source_of(plan, view, extents, vectors);
  const AxisList cut = plan.cut_tables(operand);
  if (cut.empty()) return std::make_unique<UniformSource>(plan, operand, view, extents, vectors);
  if (const int axis = cut[0];
      cut.size() == 1 && plan.axes[axis].role == Role::batch && !view.lanes.contains(axis)) {
    Extents matrix = extents;
    matrix[axis] = 1;
    const TabledBatch batch{plan.table_of(plan.axes[axis], operand), axis, extents[axis],
                            view.stride[axis]};
    return std::make_unique<UniformSource>(plan, operand, view, matrix, vectors, batch);
  }
  return std::make_unique<TableSource>(plan, operand, view, extents, vectors);
}

}  // namespace tilemul
