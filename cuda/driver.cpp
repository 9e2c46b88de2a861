#include "cuda/driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <mutex>
#include <set>

#include "capi/status.h"
#include "tilemul_cuda.h"

namespace tilemul::cuda {
namespace {

void* find_symbol(const char* name) {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const symbol = library ? dlsym(library, name) : nullptr;
  if (symbol) return symbol;
  throw Failure(TILEMUL_CUDA_NO_DRIVER,
                std::string("there is no driver for CUDA 12 or later: ") + dlerror());
}

struct Driver {
#define TILEMUL_FIND(name) decltype(&::name) name = decltype(&::name)(find_symbol(#name))
  TILEMUL_FIND(cuGetErrorString);
  TILEMUL_FIND(cuCtxGetDevice);
  TILEMUL_FIND(cuDeviceGetAttribute);
  TILEMUL_FIND(cuLibraryLoadData);
  TILEMUL_FIND(cuLibraryGetKernel);
  TILEMUL_FIND(cuKernelSetAttribute);
  TILEMUL_FIND(cuLaunchKernel);
#undef TILEMUL_FIND
};

const Driver& driver() {
  static const Driver found;
  return found;
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  driver().cuGetErrorString(result, &reason);
  throw Failure(TILEMUL_CUDA_DRIVER_ERROR, std::string("the driver could not ") + action + ": " +
                                               (reason ? reason : std::to_string(result)));
}

// A CUkernel belongs to no context, so it outlives any.
CUkernel prepared(const Kernel& kernel, int device) {
  struct Loaded {
    CUlibrary library = nullptr;
    CUkernel handle = nullptr;
    std::set<int> devices;  // that allow its shared memory
  };
  static std::mutex mutex;
  static std::map<const char*, Loaded> known;
  const std::lock_guard lock(mutex);
  Loaded& loaded = known[kernel.image];
  if (loaded.devices.count(device)) return loaded.handle;
  if (!loaded.library) {
    CUlibrary library;
    check(driver().cuLibraryLoadData(&library, kernel.image, nullptr, nullptr, 0, nullptr, nullptr,
                                     0),
          "load a kernel");
    loaded.library = library;
  }
  check(driver().cuLibraryGetKernel(&loaded.handle, loaded.library, "gemm"), "find a kernel");
  check(driver().cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                      kernel.shared_bytes, loaded.handle, device),
        "give a kernel its shared memory");
  loaded.devices.insert(device);
  return loaded.handle;
}

}  // namespace

Device current_device() {
  CUdevice device;
  const CUresult result = driver().cuCtxGetDevice(&device);
  if (result == CUDA_ERROR_NOT_INITIALIZED || result == CUDA_ERROR_INVALID_CONTEXT) {
    throw Failure(TILEMUL_CUDA_NO_CONTEXT,
                  "this thread has no CUDA context: call cudaSetDevice or cuCtxSetCurrent first");
  }
  check(result, "name the context's device");
  const auto read = [&](CUdevice_attribute attribute) {
    int value;
    check(driver().cuDeviceGetAttribute(&value, attribute, device), "describe the device");
    return value;
  };
  const int major = read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  const int minor = read(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (major != 8 && !(major == 9 && minor == 0)) {
    throw Failure(TILEMUL_CUDA_UNSUPPORTED_CHIP,
                  "the device has compute capability " + std::to_string(major) + "." +
                      std::to_string(minor) + ", but the kernels are for 8.x and 9.0");
  }
  return {device, major, read(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)};
}

void launch(const Kernel& kernel, const Device& device, unsigned programs, void* stream,
            void** arguments) {
  const auto function = reinterpret_cast<CUfunction>(prepared(kernel, device.number));
  check(driver().cuLaunchKernel(function, programs, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes,
                                static_cast<CUstream>(stream), arguments, nullptr),
        "launch a kernel");
}

}  // namespace tilemul::cuda
