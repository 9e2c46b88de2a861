// SpMM on the small-block micro-kernels.
//
// Either way round, the blocks are read in row-major order. W x gathers from x, and threads share
// it by rows. W^T x scatters into the result, and threads share it as ScatterShares says.
#pragma once

#include "operand/row_cuts.h"
#include "output/matrix_region.h"
#include "threads/work.h"

namespace tilemul {

class SmallSpmm : public Operation {
 public:
  void run(const Arguments& arguments) const override;
  std::string describe() const override;

 protected:
  // One panel of a running product.
  struct Panel {
    const char* values;
    char* x;  // in place or packed
    MatrixStrides x_strides;
    const Output& output;
    const MatrixRegion::Layout& layout;
    MatrixRegion sums;
    const std::vector<SmallTile>* tiles;  // by whether the block row is ragged
    double cycles;
  };

  SmallSpmm(std::shared_ptr<const BlockIndex> index, SmallSpmmPlan plan);

  virtual void multiply_panel(const Panel& panel, char* partial_sums, int threads) const = 0;
  virtual Int work_items() const = 0;

  // Those of `rows` rows of a panel, in a buffer.
  MatrixStrides packed_strides(Int rows, Int vectors) const;
  // The index and the values of a cache block, which are packed to `scratch` if they must be. The
  // arguments may point into `starts`.
  SpmmArgs arguments_for(const Panel& panel, const RowBlock& block, Int (&starts)[2],
                         char* scratch) const;
  // Runs every tile over a cache block. The sums of a gather start at its first row.
  void run_tiles(const Panel& panel, const RowBlock& block, const MatrixRegion& sums,
                 SpmmArgs& args) const;

  std::shared_ptr<const BlockIndex> index_;
  const BlockIndex::Rows& stored_;
  Side rows_, columns_;  // as stored
  SmallSpmmPlan plan_;
  RowCuts cuts_;
  Int task_bytes_ = 0;  // the part of the scratch that each thread has; packed values come first

 private:
  // What panels of one width have in common.
  struct PanelShape {
    MatrixStrides x;  // as the kernels see it
    MatrixRegion::Layout out;
    std::unique_ptr<const MatrixSource> x_source, out_source;  // if they are packed
  };
  PanelShape shape_of_panel(Int vectors);

  ScatteredColumns scattered_{};
  PanelShape panel_shapes_[2];  // a full one, and the last if that is narrower
  std::unique_ptr<const MatrixSource> value_source_;
  Int x_bytes_ = 0, out_bytes_ = 0;  // in the scratch
};

SharedOperation make_small_gather(std::shared_ptr<const BlockIndex> index, SmallSpmmPlan plan);
SharedOperation make_small_scatter(std::shared_ptr<const BlockIndex> index, SmallSpmmPlan plan);

}  // namespace tilemul
