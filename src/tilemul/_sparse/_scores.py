"""A cheap score for every block of a product, to decide where to grow."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilemul import _dtypes, _native
from tilemul._dense import matmul
from tilemul._forms import check_out, checked_axis
from tilemul._geometry import memory_order
from tilemul._sparse._layout import PairLike, as_block
from tilemul._sparse._sampled import Matrices, as_terms


def _norm_type(*dtypes: _dtypes.DType) -> _dtypes.DType:
    for dtype in dtypes:
        if not _dtypes.is_readable(dtype):
            raise TypeError(f"there are no block norms for the type {dtype}")
    return np.dtype(np.float64 if any(x.char in "dD" for x in dtypes) else np.float32)


def _check_norm(norm: Any) -> None:
    if norm not in ("max", "l2"):
        raise ValueError(f"norm must be 'max' or 'l2', not {norm!r}")


def block_norms(x: ArrayLike, block: int, axis: int = -1, norm: str = "max") -> NDArray[Any]:
    """The norm of each run of `block` elements along an axis: "max" (largest magnitude) or "l2".

    The result is float32, or float64 for double-precision input.
    """
    x, block = np.asarray(x), operator.index(block)
    _check_norm(norm)
    if block < 1:
        raise ValueError(f"block must be at least 1, not {block}")
    axis, dtype = checked_axis("block_norms", axis, x.ndim), _norm_type(x.dtype)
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
    norms = np.empty((*x.shape[:at], -(-length // block), *x.shape[at + 1 :]), dtype)
    _native.block_norms(flat, min(block, max(length, 1)), norm == "l2", norms)
    if norm == "l2":
        np.sqrt(norms, out=norms)
    return norms.transpose(np.argsort(order))


def block_scores(
    a: Matrices,
    b: Matrices,
    block: PairLike = (32, 32),
    norm: str = "max",
    out: NDArray[Any] | None = None,
    alpha: float = 1,
    beta: float = 0,
) -> NDArray[Any]:
    """`alpha * (block norms of a) @ (block norms of b) + beta * out`: a score per block of `a @ b`.

    `a` and `b` may be equally long lists, whose scores are summed. `alpha=0` skips the work.
    """
    rows, columns = as_block(block)
    _check_norm(norm)
    lefts, rights = as_terms(a, b)
    if not lefts:
        raise ValueError("a and b must list at least one pair of matrices")
    dtype = _norm_type(*(matrix.dtype for matrix in (*lefts, *rights)))
    shape = -(-len(lefts[0]) // rows), -(-rights[0].shape[1] // columns)
    if isinstance(out, np.ndarray):
        check_out("block_scores", out.shape, shape)
    if alpha == 0:
        left, right = np.empty((shape[0], 0), dtype), np.empty((0, shape[1]), dtype)
    else:
        left = np.concatenate([block_norms(x, rows, 0, norm) for x in lefts], axis=1)
        right = np.concatenate([block_norms(x, columns, 1, norm) for x in rights], axis=0)
    scores: NDArray[Any] = matmul(left, right, out, alpha=alpha, beta=beta, dtype=dtype)
    return scores
