// A plain GEMM after BLIS, as a yardstick for large products: C = A B, for matrices in C order.
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace {

using Int = std::int64_t;

#ifdef __AVX512F__
constexpr int kVectorBytes = 64, kMr = 6, kVectors = 4;
#else
constexpr int kVectorBytes = 32, kMr = 6, kVectors = 2;
#endif
constexpr Int kMostRows = 4200;  // of A that are packed at one time
constexpr Int kHugePage = 2 << 20, kScratchBytes = 32 << 20;

// What the yardstick does otherwise than a GEMM that reads A in place, to be tried one by one.
struct Choices {
  Int depth, b_bytes, shares_a, has_huge_pages, threads;
};

// Kept, since its first use would take as long as a product.
char* scratch(bool has_huge_pages) {
  static thread_local char* kept[2];
  char*& memory = kept[has_huge_pages];
  if (!memory) {
    memory = static_cast<char*>(std::aligned_alloc(kHugePage, kScratchBytes));
    madvise(memory, kScratchBytes, has_huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  }
  return memory;
}

template <class T>
struct Gemm {
  typedef T V __attribute__((vector_size(kVectorBytes), aligned(sizeof(T))));
  static constexpr int kNr = kVectors * kVectorBytes / sizeof(T);

  static void pack_a(const T* a, Int stride, Int rows, Int depth, T* panel) {
    for (Int k = 0; k < depth; ++k) {
      for (int i = 0; i < kMr; ++i) *panel++ = i < rows ? a[i * stride + k] : 0;
    }
  }

  static void pack_b(const T* b, Int stride, Int columns, Int depth, T* panels) {
    for (Int k = 0; k < depth; ++k) {
      for (Int j = 0; j < columns; j += kNr)
        std::memcpy(panels + j * depth + k * kNr, b + k * stride + j, sizeof(T) * kNr);
    }
  }

  static void tile(const T* a, const V* b, Int depth, T* c, Int stride, Int rows, bool adds) {
    V sums[kMr][kVectors] = {};
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < kNr; j += 64 / sizeof(T)) __builtin_prefetch(c + i * stride + j, 1);
    }
#pragma GCC unroll 4
    for (Int k = 0; k < depth; ++k, a += kMr, b += kVectors) {
#pragma GCC unroll 32
      for (int i = 0; i < kMr * kVectors; ++i)
        sums[i / kVectors][i % kVectors] += a[i / kVectors] * b[i % kVectors];
    }
#pragma GCC unroll 32
    for (int i = 0; i < kMr * kVectors; ++i) {
      if (i / kVectors >= rows) break;
      V& to = reinterpret_cast<V*>(c + i / kVectors * stride)[i % kVectors];
      to = adds ? to + sums[i / kVectors][i % kVectors] : sums[i / kVectors][i % kVectors];
    }
  }

  static int run(Int m, Int n, Int k, const T* a, const T* b, T* c, const Choices& choices) {
    const Int kc = choices.depth, nc = choices.b_bytes / (kc * sizeof(T) * kNr) * kNr;
    if (n % kNr != 0 || nc == 0 || kc * (kMostRows + nc) * Int{sizeof(T)} > kScratchBytes) return 1;
    T* const of_caller = reinterpret_cast<T*>(scratch(choices.has_huge_pages));
#pragma omp parallel num_threads(choices.threads)
    for (Int first = 0; first < m; first += kMostRows) {
      T* const own = reinterpret_cast<T*>(scratch(choices.has_huge_pages));
      T *const packed_a = choices.shares_a ? of_caller : own, *const packed_b =
                                                                  own + kMostRows * kc;
      const Int rows = std::min(kMostRows, m - first);
      for (Int p = 0; p < k; p += kc) {
        const Int depth = std::min(kc, k - p);
        const auto pack_panel = [&](Int i) {
          pack_a(a + (first + i) * k + p, k, rows - i, depth, packed_a + i * depth);
        };
        if (choices.shares_a) {
#pragma omp for
          for (Int i = 0; i < rows; i += kMr) pack_panel(i);
        } else {
          for (Int i = 0; i < rows; i += kMr) pack_panel(i);
        }
#pragma omp for schedule(dynamic)
        for (Int q = 0; q < n; q += nc) {
          const Int columns = std::min(nc, n - q);
          pack_b(b + p * n + q, n, columns, depth, packed_b);
          for (Int i = 0; i < rows; i += kMr) {
            for (Int j = 0; j < columns; j += kNr) {
              tile(packed_a + i * depth, reinterpret_cast<const V*>(packed_b + j * depth), depth,
                   c + (first + i) * n + q + j, n, std::min<Int>(kMr, rows - i), p > 0);
            }
          }
        }
      }
    }
    return 0;
  }
};

}  // namespace

// Returns 1 unless `n` is a whole number of tiles, and the cache blocks fit the scratch.
extern "C" int blis_style(Int element_bytes, Int m, Int n, Int k, const void* a, const void* b,
                          void* c, const Choices* choices) {
  const auto run = [&](auto* result) {
    using T = std::remove_pointer_t<decltype(result)>;
    return Gemm<T>::run(m, n, k, static_cast<const T*>(a), static_cast<const T*>(b), result,
                        *choices);
  };
  return element_bytes == 4 ? run(static_cast<float*>(c)) : run(static_cast<double*>(c));
}
