// Memory that a thread keeps from call to call, so that small products never wait for the kernel.
#pragma once

#include "base/dtype.h"

namespace tilemul {

// For large fresh memory, whose small pages would each cost a fault.
void prefer_huge_pages(char* data, Int bytes);

// Borrows the thread's block, 64-byte aligned. Throws std::bad_alloc. A second loan on one thread
// (partial sums; a signal handler that multiplies) gets a block of its own.
class Scratch {
 public:
  explicit Scratch(Int bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  char* data() const { return block_.data; }

  struct Block {
    char* data = nullptr;
    Int bytes = 0;
  };

 private:
  Block block_;
};

}  // namespace tilemul
