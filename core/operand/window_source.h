// The source of a convolution's window, which fills in the padding as it packs.
#pragma once

#include "operand/source.h"

namespace tilemul {

std::unique_ptr<const Source> window_source_of(const Plan& plan, const View& view,
                                               const Extents& extents, const Vectors& vectors);

}  // namespace tilemul
