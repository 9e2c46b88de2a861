"""Where pickles of 0.1.0 look for a `Rewiring`."""

from tilemul.torch._nn._rewiring import Rewiring, _Record

__all__ = ["Rewiring", "_Record"]
