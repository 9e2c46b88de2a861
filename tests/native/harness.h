// TEST, CHECK, and seeded random numbers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tilemul.h"

using Int = std::int64_t;
using Sizes = std::vector<Int>;

bool enrol(const char* file, const char* name, void (*body)());
[[noreturn]] void fail(const char* file, int line, const std::string& what);

#define TEST(name)                                                     \
  static void name();                                                  \
  static const bool name##_is_enrolled = enrol(__FILE__, #name, name); \
  static void name()
#define CHECK(condition) ((condition) ? void() : fail(__FILE__, __LINE__, #condition))
#define CHECK_OK(call) \
  ((call) == TILEMUL_OK ? void() : fail(__FILE__, __LINE__, tilemul_last_error()))

// The case at hand, which a failure prints.
extern thread_local std::string context;

// Each test, and each thread, starts from the same seed.
std::uint64_t random_bits();
inline Int random_in(Int least, Int most) {
  return least + Int(random_bits() % (most - least + 1));
}
inline bool one_in(Int count) { return random_in(1, count) == 1; }

template <class T>
T one_of(std::initializer_list<T> choices) {
  return choices.begin()[random_in(0, Int(choices.size()) - 1)];
}

template <class List>
List shuffled(List list) {
  for (Int i = Int(list.size()) - 1; i > 0; --i) std::swap(list[i], list[random_in(0, i)]);
  return list;
}

// 0, step, 2 * step, ...
inline Sizes steps(Int count, Int step = 1) {
  Sizes list(count);
  for (Int i = 0; i < count; ++i) list[i] = i * step;
  return list;
}
