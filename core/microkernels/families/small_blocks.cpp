// Sparse products with small blocks, for every accumulator.
#include "microkernels/sparse/csr_spmm.h"
#include "microkernels/sparse/csr_spmv.h"
#include "microkernels/sparse/index_scans.h"
#include "microkernels/sparse/spgemm.h"
#include "microkernels/sparse/spmm.h"
#include "microkernels/sparse/spmv.h"

namespace tilemul {
namespace {

template <class Kernels>
constexpr void enter(SpmmKernel (&slots)[2]) {
  slots[0] = [](const SpmmArgs& s) {
    (s.positions.data ? Kernels::template gather<true> : Kernels::template gather<false>)(s);
  };
  slots[1] = [](const SpmmArgs& s) {
    (s.positions.data ? Kernels::template scatter<true> : Kernels::template scatter<false>)(s);
  };
}

template <class Kernels>
constexpr void enter_if_it_fits(SpmmKernel (&slots)[2]) {
  if constexpr (Kernels::kFits) enter<Kernels>(slots);
}

template <class T, int Parts, int Rows, bool IsCsr, int... Power>
constexpr void enter_spmm(SpmmKernel (&table)[kSpmmWidths][2],
                          std::integer_sequence<int, Power...>) {
  (enter_if_it_fits<SpmmTile<T, Parts, Rows, 1 << Power, IsCsr>>(table[Power]), ...);
}

template <class T, int... Side>
constexpr void enter_up_to_eight(SmallBlockKernels& kernels) {
  ((kernels.spgemm[Side - 1] = SpgemmTile<T, 1, Side>::run), ...);
  (enter<WideSpmv<T, Side>>(kernels.wide_spmv[Side - 1]), ...);
  (enter<std::conditional_t<Side == 1, CsrSpmv<T>, Spmv<T, Side, Side>>>(
       kernels.spmv[Side - 1][Side - 1]),
   ...);
  (enter_if_it_fits<WideCsrTile<T, Side>>(kernels.wide_csr_spmm[Side - 1]), ...);
}

template <class T, int... Side>
constexpr void enter_rows_and_columns(SmallBlockKernels& kernels) {
  (enter<Spmv<T, Side, 1>>(kernels.spmv[Side - 1][0]), ...);
  (enter<Spmv<T, 1, Side>>(kernels.spmv[0][Side - 1]), ...);
}

// A block that is higher than any of `Rows` takes several tiles. Complex types need no SpMV kernel:
// their elements are so wide that the broadcasts of an SpMM tile read them at the speed of memory.
template <class T, int Parts, int... Rows>
constexpr SmallBlockKernels kernels_of() {
  constexpr auto kPowers = std::make_integer_sequence<int, kSpmmWidths>();
  SmallBlockKernels kernels{};
  (enter_spmm<T, Parts, Rows, false>(kernels.spmm[Rows - 1], kPowers), ...);
  ((kernels.spgemm[Rows - 1] = SpgemmTile<T, Parts, Rows>::run), ...);
  if constexpr (std::is_floating_point_v<T>)
    enter_spmm<T, Parts, 1, true>(kernels.csr_spmm, kPowers);
  if constexpr (std::is_floating_point_v<T> && Parts == 1) {
    enter_up_to_eight<T, 1, 2, 3, 4, 5, 6, 7, 8>(kernels);
    enter_rows_and_columns<T, 2, 3, 4, 8, 16>(kernels);
  }
  return kernels;
}

}  // namespace

namespace TILEMUL_SET {
extern const SmallBlockKernels small_blocks[] = {
    kernels_of<float, 1, 1, 2, 3, 4>(), kernels_of<double, 1, 1, 2, 3, 4>(),
    kernels_of<float, 2, 1, 2>(),       kernels_of<double, 2, 1, 2>(),
    kernels_of<std::uint32_t, 1, 1>(),  kernels_of<std::uint64_t, 1, 1>()};
extern const IndexKernels index = {span_of_numbers, rises_from_zero};
}  // namespace TILEMUL_SET

}  // namespace tilemul
