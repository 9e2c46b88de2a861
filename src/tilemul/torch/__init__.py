"""tilemul for PyTorch: differentiable products, and block-sparse layers that prune and grow."""

from tilemul.torch._convolution import conv
from tilemul.torch._dense import einsum, linear, matmul
from tilemul.torch._layers._block_sparse import BlockSparseLinear
from tilemul.torch._models._accelerate import accelerate, densify
from tilemul.torch._models._pretrained import from_pretrained
from tilemul.torch._models._report import report
from tilemul.torch._models._sparsify import sparsify
from tilemul.torch._pickled_names import (  # noqa: F401
    _accelerated_layer,
    _attention_mark,
    _fusion_mark,
    _int8_layer,
    _quantized_weight,
)
from tilemul.torch._plans import plan, tune
from tilemul.torch._sparse import block_scores, sampled_matmul, sparse_matmul
from tilemul.torch._structured import attention, grouped_matmul
from tilemul.torch._training._rewiring import Rewiring

__all__ = [
    "BlockSparseLinear",
    "Rewiring",
    "accelerate",
    "attention",
    "block_scores",
    "conv",
    "densify",
    "einsum",
    "from_pretrained",
    "grouped_matmul",
    "linear",
    "matmul",
    "plan",
    "report",
    "sampled_matmul",
    "sparse_matmul",
    "sparsify",
    "tune",
]
