/* Stands in for libcuda.so.1. Its device's memory is the host's, and it hands each launch to the
 * test. It has no function that waits. */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

int major = 9, minor = 0, multiprocessors = 132, device = 0;
CUresult context_result;
int loads;
CUresult (*on_launch)(const void* image, const unsigned* sizes, int allowed_shared, void* stream,
                      void** arguments);

struct CUlib_st {
  const void* image;
  int allowed_shared[2]; /* by device */
};

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : NULL;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuCtxGetDevice(CUdevice* found) { return *found = device, context_result; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice which) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? major
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? minor
           : attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT     ? multiprocessors
                                                                       : -1;
  return *value >= 0 && which == device ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option* a, void** b,
                           unsigned c, CUlibraryOption* d, void** e, unsigned f) {
  *library = calloc(1, sizeof **library);
  (*library)->image = code, ++loads;
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  *kernel = (CUkernel)library;
  return strcmp(name, "gemm") ? CUDA_ERROR_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice which) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  ((CUlibrary)kernel)->allowed_shared[which] = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned width,
                        unsigned height, unsigned depth, unsigned shared, CUstream stream,
                        void** arguments, void** extra) {
  const unsigned sizes[] = {x, y, z, width, height, depth, shared};
  const CUlibrary library = (CUlibrary)kernel;
  return on_launch(library->image, sizes, library->allowed_shared[device], stream, arguments);
}

/* For the example alone. */
CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* found, int number) { return *found = number, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice which) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_SUCCESS; }
CUresult cuMemAlloc(CUdeviceptr* at, size_t n) {
  return *at = (CUdeviceptr)malloc(n), CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr at) { return free((void*)at), CUDA_SUCCESS; }

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return memcpy((void*)to, from, bytes), CUDA_SUCCESS;
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  return memcpy(to, (void*)from, bytes), CUDA_SUCCESS;
}
