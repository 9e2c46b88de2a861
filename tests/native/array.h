// Test operands. They hold small integers, so that every product is exact. Their memory ends at a
// guard page, and its gaps are poisoned.
#pragma once

#include <memory>

#include "harness.h"

// A Gaussian integer modulo 2^64.
struct Number {
  std::uint64_t real = 0, imag = 0;

  Number operator+(Number x) const { return {real + x.real, imag + x.imag}; }
  Number operator*(Number x) const {
    return {real * x.real - imag * x.imag, real * x.imag + imag * x.real};
  }
  Number conjugate() const { return {real, -imag}; }
  operator tilemul_scalar() const { return {double(Int(real)), double(Int(imag))}; }
};
using Numbers = std::vector<Number>;

Int bytes_of(tilemul_dtype dtype);
bool is_complex(tilemul_dtype dtype);
inline tilemul_dtype any_dtype() {
  return tilemul_dtype(random_in(TILEMUL_FLOAT32, TILEMUL_UINT64));
}
// Mostly the result's own type, else any that it accepts.
tilemul_dtype operand_dtype(tilemul_dtype result);
Number random_scalar(tilemul_dtype dtype);

Sizes row_major(const Sizes& extents);
// With the axes in any order, and sometimes padded, stepped or reversed.
Sizes random_strides(const Sizes& extents);

// Whole pages that hold at least so many bytes, between two that no access survives.
struct GuardedPages {
  GuardedPages() = default;
  explicit GuardedPages(Int least_bytes);

  std::shared_ptr<char> mapping;
  char* first = nullptr;
  Int bytes = 0;
};

class Array {
 public:
  Array(tilemul_dtype dtype, Sizes extents, Sizes strides);
  Array(tilemul_dtype dtype, const Sizes& extents)
      : Array(dtype, extents, random_strides(extents)) {}
  // With a table of offsets for each axis.
  Array(tilemul_dtype dtype, const std::vector<Sizes>& tables);

  char* data() const { return data_; }
  const tilemul_tensor* tensor() const;
  Numbers as_read() const;  // conjugated, if it is to be

  void write_values() const;
  void poison() const;
  // That it holds these, rounded or wrapped to its type, and that nothing around them was written.
  void expect(const Numbers& numbers) const;

  tilemul_dtype dtype;
  Sizes extents, strides;
  Numbers values;  // row-major
  bool conjugate = false;

 private:
  void allocate(const std::vector<Sizes>& tables);

  Sizes offsets_;  // in bytes, of each value
  GuardedPages pages_;
  char* data_ = nullptr;
  mutable tilemul_tensor tensor_;
};
