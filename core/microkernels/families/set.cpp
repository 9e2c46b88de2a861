// The record of an instruction set. Like the families beside it, this is compiled once for each:
// TILEMUL_SET is its name, and TILEMUL_SET_HEADER its header in `isa`.
#include "microkernels/sparse/args.h"
#include "microkernels/streams.h"

namespace tilemul::TILEMUL_SET {

extern const Families singles, doubles, complexes, integers, k_packs;
extern const SmallBlockKernels small_blocks[];
extern const IndexKernels index;
extern const RowKernels rows;
extern const Isa set = {
    kName,    kNeeds,       kVectorBytes, kL2Bytes, {&singles, &doubles, &complexes, &integers},
    &k_packs, small_blocks, &index,       &rows,    spin,
    stream};

}  // namespace tilemul::TILEMUL_SET
