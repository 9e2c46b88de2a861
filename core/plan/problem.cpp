#include "plan/problem.h"

#include <cstdlib>
#include <tuple>

namespace tilemul {

Int Problem::extent_of(Role role) const {
  Int extent = 1;
  for (const Axis& axis : axes) extent *= axis.role == role ? axis.extent : 1;
  return extent;
}

double Problem::terms() const {
  double count = no_output ? 0 : 1;
  for (const Axis& axis : axes) count *= real(axis.extent);
  return count;
}

double Problem::flops() const {
  return no_terms ? 0 : terms() * real(k_pack.size) * (is_complex(types.result) ? 8 : 2);
}

Problem Problem::swapped() const {
  Problem other = *this;
  std::swap(other.types.format[A], other.types.format[B]);
  std::swap(other.types.conj[A], other.types.conj[B]);
  std::swap(other.k_pack.stride[A], other.k_pack.stride[B]);
  for (Axis& axis : other.axes) {
    std::swap(axis.stride[A], axis.stride[B]);
    std::swap(axis.table[A], axis.table[B]);
    axis.role = swapped_role(axis.role);
  }
  return other;
}

std::string Problem::key() const {
  std::string text = name_of(types.result);
  for (const Format& format : types.format) {
    text.append(format.byte_swapped ? ",swapped " : ",").append(name_of(format.type));
    if (format.rounded_to) text.append(">").append(name_of(*format.rounded_to));
  }
  for (const Axis& axis : axes) {
    text.append(" ").append(name_of(axis.role)).append(std::to_string(axis.extent));
    for (int operand : {A, B, C}) text.append(":").append(std::to_string(axis.stride[operand]));
  }
  return text;
}

namespace {

bool continues(const Axis& inner, const Axis& outer) {
  if (inner.role != outer.role || inner.has_table() || outer.has_table()) return false;
  if (inner.window || outer.window) return false;
  for (int operand : {A, B, C, kBias}) {
    Int end;
    if (__builtin_mul_overflow(inner.stride[operand], inner.extent, &end)) return false;
    if (outer.stride[operand] != end) return false;
  }
  return true;
}

}  // namespace

void normalise(Axes& axes) {
  for (Axis& axis : axes) {
    axis.cache_block = 1;
    if (axis.role == Role::k || axis.window) continue;
    axis.role = axis.stride[A] == 0 ? Role::n : axis.stride[B] == 0 ? Role::m : Role::batch;
  }
  axes.sort_by([](const Axis& axis) {
    return std::tuple(axis.role, std::abs(axis.stride[C]), std::abs(axis.stride[A]),
                      std::abs(axis.stride[B]));
  });
  for (int inner = 0; inner < axes.size(); ++inner) {
    for (int outer = inner + 1; outer < axes.size();) {
      if (continues(axes[inner], axes[outer])) {
        axes[inner].extent *= axes[outer].extent;
        axes.erase(outer);
      } else {
        ++outer;
      }
    }
  }
}

const char* name_of(Role role) {
  constexpr const char* names[] = {"batch", "m", "n", "k"};
  return names[static_cast<int>(role)];
}

}  // namespace tilemul
