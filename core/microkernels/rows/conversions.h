// The row kernels that load, store and copy. Their input and their result do not overlap.
#pragma once

#include "microkernels/rows/cursor.h"

namespace tilemul {
namespace {

struct Booleans {
  static constexpr int kBytes = 1;
  static TILEMUL_INLINE F32 read(const char* from) {
    return extend_bytes(from) != 0 ? splat<F32>(1.0f) : F32{};
  }
  static TILEMUL_INLINE void write(char* to, F32 value) {
    typedef std::uint8_t Bytes __attribute__((vector_size(kWords)));
    store(to, __builtin_convertvector((U32)(value != 0) & 1, Bytes));
  }
};

// Calls body(first element) for vectors that cover at least `Lanes` elements. A ragged last one
// steps back over its neighbour.
template <int Lanes, class Body>
TILEMUL_INLINE void each_vector(Int length, Body body) {
  for (Int i = 0; i < length - Lanes; i += Lanes) body(i);
  body(length - Lanes);
}

template <int Bytes>
TILEMUL_INLINE void copy_elements(char* to, Int to_step, const char* from, Int from_step,
                                  Int count) {
  for (; count > 0; --count, to += to_step, from += from_step) std::memcpy(to, from, Bytes);
}

template <class Bits>
void copy_rows(const RowArgs& args, char* const* bases, Int rows, Int length) {
  typedef Bits Vector __attribute__((vector_size(kVectorBytes)));
  constexpr int kBytes = sizeof(Bits), kLanes = kVectorBytes / kBytes;
  RowCursor out(args.out, bases), in(args.in[0], bases);
  const bool writes_vectors = out.step == kBytes && length >= kLanes;
  for (; rows > 0; --rows, out.next_row(), in.next_row()) {
    if (writes_vectors && in.step == kBytes) {
      each_vector<kLanes>(
          length, [&](Int i) { store(out.row + i * kBytes, load<Vector>(in.row + i * kBytes)); });
    } else if (writes_vectors && in.step == 0) {
      const Vector same = splat<Vector>(load<Bits>(in.row));
      each_vector<kLanes>(length, [&](Int i) { store(out.row + i * kBytes, same); });
    } else {
      copy_elements<kBytes>(out.row, out.step, in.row, in.step, length);
    }
  }
}

// A row that is strided, or shorter than a vector, goes through a contiguous copy.
template <class Stored>
void load_rows(const RowArgs& args, char* const* bases, Int rows, Int length) {
  constexpr int kBytes = Stored::kBytes;
  RowCursor out(args.out, bases), in(args.in[0], bases);
  for (; rows > 0; --rows, out.next_row(), in.next_row()) {
    if (in.step == kBytes && length >= kWords) {
      each_vector<kWords>(
          length, [&](Int i) { store(out.row + 4 * i, Stored::read(in.row + i * kBytes)); });
      continue;
    }
    for (Int i = 0; i < length; i += kWords) {
      const Int count = length - i < kWords ? length - i : kWords;
      char elements[kWords * kBytes] = {};
      copy_elements<kBytes>(elements, kBytes, in.at(i), in.step, count);
      const F32 value = Stored::read(elements);
      count == kWords ? store(out.row + 4 * i, value) : store_tail(out.row + 4 * i, value, count);
    }
  }
}

template <class Stored>
void store_rows(const RowArgs& args, char* const* bases, Int rows, Int length) {
  constexpr int kBytes = Stored::kBytes;
  RowCursor out(args.out, bases), in(args.in[0], bases);
  for (; rows > 0; --rows, out.next_row(), in.next_row()) {
    const auto vector_at = [&](Int i) {
      return in.step ? load<F32>(in.row + 4 * i) : splat<F32>(load<float>(in.row));
    };
    if (out.step == kBytes && length >= kWords) {
      each_vector<kWords>(length,
                          [&](Int i) { Stored::write(out.row + i * kBytes, vector_at(i)); });
      continue;
    }
    for (Int i = 0; i < length; i += kWords) {
      const Int count = length - i < kWords ? length - i : kWords;
      char elements[kWords * kBytes];
      Stored::write(elements,
                    count < kWords && in.step ? load_tail(in.row + 4 * i, count) : vector_at(i));
      copy_elements<kBytes>(out.at(i), out.step, elements, kBytes, count);
    }
  }
}

template <class Integer>
void load_integer_rows(const RowArgs& args, char* const* bases, Int rows, Int length) {
  RowCursor out(args.out, bases), in(args.in[0], bases);
  for (; rows > 0; --rows, out.next_row(), in.next_row()) {
    for (Int i = 0; i < length; ++i) store(out.row + 4 * i, float(load<Integer>(in.at(i))));
  }
}

}  // namespace
}  // namespace tilemul
