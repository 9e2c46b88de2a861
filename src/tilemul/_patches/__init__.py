"""Every change that tilemul makes to another library. docs/accelerate.md has the same list.

A patch replaces something that is the library's own. Only an explicit call applies one, never an
import or a copy, and each can be undone.

A registration adds something at a library's extension point, and replaces nothing. These
are made on import, and stay:

- a controller, in threadpoolctl (`_system/_threads.py`);
- the operators `torch.ops.tilemul`, with their counts of FLOPs (`torch/_ops`);
- an attention implementation and a quantization method, in transformers (`register_attention`,
  `register_quantizer`).

Two are made with the first quantized weight: hooks for the parameters and the children that
PyTorch's modules are given, which ignore any module without one (`torch/_layers/_dense.py`).

`tilemul run` also wraps the function by which multiprocessing and joblib prepare a worker, for as
long as its program runs. `_startup.py` does that before tilemul is imported.
"""

from tilemul._patches import _attributes, _libraries, _numpy, _openblas, _torch
from tilemul._patches._patch import Patch

# From `tilemul.accelerate` until its handle is undone.
NUMPY_PRODUCTS = Patch(_numpy.replace_products)
NUMPY_RESULT_MEMORY = Patch(_numpy.reuse_result_memory)
SCIPY_PRODUCTS = Patch(_attributes.replace)
FILTERS = Patch(_attributes.replace)
OPENBLAS_TIMEOUT = Patch(_openblas.shorten_timeout)
PYSCF_AND_COTENGRA = Patch(_libraries.adapt)

# From `tilemul.torch.accelerate` until `densify` leaves no accelerated attention layer.
TRANSFORMERS_SDPA = Patch(_torch.wrap_sdpa)

# While `tilemul.torch.sparsify` or `accelerate` runs its calibration batches.
TORCH_FUSED_TRANSFORMER = Patch(_torch.disable_fused_transformer)

register_attention, register_quantizer = _torch.register_attention, _torch.register_quantizer
