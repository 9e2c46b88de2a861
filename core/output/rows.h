// The output stage for a result whose rows are summed in a buffer, as whole vectors, and lie
// wherever a list of offsets says. Each row may need a factor of its own, as after a softmax.
#pragma once

#include "operand/row_packer.h"
#include "output/output.h"

namespace tilemul {

class RowOutput {
 public:
  // Each row of the result has `length` elements of this type, `stride` bytes apart.
  RowOutput(DType type, Int length, Int stride)
      : types_{{{type}, {type}, {type}}, type},
        length_(length),
        family_(family_for(isa(), accumulator_of(type))),
        packer_(*kernels_for(family_, {type}), {1, length, stride}) {}

  Int row_bytes() const { return packer_.panels().step; }  // in a buffer

  // So many buffers of partial sums for the same rows, `apart` bytes apart.
  struct Buffers {
    char* first;
    Int count, apart;
  };
  // Scales the buffers' rows by the real alpha and by any `factors`, which list one buffer after
  // another. Then it adds the buffers to the first, and stores that. Beta must be 0.
  void close(const Arguments& arguments, const Int* offsets, Int rows, const Buffers& buffers,
             const double* factors) const {
    const double alpha = arguments.alpha.real;
    for (Int i = 0; i < buffers.count; ++i) {
      char* const sums = buffers.first + i * buffers.apart;
      if (!factors) family_.scale(sums, alpha, rows * row_bytes());
      for (Int row = 0; factors && row < rows; ++row)
        family_.scale(sums + row * row_bytes(), alpha * factors[i * rows + row], row_bytes());
    }
    Output(types_, arguments, 0)
        .close(Region(*this, offsets, rows, buffers.first), buffers.count, rows * row_bytes(),
               buffers.apart);
  }

 private:
  class Region final : public OutputRegion {
   public:
    Region(const RowOutput& output, const Int* offsets, Int rows, char* sums)
        : OutputRegion(0, 0, sums), output_(output), offsets_(offsets), rows_(rows) {}

    void pack(const char* first, char* to) const override {
      output_.packer_.pack(first, offsets_, 1, rows_, to);
    }
    void unpack(char* first, const Scalar&) const override {
      output_.packer_.unpack(first, offsets_, 1, rows_, buffer);
    }
    PostOpArgs lines(Lines& room) const override {
      for (Int i = 0; i < rows_; ++i) room.push_back({i * output_.row_bytes(), 0});
      return {nullptr, nullptr, room.begin(), rows_, output_.length_, true, {}};
    }

   private:
    const RowOutput& output_;
    const Int* offsets_;
    Int rows_;
  };

  const Types types_;
  const Int length_;
  const Family& family_;
  const RowPacker packer_;
};

}  // namespace tilemul
