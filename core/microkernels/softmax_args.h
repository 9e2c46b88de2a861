// The arguments and the table of the micro-kernels for attention's online softmax.
#pragma once

#include "microkernels/family.h"

namespace tilemul {

// The scores of a sub-block of queries: for each key `step` bytes, with a lane for each query. A
// score's exponential is 2^(rate (score - row maximum)).
struct SoftmaxArgs {
  char* scores;
  Int keys, step;
  double rate;
  void *maxima, *sums;  // the row maximum and the row sum of each lane
};
struct MaskedKey {
  std::uint32_t key, seen_by;  // a bit for each lane that sees the key
};

struct SoftmaxKernels {
  // Adds `factor` times a bias, which lies as the scores do, or else has one number for each key.
  void (*add_bias)(const SoftmaxArgs&, const char* bias, bool is_per_key, double factor);
  // Sets each key's score to minus infinity in the lanes that do not see it.
  void (*mask)(const SoftmaxArgs&, const MaskedKey* keys, Int count);
  // Replaces the scores by their exponentials, and brings the maxima and the sums up to date. Each
  // lane's row of `outputs` is rescaled as its sum is.
  void (*forward)(const SoftmaxArgs&, char* outputs, Int rows, Int row_bytes);
  // Takes the final maxima, and the inverses of the sums. Replaces the scores by the probabilities
  // P, and the `gradients` dP of those by the gradients of the scores, dS = P (dP - delta).
  void (*backward)(const SoftmaxArgs&, char* gradients, const void* deltas);
  bool (*is_finite)(const char* data, Int bytes);
};

}  // namespace tilemul
