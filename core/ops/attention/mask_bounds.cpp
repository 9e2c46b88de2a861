#include "ops/attention/mask_bounds.h"

#include <cstring>

#include "threads/work.h"

namespace tilemul {
namespace {

constexpr Int kKeysAtOnce = 32;

bool hides_all(const char* keys) {
  std::uint64_t words[kKeysAtOnce / 8], any = 0;
  std::memcpy(words, keys, sizeof words);
  for (std::uint64_t word : words) any |= word;
  return !any;
}

ShownKeys shown_by(const char* row, Int keys, Int step) {
  Int first = 0, end = keys;
  while (step == 1 && end - first >= kKeysAtOnce && hides_all(row + first)) first += kKeysAtOnce;
  while (first < end && !row[first * step]) ++first;
  if (first == end) return {0, 0, false};
  while (step == 1 && end - first >= kKeysAtOnce && hides_all(row + end - kKeysAtOnce))
    end -= kKeysAtOnce;
  while (!row[(end - 1) * step]) --end;
  if (step == 1) return {first, end, std::memchr(row + first, 0, end - first) != nullptr};
  Int key = first;
  while (key < end && row[key * step]) ++key;
  return {first, end, key < end};
}

}  // namespace

MaskBounds::MaskBounds(const StridedShape& mask) : mask_(mask) {
  for (int axis : {kSequence, kHeads, kBatch}) {
    if (mask.strides[axis] == 0) {
      mask_.shape[axis] = 1;
    } else {
      strides_[axis] = rows_ * sizeof(ShownKeys), rows_ *= mask.shape[axis];
    }
  }
}

double MaskBounds::find(const char* mask, char* table, int threads) const {
  ShownKeys* const shown = reinterpret_cast<ShownKeys*>(table);
  const Ints &shape = mask_.shape, &strides = mask_.strides;
  const Work scan{rows_, double(rows_) * double(shape[kKeys]) / kScannedBytesPerCycle, kScanTasks};
  scan.share(threads, 0, [&](Int row, Int end, Worker& worker) {
    for (; row < end && !worker.should_stop(); ++row) {
      const Int matrix = row / shape[kSequence];
      const Int offset = matrix / shape[kHeads] * strides[kBatch] +
                         matrix % shape[kHeads] * strides[kHeads] +
                         row % shape[kSequence] * strides[kSequence];
      shown[row] = shown_by(mask + offset, shape[kKeys], strides[kKeys]);
    }
  });
  Int keys = 0;
  for (Int row = 0; row < rows_; ++row) keys += shown[row].end - shown[row].first;
  return double(keys) / double(rows_);
}

}  // namespace tilemul
