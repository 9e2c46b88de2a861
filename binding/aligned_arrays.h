// Large arrays for results, which start on a cache line, and the largest on a huge page.
#pragma once

#include "numpy_api.h"

namespace tilemul {

// NumPy's own allocator, even while another stands in its place.
PyDataMem_Handler& numpys_handler();

// An ordinary array that owns its memory. Null strides mean C order.
nb::object new_array(nb::handle dtype, const Ints& shape, const Int* strides);

}  // namespace tilemul
