// Int8 weights on any processor: widened to float32.
#include "kernels/scaled.h"

namespace tilemul::TILEMUL_SET {
extern const ScaledKernels scaled_singles = Scaled<FloatTerms>::kernels();
}
