"""Where pickles of 0.1.0 look for the layer."""

from tilemul.torch._nn._linear import BlockSparseLinear

__all__ = ["BlockSparseLinear"]
