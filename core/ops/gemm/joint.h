// Several products with a common first input, such as a layer's queries, keys and values.
#pragma once

#include <vector>

#include "base/operation.h"

namespace tilemul {

// Its inputs are the common one, and then each part's others. Its `out` is the first part's, and
// its extra outputs are those of the other parts. It gives the bits that the parts would give, in
// one parallel loop for all that are a `Product`; any others run in turn. `threads` only shapes the
// shares. Throws std::invalid_argument without parts, or for one with no input or several outputs.
SharedOperation make_joint(std::vector<SharedOperation> parts, int threads);

}  // namespace tilemul
