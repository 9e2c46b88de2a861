#pragma once
#include <cstdlib>
#include <string>
#include "base/dtype.h"
namespace tilemul {
#ifdef TILEMUL_KNOBS
inline Int knob(const char* name, Int value) {
  const char* text = std::getenv((std::string("K_") + name).c_str());
  return text ? std::atol(text) : value;
}
#else
inline Int knob(const char*, Int value) { return value; }
#endif
}  // namespace tilemul
#ifdef TILEMUL_FIT
extern double fit_params[128];
#define P(i, v) (fit_params[i])
#else
#define P(i, v) (double(v))
#endif
