/* A product on a GPU, by the rule's tile and then by each candidate.
 *
 *   cc cuda_gemm.c -ltilemul_cuda -ltilemul -lcuda
 *
 * It uses the driver's interface. Pointers and streams of the CUDA runtime serve as well. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <tilemul_cuda.h>

enum { M = 40, N = 72, K = 56 };

static void check_cuda(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  fprintf(stderr, "CUDA error %d\n", (int)result);
  exit(1);
}

static void check(tilemul_status status) {
  if (status == TILEMUL_OK) return;
  fprintf(stderr, "%s\n", tilemul_last_error());
  exit(1);
}

static CUdeviceptr upload(const void* data, size_t bytes) {
  CUdeviceptr copy;
  check_cuda(cuMemAlloc(&copy, bytes));
  check_cuda(cuMemcpyHtoD(copy, data, bytes));
  return copy;
}

int main(void) {
  static float a[M * K], b[K * N], expected[M * N], found[M * N], zeros[M * N];
  const tilemul_scalar one = {1, 0}, zero = {0, 0};
  for (int i = 0; i < M * K; ++i) a[i] = (float)(i % 5);
  for (int i = 0; i < K * N; ++i) b[i] = (float)(i % 7);
  check(tilemul_gemm(TILEMUL_FLOAT32, TILEMUL_ROW_MAJOR, TILEMUL_NO_TRANSPOSE, TILEMUL_NO_TRANSPOSE,
                     M, N, K, one, a, K, b, N, zero, expected, N));

  CUdevice device;
  CUcontext context;
  check_cuda(cuInit(0));
  check_cuda(cuDeviceGet(&device, 0));
  check_cuda(cuDevicePrimaryCtxRetain(&context, device));
  check_cuda(cuCtxSetCurrent(context));
  const CUdeviceptr left = upload(a, sizeof a), right = upload(b, sizeof b);

  int32_t count, failures = 0;
  check(tilemul_cuda_gemm_count_candidates(TILEMUL_FLOAT32, &count));
  for (int32_t candidate = -1; candidate < count; ++candidate) {
    const CUdeviceptr result = upload(zeros, sizeof zeros);
    check(tilemul_cuda_gemm(TILEMUL_FLOAT32, TILEMUL_ROW_MAJOR, TILEMUL_NO_TRANSPOSE,
                            TILEMUL_NO_TRANSPOSE, M, N, K, one, (const void*)left, K,
                            (const void*)right, N, zero, (void*)result, N, NULL, candidate));
    check_cuda(cuMemcpyDtoH(found, result, sizeof found)); /* waits for the product */
    check_cuda(cuMemFree(result));
    int wrong = 0;
    for (int i = 0; i < M * N; ++i) wrong += found[i] != expected[i];
    printf("candidate %d: %d wrong\n", (int)candidate, wrong);
    failures += wrong;
  }
  check_cuda(cuMemFree(left));
  check_cuda(cuMemFree(right));
  return failures != 0;
}
