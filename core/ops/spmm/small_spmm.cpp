#include "ops/spmm/small_spmm.h"

#include "ops/spmm/spmm.h"
#include "threads/scratch.h"

namespace tilemul {

using namespace sparse_costs;

SmallSpmm::SmallSpmm(std::shared_ptr<const BlockIndex> index, SmallSpmmPlan plan)
    : index_(std::move(index)),
      stored_(index_->rows(false)),
      rows_(index_->side(0)),
      columns_(index_->side(1)),
      plan_(std::move(plan)),
      cuts_(*index_, plan_.cuts) {
  const DType sum = plan_.types.accumulator(), value = plan_.types.format[A].type;
  const Int elements = index_->count() * rows_.block * columns_.block;
  input_count = 2 + plan_.types.post_ops.operand_count();
  cycles = plan_.cycles;
  if (plan_.if_scattered && index_->is_scattered()) scattered_ = *plan_.if_scattered;
  flops = (is_complex(sum) ? 8 : 2) * double(plan_.vectors) * double(elements);

  panel_shapes_[0] = shape_of_panel(plan_.panel_vectors);
  if (plan_.last_panel_vectors() < plan_.panel_vectors)
    panel_shapes_[1] = shape_of_panel(plan_.last_panel_vectors());
  if (plan_.packs_values) {
    value_source_.reset(new MatrixSource(*plan_.target, value, sum, elements, 1,
                                         {size_of(value), 0}, {size_of(sum), 0}));
    table_bytes += value_source_->table_bytes();
    task_bytes_ = round_up(cuts_.most_entries() * plan_.cuts.block_bytes, 64);
  }
  x_bytes_ = plan_.x.is_packed * plan_.panel_bytes(plan_.x);
  out_bytes_ = plan_.out.is_packed * plan_.panel_bytes(plan_.out);
  scratch_bytes = task_bytes_ + x_bytes_ + out_bytes_;
  table_bytes += sizeof(SmallSpmm);
  for (const auto& lists : plan_.tiles) table_bytes += bytes_of(lists[0]) + bytes_of(lists[1]);
}

void SmallSpmm::run(const Arguments& arguments) const {
  const Scratch scratch(scratch_bytes - task_bytes_);
  char *const packed_x = scratch.data(), *const packed_out = packed_x + x_bytes_;
  const Output output(plan_.types, arguments, 2);
  for (Int first = 0; first < plan_.vectors; first += plan_.panel_vectors) {
    const Int count = std::min(plan_.panel_vectors, plan_.vectors - first);
    const PanelShape& shape = panel_shapes_[count < plan_.panel_vectors];
    char* const x = arguments.inputs[1] + first * plan_.x.vector_stride;
    if (shape.x_source) {
      const Work packing{plan_.x.rows, kPerCopiedElement * double(plan_.x.rows * count),
                         kRepackingTasks};
      packing.share(arguments.threads, 0, [&](Int row, Int end, Worker&) {
        shape.x_source->pack(x + row * plan_.x.row_stride, end - row, packed_x + row * shape.x.row);
      });
    }
    const Panel panel{arguments.inputs[0],
                      shape.x_source ? packed_x : x,
                      shape.x,
                      output,
                      shape.out,
                      {shape.out, plan_.out.rows, first * plan_.out.vector_stride,
                       shape.out_source ? packed_out : nullptr},
                      plan_.tiles[first + count == plan_.vectors],
                      plan_.panel_cycles(count)};
    multiply_panel(panel, packed_out + out_bytes_, arguments.threads);
  }
}

std::string SmallSpmm::describe() const {
  const SmallTile& tile = plan_.tiles[0][0].front();
  return std::string("kernel: ") + plan_.target->name + " small blocks, " +
         (plan_.transposed ? "scatter, " : "gather, ") + std::to_string(tile.rows) + " rows by " +
         std::to_string(tile.vectors) + " vectors\nwork items: " + std::to_string(work_items());
}

MatrixStrides SmallSpmm::packed_strides(Int rows, Int vectors) const {
  const Int element = size_of(plan_.types.accumulator());
  return plan_.layout == VectorLayout::interleaved ? MatrixStrides{vectors * element, element}
                                                   : MatrixStrides{element, rows * element};
}

SmallSpmm::PanelShape SmallSpmm::shape_of_panel(Int vectors) {
  const DType sum = plan_.types.accumulator();
  const auto given = [](const DenseMatrix& matrix) {
    return MatrixStrides{matrix.row_stride, matrix.vector_stride};
  };
  const auto packed = [&](const DenseMatrix& matrix) {
    return packed_strides(matrix.rows, vectors);
  };
  const auto source = [&](const DenseMatrix& matrix, int operand) {
    if (!matrix.is_packed) return std::unique_ptr<MatrixSource>();
    auto made = std::make_unique<MatrixSource>(*plan_.target, plan_.types.format[operand].type, sum,
                                               matrix.rows, vectors, given(matrix), packed(matrix));
    table_bytes += made->table_bytes();
    return made;
  };
  PanelShape shape{plan_.x.is_packed ? packed(plan_.x) : given(plan_.x),
                   {sum, vectors, given(plan_.out), packed(plan_.out),
                    !plan_.types.post_ops.empty(), plan_.bias_stride},
                   source(plan_.x, B),
                   source(plan_.out, C)};
  shape.out.source = shape.out_source.get();
  return shape;
}

SpmmArgs SmallSpmm::arguments_for(const Panel& panel, const RowBlock& block, Int (&starts)[2],
                                  char* scratch) const {
  const Int first = block.entries.first, end = block.entries.end;
  starts[0] = first, starts[1] = end;
  SpmmArgs args{};
  args.starts =
      block.is_whole ? view_from(stored_.starts.view(), block.rows.first) : borrowed_view(starts);
  args.columns = view_from(stored_.columns.view(), first);
  args.row_count = block.rows.end - block.rows.first, args.entries_left = index_->count() - first;
  args.entry_count = end - first;
  args.scattered = scattered_;
  args.block_bytes = plan_.value_strides[0];
  args.row_step = plan_.value_strides[1], args.column_step = plan_.value_strides[2];
  args.block_rows = rows_.block, args.block_columns = columns_.block;
  args.ragged_width = columns_.size % columns_.block;
  args.ragged_column = args.ragged_width ? columns_.size / columns_.block : -1;
  args.end_column = -1;
  args.values = panel.values;
  if (value_source_) {
    const Int area = rows_.block * columns_.block;
    const Int given_bytes = area * size_of(plan_.types.format[A].type);
    stored_.each_run(first, end, [&](Int entry, Int position, Int count) {
      value_source_->pack(panel.values + position * given_bytes, count * area,
                          scratch + (entry - first) * args.block_bytes);
    });
    args.values = scratch;
  } else if (stored_.is_reordered()) {
    args.positions = view_from(stored_.positions.view(), first);
  } else {
    args.values += first * args.block_bytes;
  }
  return args;
}

void SmallSpmm::run_tiles(const Panel& panel, const RowBlock& block, const MatrixRegion& sums,
                          SpmmArgs& args) const {
  // A gather has the sums by row and x by column, and a scatter the other way round.
  std::pair by_row{panel.output.sums(sums), sums.strides()}, by_column{panel.x, panel.x_strides};
  if (plan_.transposed) {
    std::swap(by_row, by_column);
    by_row.first += block.rows.first * rows_.block * by_row.second.row;
  }
  const auto& [rows_data, rows_strides] = by_row;
  const auto& [columns_data, columns_strides] = by_column;
  args.block_row_stride = rows_.block * rows_strides.row;
  args.row_stride = rows_strides.row, args.column_stride = columns_strides.row;
  const char* const values = args.values;
  const bool is_ragged = block.rows.end * rows_.block > rows_.size;
  for (const SmallTile& tile : panel.tiles[is_ragged]) {
    args.values = values + tile.first_row * args.row_step, args.vectors = tile.vectors;
    args.by_row =
        rows_data + tile.first_row * rows_strides.row + tile.first_vector * rows_strides.column;
    args.by_column = columns_data + tile.first_vector * columns_strides.column;
    tile.kernels[plan_.transposed](args);
  }
}

SharedOperation make_spmm(std::shared_ptr<const BlockIndex> index, const SpmmProblem& problem) {
  std::optional<SmallSpmmPlan> plan = plan_small_spmm(index->shape(), problem, isa());
  if (plan && can_run_post_ops(problem.types)) {
    const auto make = plan->transposed ? make_small_scatter : make_small_gather;
    return make(std::move(index), std::move(*plan));
  }
  index->check();
  return std::make_shared<Spmm>(std::move(index), problem);
}

}  // namespace tilemul
