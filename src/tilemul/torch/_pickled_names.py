"""The private names that pickles hold, and the modules in which released ones look for classes."""

import sys

from tilemul.torch._fusion._blocks import _fusion_mark
from tilemul.torch._layers._block_sparse import BlockSparseLinear
from tilemul.torch._layers._dense import _accelerated_layer
from tilemul.torch._training._rewiring import Rewiring, _Record
from tilemul.torch._transformers._in_place_of_sdpa import _attention_mark
from tilemul.torch._weights._quantized import _quantized_weight

__all__ = [
    "BlockSparseLinear",
    "Rewiring",
    "_Record",
    "_accelerated_layer",
    "_attention_mark",
    "_fusion_mark",
    "_quantized_weight",
]

_int8_layer = _accelerated_layer  # its name in 0.2.0

# 0.1.0 named the first two, and 0.2.0 the last. Python imports `tilemul.torch`, and so this module,
# before it looks for any of them.
for _name in "_linear", "_rewiring", "_nn", "_nn._rewiring":
    sys.modules[f"tilemul.torch.{_name}"] = sys.modules[__name__]
