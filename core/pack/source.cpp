#include "pack/source.h"

#include "pack/packer.h"

namespace tilemul {
namespace {

// All its boxes lie alike, so one packer serves them.
class StridedSource : public Source {
 public:
  StridedSource(const Plan& plan, int operand, const View& view, const Extents& extents,
                const Vectors& vectors)
      : packer_(plan, operand, view, extents, vectors, nullptr) {}

  void pack(const char* origin, const Int*, char* packed) const override {
    packer_.pack(origin, packed);
  }
  void unpack(char* origin, const Int*, char* packed, const Scalar& beta) const override {
    packer_.unpack(origin, packed, beta);
  }
  Int table_bytes() const override { return sizeof(*this) + packer_.heap_bytes(); }

 private:
  Packer packer_;
};

// Each box has its own part of the operand's tables, and so gets its own packer.
class TableSource : public Source {
 public:
  TableSource(const Plan& plan, int operand, const View& view, const Extents& extents,
              const Vectors& vectors)
      : plan_(plan), operand_(operand), view_(view), extents_(extents), vectors_(vectors) {}

  void pack(const char* origin, const Int* corner, char* packed) const override {
    packer_at(corner).pack(origin, packed);
  }
  void unpack(char* origin, const Int* corner, char* packed, const Scalar& beta) const override {
    packer_at(corner).unpack(origin, packed, beta);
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

std::unique_ptr<const Source> source_of(const Plan& plan, int operand, const View& view,
                                        const Extents& extents, const Vectors& vectors) {
  if (plan.follows_tables(operand)) {
    return std::make_unique<TableSource>(plan, operand, view, extents, vectors);
  }
  return std::make_unique<StridedSource>(plan, operand, view, extents, vectors);
}

}  // namespace tilemul
