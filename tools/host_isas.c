// Prints the instruction sets whose kernels this x86-64 processor would use, as a CMake list.
#include <stdio.h>

int main(void) {
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq")) {
    // Without VNNI, narrow integers are multiplied by the AVX2 kernels.
    printf(__builtin_cpu_supports("avx512vnni") ? "avx512" : "avx512;avx2");
  } else {
    printf(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? "avx2" : "generic");
  }
  return 0;
}
