// The threads of an OpenBLAS that the process has loaded.
#pragma once

namespace tilemul {

// The most that NumPy's may use now: a program that has limited those means to limit its products.
int blas_threads();

}  // namespace tilemul
