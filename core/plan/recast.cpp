#include "plan/recast.h"

#include <cstdlib>

#include "plan/cost/thresholds.h"

namespace tilemul {
namespace {

// Conjugating the result is a pass of its own, which a shorter sum does not repay.
constexpr Int kLeastConjugatedDepth = 16;

DType part_of(DType type) { return type == DType::complex64 ? DType::float32 : DType::float64; }

bool holds(const Family& family, int operand, const Types& types) {
  const Format& format = types.format[operand];
  const DType packed = family.packed[operand];
  if (format.type == DType::boolean || !kernels_for(family, format)) return false;
  // These instructions round more coarsely than float32 does, which only bfloat16 hides.
  if (!is_integer(packed))
    return types.result == packed && types.format[C].type == packed && !types.keeps_subnormals;
  if (family.needs_seven_bits && !is_signed(packed)) return format.has_seven_bits;
  const bool sign_wraps_away = size_of(types.result) <= size_of(format.type);
  return format.type == packed || size_of(format.type) < size_of(packed) || sign_wraps_away ||
         format.has_seven_bits;
}

// The K axis along which most bytes have their K-packs adjacent, or -1.
int axis_to_pack(const Problem& problem, int size) {
  const int larger = problem.extent_of(Role::m) >= problem.extent_of(Role::n) ? A : B;
  const auto rank = [&](int i) {
    const Axis& axis = problem.axes[i];
    return std::pair(axis.stride[larger] != problem.stored_bytes(larger),
                     axis.stride[1 - larger] != problem.stored_bytes(1 - larger));
  };
  int best = -1;
  for (int i = 0; i < problem.axes.size(); ++i) {
    const Axis& axis = problem.axes[i];
    if (axis.role != Role::k || axis.extent % size != 0) continue;
    if (best < 0 || rank(i) < rank(best)) best = i;
  }
  return best;
}

}  // namespace

std::optional<Problem> as_real(const Problem& problem) {
  const Types& types = problem.types;
  const bool a_is_complex = is_complex(types.format[A].type);
  const int complex = a_is_complex ? A : B;
  if (!is_complex(types.result) || !is_complex(types.format[C].type) ||
      a_is_complex == is_complex(types.format[B].type) || !types.post_ops.empty() ||
      problem.tables || problem.no_terms || problem.no_output || problem.terms() >= 0x1p60) {
    return std::nullopt;
  }
  // A single number may be the 1 that a sum is multiplied by, whose zero must not meet an infinity.
  const auto moves = [&](const Axis& axis) { return axis.stride[complex] != 0; };
  if (std::none_of(problem.axes.begin(), problem.axes.end(), moves)) return std::nullopt;
  if (types.conj[complex] &&
      (problem.extent_of(Role::k) < kLeastConjugatedDepth || types.format[C].byte_swapped)) {
    return std::nullopt;
  }
  Problem recast = problem;
  recast.types.result = part_of(types.result);
  recast.types.conj[A] = recast.types.conj[B] = false;
  Axis parts{2, {0, 0, 0, 0}, 1, Role::n, 0};
  for (int operand : {complex, C}) {
    DType& type = recast.types.format[operand].type;
    type = part_of(type), parts.stride[operand] = size_of(type);
  }
  recast.axes.push_back(parts);
  normalise(recast.axes);
  return recast;
}

std::optional<Problem> as_three_products(const Problem& problem) {
  const Types& types = problem.types;
  const auto is_plain = [&](const Format& x) { return x.type == types.result && !x.byte_swapped; };
  if (!is_complex(types.result) || !std::all_of(types.format, types.format + 3, is_plain) ||
      problem.tables || problem.window || problem.no_terms || problem.no_output ||
      problem.terms() >= 0x1p60) {
    return std::nullopt;
  }
  for (Role role : {Role::m, Role::n, Role::k}) {
    if (problem.extent_of(role) < kLeastSideOfThreeProducts) return std::nullopt;
  }
  Problem recast = problem;
  recast.types.result = part_of(types.result), recast.has_planes = true;
  recast.axes.push_back({3, {0, 0, 0, 0}, 3, Role::batch, kPlanesTag});
  return recast;
}

std::optional<KPacked> as_k_packs(const Problem& problem, const Isa& target, bool on_tiles) {
  const Types& types = problem.types;
  const auto has_tag = [](const Axis& axis) { return axis.tag != 0; };
  if (std::any_of(problem.axes.begin(), problem.axes.end(), has_tag)) return std::nullopt;
  if (size_of(types.format[A].type) > 2 || size_of(types.format[B].type) > 2 || problem.tables ||
      problem.no_terms || problem.no_output) {
    return std::nullopt;
  }
  // The check for subnormal numbers reads the smaller operand, and must not outweigh the product.
  constexpr Int kLeastUses = 8;
  if (!is_integer(types.result) &&
      std::max(problem.extent_of(Role::m), problem.extent_of(Role::n)) < kLeastUses) {
    return std::nullopt;
  }
  for (const DotProductFamily& kernels : dot_product_families(target)) {
    const Family& family = *kernels.family;
    if (family.accumulator != types.accumulator() || has_tile_registers(family) != on_tiles)
      continue;
    const int index = axis_to_pack(problem, family.kr);
    if (index < 0 || !holds(family, A, types) || !holds(family, B, types)) continue;
    KPacked k_packed{problem, kernels};
    Axis& axis = k_packed.problem.axes[index];
    k_packed.problem.k_pack = {family.kr, {axis.stride[A], axis.stride[B]}};
    axis.extent /= family.kr;
    if (axis.extent == 1) {
      k_packed.problem.axes.erase(index);
    } else {
      for (int operand : {A, B}) axis.stride[operand] *= family.kr;
    }
    return k_packed;
  }
  return std::nullopt;
}

}  // namespace tilemul
