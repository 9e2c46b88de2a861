// A few adjacent numbers in registers: whole vectors, and then ever shorter ones. Nothing is masked,
// so no byte beyond them is touched, and a load finds the store before it in the same pieces.
#pragma once

#include <type_traits>

#include "kernels/arithmetic.h"

namespace tilemul {
namespace {

template <class T, int Count>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Count * sizeof(T))));
};
template <class T>
struct VectorOf<T, 1> {
  using Type = T;
};

// Only whole vectors have a fused form in every instruction set.
template <class V>
TILEMUL_INLINE V plus_product(V sum, V a, V b) {
  if constexpr (std::is_same_v<V, F32> || std::is_same_v<V, F64>) {
    return multiply_add(a, b, sum);
  } else {
    return sum + a * b;
  }
}

template <class T, int Count, class V>
TILEMUL_INLINE T total_of(V vector) {
  if constexpr (Count == 1) {
    return vector;
  } else if constexpr (Count == 2) {
    return vector[0] + vector[1];
  } else {
    using Half = typename VectorOf<T, Count / 2>::Type;
    const char* const bytes = reinterpret_cast<const char*>(&vector);
    return total_of<T, Count / 2>(load<Half>(bytes) + load<Half>(bytes + sizeof(Half)));
  }
}

template <class T, int Count>
struct Numbers {
  static constexpr int kMostLanes = kVectorBytes / sizeof(T);
  static constexpr int kLanes = Count >= kMostLanes ? kMostLanes : 1 << (31 - __builtin_clz(Count));
  static constexpr int kVectors = Count / kLanes;
  using V = typename VectorOf<T, kLanes>::Type;
  using Rest = Numbers<T, Count % kLanes>;
  using Folded = Numbers<T, kLanes + Count % kLanes>;  // with one vector of each length
  static constexpr int kRegisterCount = kVectors + Rest::kRegisterCount;

  V vectors[kVectors];
  Rest rest;

  static TILEMUL_INLINE Numbers zero() {
    Numbers x;
    TILEMUL_UNROLL for (int i = 0; i < kVectors; ++i) x.vectors[i] = V{};
    x.rest = Rest::zero();
    return x;
  }
  static TILEMUL_INLINE Numbers read(const char* from) {
    Numbers x;
    TILEMUL_UNROLL for (int i = 0; i < kVectors; ++i) x.vectors[i] = load<V>(from + i * sizeof(V));
    x.rest = Rest::read(from + sizeof x.vectors);
    return x;
  }
  TILEMUL_INLINE void write(char* to) const {
    TILEMUL_UNROLL for (int i = 0; i < kVectors; ++i) store(to + i * sizeof(V), vectors[i]);
    rest.write(to + sizeof vectors);
  }

  TILEMUL_INLINE void add(const Numbers& x) {
    TILEMUL_UNROLL for (int i = 0; i < kVectors; ++i) vectors[i] += x.vectors[i];
    rest.add(x.rest);
  }
  TILEMUL_INLINE void scale(T factor) {
    TILEMUL_UNROLL for (int i = 0; i < kVectors; ++i) vectors[i] *= factor;
    rest.scale(factor);
  }
  TILEMUL_INLINE void add_scaled(const Numbers& x, T factor) {
    TILEMUL_UNROLL for (int i = 0; i < kVectors; ++i) {
      vectors[i] = plus_product(vectors[i], x.vectors[i], splat<V>(factor));
    }
    rest.add_scaled(x.rest, factor);
  }
  // The terms of a dot product, which `total` completes.
  TILEMUL_INLINE void add_terms_to(Folded& sum, const Numbers& x) const {
    TILEMUL_UNROLL for (int i = 0; i < kVectors; ++i) {
      sum.vectors[0] = plus_product(sum.vectors[0], vectors[i], x.vectors[i]);
    }
    rest.add_terms_to(sum.rest, x.rest);
  }
  TILEMUL_INLINE T total() const {
    const T head = total_of<T, kLanes>(vectors[0]);
    if constexpr (Count > kLanes) return head + rest.total();
    return head;
  }

  // As complex numbers.
  TILEMUL_INLINE Numbers times_i() const {
    Numbers x;
    TILEMUL_UNROLL for (int i = 0; i < kVectors; ++i) {
      x.vectors[i] = turned(vectors[i], std::make_integer_sequence<int, kLanes>());
    }
    return x;
  }

 private:
  template <int... Lane>
  static TILEMUL_INLINE V turned(V x, std::integer_sequence<int, Lane...>) {
    return V{x[Lane ^ 1]...} * V{T(Lane % 2 ? 1 : -1)...};
  }
};

template <class T>
struct Numbers<T, 0> {
  static constexpr int kRegisterCount = 0;

  static TILEMUL_INLINE Numbers zero() { return {}; }
  static TILEMUL_INLINE Numbers read(const char*) { return {}; }
  TILEMUL_INLINE void write(char*) const {}
  TILEMUL_INLINE void add(const Numbers&) {}
  TILEMUL_INLINE void scale(T) {}
  TILEMUL_INLINE void add_scaled(const Numbers&, T) {}
  TILEMUL_INLINE void add_terms_to(Numbers&, const Numbers&) const {}
};

}  // namespace
}  // namespace tilemul
