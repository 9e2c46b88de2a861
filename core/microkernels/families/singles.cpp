// Sums in float32, of that type and of the half types.
#include "microkernels/instantiate.h"

namespace tilemul {
namespace TILEMUL_SET {
extern const QuantizedKernels quantized_singles;
}

namespace {

using Math = RealMath<float, F32>;

constexpr StoredKernels kStored[] = {stored_as<Math>(DType::float32),
                                     stored_as<Math, Half<DType::float16>>(DType::float16),
                                     stored_as<Math, Half<DType::bfloat16>>(DType::bfloat16)};
constexpr Family kFamilies[] = {[] {
  Family family = family_of<Math>(kStored, &kTinyTable<Math, kMaxTinySide>);
  family.quantized = &TILEMUL_SET::quantized_singles;
  family.maxima = &kSlidingTable<Math, true>;
  return family;
}()};

}  // namespace

namespace TILEMUL_SET {
extern const Families singles = families_of(kFamilies);
}

}  // namespace tilemul
