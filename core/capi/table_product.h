// A batched product through offset tables. It is cut into tiles, each an ordinary Product: an
// operand is read in place where its tables step evenly within a tile, and else gathered first.
#pragma once

#include "capi/offset_table.h"
#include "run/product.h"

namespace tilemul {

// Roles, as indices.
constexpr int kBatch = 0, kM = 1, kN = 2, kK = 3;
constexpr int kRolesOf[3][3] = {{kBatch, kM, kK}, {kBatch, kK, kN}, {kBatch, kM, kN}};

struct TableProblem {
  Int extents[4];
  OffsetTable tables[3][4];  // by operand and role
  Types types;
};

class TableProduct : public Operation {
 public:
  explicit TableProduct(TableProblem problem);

  void run(const Arguments& arguments) const override;
  std::string describe() const override;

 private:
  struct Tile {
    Int first[4], count[4];
  };

  bool is_gathered(int operand) const;
  // Between tiles of K, a narrow C waits in the accumulator's type, so that it is rounded once.
  bool widens_c() const;
  Int dense_bytes(int buffer) const;
  Int result_tiles() const { return tiles_[kBatch] * tiles_[kM] * tiles_[kN]; }
  // Whether threads share the tiles, or each tile's product.
  bool shares_tiles(int threads) const;
  void set_tile(int role, Int extent);
  void size_tiles();
  std::unique_ptr<Product> plan_tile(const Int (&count)[4]) const;
  void run_tile(const Arguments& arguments, Int index, int threads, char* scratch) const;

  TableProblem problem_;
  Int tile_[4], tiles_[4];                 // by role: a tile's extent, and their number
  int order_[3][3];                        // each operand's roles, slowest first
  std::unique_ptr<Product> products_[16];  // a bit for each role that is at its ragged end
  Int buffers_[5] = {};  // where A, B, C and the widened C start in the scratch, and its end
};

}  // namespace tilemul
