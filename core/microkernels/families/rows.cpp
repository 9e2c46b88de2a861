// The kernels of the row-wise operation.
#include "microkernels/rows/conversions.h"
#include "microkernels/rows/elementwise.h"
#include "microkernels/rows/reductions.h"

namespace tilemul {
namespace {

template <class Stored>
constexpr void enter_conversions(RowKernels& kernels, DType type) {
  kernels.load[int(type)] = load_rows<Stored>;
  kernels.store[int(type)] = store_rows<Stored>;
}

template <int... Op>
constexpr RowKernels row_kernels(std::integer_sequence<int, Op...>) {
  RowKernels kernels{};
  ((kernels.elementwise[Op] = elementwise_kernel<Opcode(Op)>()), ...);
  kernels.sum = reduce_rows<Opcode::add, 0>;
  kernels.max = reduce_rows<Opcode::maximum, 0>;
  kernels.sum_of_products = reduce_rows<Opcode::add, 0, 1>;
  kernels.load[int(DType::float32)] = kernels.store[int(DType::float32)] = copy_rows<std::uint32_t>;
  enter_conversions<Half<DType::float16>>(kernels, DType::float16);
  enter_conversions<Half<DType::bfloat16>>(kernels, DType::bfloat16);
  enter_conversions<Booleans>(kernels, DType::boolean);
  kernels.load[int(DType::int32)] = load_integer_rows<std::int32_t>;
  kernels.load[int(DType::int64)] = load_integer_rows<std::int64_t>;
  kernels.copy_halves = copy_rows<std::uint16_t>;
  return kernels;
}

}  // namespace

namespace TILEMUL_SET {
extern const RowKernels rows = row_kernels(std::make_integer_sequence<int, kElementwiseOpcodes>());
}

}  // namespace tilemul
