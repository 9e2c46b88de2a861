"""The norms of blocks, and the choice of the strongest."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilemul._ops._block_norms import BlockNorms, check_norm, norm_type
from tilemul._ops._calls import CACHE
from tilemul._rules._blocks import checked_count
from tilemul._rules._geometry import checked_axis, memory_order
from tilemul._rules._operands import plain_array

_ELEMENTS_AT_ONCE = 1 << 18


def block_norms(x: ArrayLike, block: int, axis: int = -1, norm: str = "max") -> NDArray[Any]:
    """Compute the norm of each run of `block` consecutive elements along one axis.

    Args:
        x: An array of any shape.
        block: The length of a run. The last run may be shorter.
        axis: The axis that is cut into runs.
        norm: `"max"` for the largest magnitude, or `"l2"` for the Euclidean norm.

    Returns:
        An array with one element for each run, in float32, or float64 for double-precision input.

    Examples:
        >>> x = np.array([3.0, -4.0, 0.0, 1.0, 2.0])
        >>> tm.block_norms(x, 2).tolist()
        [4.0, 1.0, 2.0]
        >>> np.allclose(tm.block_norms(x, 2, norm="l2"), [5, 1, 2])
        True
    """
    x, block = plain_array(x), checked_count(block, "block", 1)
    check_norm(norm)
    axis, dtype = checked_axis("block_norms", axis, x.ndim), norm_type(x.dtype)
    if x.dtype.kind == "c":
        x = np.abs(x)
    if x.dtype.kind in "biu" or not x.dtype.isnative:
        x = x.astype(dtype)

    # As (outer, length, inner) in memory order, which a dense array of any layout is for free.
    order = memory_order(x)
    x, at = x.transpose(order), order.index(axis)
    length = x.shape[at]
    flat = x.reshape(math.prod(x.shape[:at]), length, math.prod(x.shape[at + 1 :]))
    if flat.strides[2 if flat.shape[2] > 1 else 1] != flat.itemsize:
        flat = np.ascontiguousarray(flat)
    norms: NDArray[Any] = CACHE.arrays(None, 1, 0, BlockNorms(block, norm), flat)
    shape = *x.shape[:at], norms.shape[1], *x.shape[at + 1 :]
    return norms.reshape(shape).transpose(np.argsort(order))


def strongest(blocks: NDArray[Any], count: int) -> NDArray[np.intp]:
    """The flat numbers, increasing, of the `count` blocks of largest Frobenius norm.

    Ties go to the earlier block. A block with NaN ranks first, so that pruning hides no fault.
    """
    size, norms = math.prod(blocks.shape[-2:]), np.empty(blocks.shape[:-2])
    wide = np.complex128 if blocks.dtype.kind == "c" else np.float64
    # In slices, so that the widened copy stays small.
    step = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(blocks.shape[1:])))
    for start in range(0, len(blocks), step):
        part = norms[start : start + step]
        widened = blocks[start : start + step].astype(wide, order="C").reshape(*part.shape, size)
        part[...] = block_norms(widened, size, norm="l2")[..., 0]
    ranks = np.nan_to_num(norms.ravel(), nan=np.inf, posinf=np.inf)
    return np.sort(np.argsort(-ranks, kind="stable")[:count])
