#include "ops/attention/mask_bounds.h"

#include <cstring>

#include "threads/work.h"

namespace tilemul {
namespace {

// By memcmp, which has the processor's widest vectors.
bool hides_all(const char* keys, Int count) {
  return count == 0 || (!keys[0] && std::memcmp(keys, keys + 1, count - 1) == 0);
}

// A row without gaps is read forwards only, as the hardware prefetches it.
ShownKeys shown_by(const char* row, Int keys, Int step) {
  Int first = 0, end = keys;
  for (Int run : {256, 16}) {
    while (step == 1 && keys - first >= run && hides_all(row + first, run)) first += run;
  }
  while (first < keys && !row[first * step]) ++first;
  if (first == keys) return {{0, 0}, false};
  Int hidden = first;
  if (step == 1) {
    const auto* const found = static_cast<const char*>(std::memchr(row + first, 0, keys - first));
    hidden = found ? found - row : keys;
    if (hides_all(row + hidden, keys - hidden)) return {{first, hidden}, false};
    while (end - first >= 64 && hides_all(row + end - 64, 64)) end -= 64;
  }
  while (!row[(end - 1) * step]) --end;
  while (hidden < end && row[hidden * step]) ++hidden;
  return {{first, end}, hidden < end};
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

MaskBounds::Summary MaskBounds::find(const char* mask, char* table, int threads) const {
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
  Int sum = 0;
  KeyRange any = kNoKeys;
  for (Int row = 0; row < rows_; ++row)
    sum += shown[row].end - shown[row].first, shown[row].widen(any);
  return {any, double(sum) / double(rows_)};
}

}  // namespace tilemul
