// The CUDA driver, which is loaded when it is first needed.
#pragma once

#include "cuda/kernels.h"

namespace tilemul::cuda {

struct Device {
  int number, major, multiprocessors;
};

// That of this thread's context, if there are kernels for it.
Device current_device();

void launch(const Kernel& kernel, const Device& device, unsigned programs, void* stream,
            void** arguments);

}  // namespace tilemul::cuda
