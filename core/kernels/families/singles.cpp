// Sums in float32, of that type and of the half types.
#include "kernels/stamp.h"

namespace tilemul {
namespace {

using Math = RealMath<float, F32>;

constexpr StoredKernels kStored[] = {stored_as<Math>(DType::float32),
                                     stored_as<Math, Half<DType::float16>>(DType::float16),
                                     stored_as<Math, Half<DType::bfloat16>>(DType::bfloat16)};
constexpr Family kFamilies[] = {family_of<Math>(kStored, &kTinyTable<Math, kMaxTinySide>)};

}  // namespace

namespace TILEMUL_SET {
extern const Families singles = families_of(kFamilies);
}

}  // namespace tilemul
