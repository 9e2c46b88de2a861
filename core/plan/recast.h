// The same product, as a problem that cheaper kernels can take.
#pragma once

#include "microkernels/family.h"
#include "plan/problem.h"

namespace tilemul {

// Real times complex as a real product, with the parts of a number as one more axis. It leaves out
// any conjugation, and takes only a real alpha and beta.
std::optional<Problem> as_real(const Problem& problem);

// The 3M method: a complex product as a batch of three real ones, whose operands are packed from
// the complex numbers as three planes, and whose results are merged as they are unpacked. The batch
// is the axis with this tag. It takes only a real alpha and beta. Nothing if the product is too
// small to gain.
constexpr std::uint8_t kPlanesTag = 0xff;
std::optional<Problem> as_three_products(const Problem& problem);

struct KPacked {
  Problem problem;
  DotProductFamily kernels;
};
// For the fastest dot-product instruction that holds the operands and whose `kr` divides a K axis:
// among those on vectors, or else among those on tile registers.
std::optional<KPacked> as_k_packs(const Problem& problem, const Isa& target, bool on_tiles = false);

}  // namespace tilemul
