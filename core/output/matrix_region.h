// Some rows of a result that is a strided matrix, as the output stage sees them.
#pragma once

#include "operand/matrix_source.h"
#include "output/output.h"

namespace tilemul {

class MatrixRegion final : public OutputRegion {
 public:
  // What all regions of one matrix have in common.
  struct Layout {
    DType accumulator;
    Int columns;
    MatrixStrides in_c, in_buffer = {};
    bool has_post_ops = false;
    Int bias_stride = 0;                   // the bias has one number for each row
    const MatrixSource* source = nullptr;  // between C and a buffer
  };

  MatrixRegion(const Layout& layout, Int rows, Int in_c, char* sums = nullptr)
      : OutputRegion(in_c, 0, sums), layout_(layout), rows_(rows) {}

  MatrixRegion rows(Int first, Int end) const {
    MatrixRegion part(layout_, end - first, offset + first * layout_.in_c.row,
                      buffer ? buffer + first * layout_.in_buffer.row : nullptr);
    part.bias_offset = bias_offset + first * layout_.bias_stride;
    return part;
  }
  // Those of the sums.
  MatrixStrides strides() const { return buffer ? layout_.in_buffer : layout_.in_c; }

  // Output::open for micro-kernels that can only add to the sums: it applies beta beforehand.
  void open_for_adding(const Output& output, bool leads) const;
  // Adds a partial sum of the same rows to these.
  void add(const Output& output, const MatrixRegion& partial) const;
  // Output::close, a few rows at a time where the post-ops would otherwise need a long table.
  void close(const Output& output) const;

  void pack(const char* first, char* to) const override { layout_.source->pack(first, rows_, to); }
  void unpack(char* first, const Scalar&) const override {
    layout_.source->unpack(first, rows_, buffer);
  }
  // The sums must be adjacent along the rows or along the columns.
  PostOpArgs lines(Lines& room) const override;

 private:
  bool has_contiguous_columns() const { return strides().row == size_of(layout_.accumulator); }

  const Layout& layout_;
  Int rows_;
};

}  // namespace tilemul
