"""tilemul for PyTorch: differentiable products, and block-sparse layers that prune and grow."""

from tilemul.torch._dense import einsum, matmul
from tilemul.torch._linear import BlockSparseLinear
from tilemul.torch._plans import plan, tune
from tilemul.torch._rewiring import Rewiring
from tilemul.torch._sparse import block_scores, sampled_matmul, sparse_matmul
from tilemul.torch._sparsify import sparsify

__all__ = [
    "BlockSparseLinear",
    "Rewiring",
    "block_scores",
    "einsum",
    "matmul",
    "plan",
    "sampled_matmul",
    "sparse_matmul",
    "sparsify",
    "tune",
]
