// A thread's packed cache blocks of one operand, by id, for the length of one product.
#pragma once

#include <cstring>

#include "operand/source.h"

namespace tilemul {

// This object only says where the slots and their ids lie in a scratch, so all threads can use it.
class PackCache {
 public:
  PackCache() = default;
  // Takes its bytes from `scratch_bytes` on, and adds them to it.
  PackCache(Int slot_bytes, Int slots, Int& scratch_bytes)
      : slots_(slot_bytes ? slots : 0),
        slot_bytes_(slot_bytes),
        tags_(scratch_bytes),
        first_slot_(tags_ + round_up(slots_ * 8, 64)) {
    scratch_bytes = first_slot_ + slots_ * slot_bytes;
  }

  void clear(char* scratch) const {
    if (slots_) std::memset(scratch + tags_, 0xff, slots_ * 8);
  }
  bool holds(const char* scratch, Int id) const {
    return slots_ && reinterpret_cast<const Int*>(scratch + tags_)[slot_of(id)] == id;
  }

  Int slots() const { return slots_; }
  Int slot_bytes() const { return slot_bytes_; }
  char* slot(char* scratch, Int id) const {
    return scratch + first_slot_ + slot_of(id) * slot_bytes_;
  }

  // The slot, for a caller that packs the cache block itself.
  char* claim(char* scratch, Int id) const {
    reinterpret_cast<Int*>(scratch + tags_)[slot_of(id)] = id;
    return slot(scratch, id);
  }

  // The cache block as the micro-kernel reads it: in place, if the operand is not packed.
  char* get(char* scratch, Int id, const Source* source, const Origin& origin) const {
    if (!slots_) return origin.data;
    char* const packed = slot(scratch, id);
    if (!holds(scratch, id)) source->pack(origin, packed), claim(scratch, id);
    return packed;
  }

 private:
  Int slot_of(Int id) const { return id < slots_ ? id : slots_ == 1 ? 0 : id % slots_; }

  Int slots_ = 0, slot_bytes_ = 0, tags_ = 0, first_slot_ = 0;
};

}  // namespace tilemul
