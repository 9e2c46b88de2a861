"""`matmul`, `einsum` and `tensordot` on Dask arrays, with tilemul's kernels in each task."""

from tilemul.dask._contractions import einsum, matmul, tensordot

__all__ = ["einsum", "matmul", "tensordot"]
