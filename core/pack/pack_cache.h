// A thread's packed boxes of one operand, by id, for the length of one product.
#pragma once

#include <cstring>

#include "pack/source.h"

namespace tilemul {

// Only a layout within the scratch: the state is in the scratch itself.
class PackCache {
 public:
  PackCache() = default;
  // Takes its bytes from `scratch_bytes` on, and adds them to it.
  PackCache(Int box_bytes, Int slots, Int& scratch_bytes)
      : slots_(box_bytes ? slots : 0),
        box_bytes_(box_bytes),
        tags_(scratch_bytes),
        boxes_(tags_ + round_up(slots_ * 8, 64)) {
    scratch_bytes = boxes_ + slots_ * box_bytes;
  }

  static Int slots_within_budget(Int box_bytes) { return kPackCacheBytes / (box_bytes + 8); }

  void clear(char* scratch) const {
    if (slots_) std::memset(scratch + tags_, 0xff, slots_ * 8);
  }
  bool holds(const char* scratch, Int id) const {
    return slots_ && reinterpret_cast<const Int*>(scratch + tags_)[slot_of(id)] == id;
  }

  Int slots() const { return slots_; }
  Int box_bytes() const { return box_bytes_; }
  char* slot(char* scratch, Int id) const { return scratch + boxes_ + slot_of(id) * box_bytes_; }

  // The box as the kernel reads it: `origin` itself if the operand is not packed.
  char* get(char* scratch, Int id, const Source* source, char* origin,
            const Int* corner = nullptr) const {
    if (!slots_) return origin;
    return get(scratch, id, [&](char* packed) { source->pack(origin, corner, packed); });
  }
  template <class Pack>
  char* get(char* scratch, Int id, Pack pack) const {
    char* const packed = slot(scratch, id);
    Int& tag = reinterpret_cast<Int*>(scratch + tags_)[slot_of(id)];
    if (tag != id) pack(packed), tag = id;
    return packed;
  }

 private:
  Int slot_of(Int id) const { return id < slots_ ? id : slots_ == 1 ? 0 : id % slots_; }

  Int slots_ = 0, box_bytes_ = 0, tags_ = 0, boxes_ = 0;
};

}  // namespace tilemul
