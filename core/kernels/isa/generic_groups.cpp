// The portable kernels have no dot-product instruction.
#include "kernels/kernels.h"

namespace tilemul::generic {
extern const Families groups = {nullptr, 0};
}
