"""SpGEMM: block-sparse times block-sparse."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilemul import _native
from tilemul._ops._block_sparse import Factor, Spgemm
from tilemul._rules._blocks import Pair
from tilemul._sparse import _blocks, _padding
from tilemul._sparse._layout import Layout
from tilemul._sparse._view import Matrix, MatrixView


def _check_out(out: MatrixView, shape: Pair, block: Pair) -> None:
    if out.shape != shape:
        raise ValueError(f"out has shape {out.shape}, but the product has shape {shape}")
    if out._block != block:
        raise ValueError(
            f"out has blocks of {out._block}, but the product has blocks of {block}: "
            + _blocks.how_to_convert("out", block)
        )


def multiply(
    a: Matrix,
    b: Matrix,
    out: Matrix | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Matrix:
    (rows, summed), (also_summed, columns) = a.shape, b.shape
    if summed != also_summed:
        raise ValueError(
            f"the shapes {a.shape} and {b.shape} do not match: "
            f"a has {summed} columns but b has {also_summed} rows"
        )
    (height, depth), (inner, width) = a._block, b._block
    if depth != inner:
        raise ValueError(
            f"the blocks {height, depth} and {inner, width} do not match: b needs blocks of "
            f"{depth} rows, and {_blocks.how_to_convert('b', (depth, width))}"
        )
    shape, block = (rows, columns), (height, width)
    if out is not None and out._transposed:
        a, b = b.T, a.T
    left = Factor(a._stored._index, a._transposed, a._conjugated)
    right = Factor(b._stored._index, b._transposed, b._conjugated)
    target: Any = None
    if out is None:
        layout = Layout._from_index(_native.product_index(left, right))
    else:
        _check_out(out, shape, block)
        layout, target = out._stored, out._values_to_write()
    spec = Spgemm(layout._index, left, right, dtype, casting, out is None)
    zeros = _padding.of_result(a._zeros, b._zeros)
    by_entries = zeros is not None and not all(np.isfinite(w.values).all() for w in (a, b))
    if target is None or not by_entries:  # a new result gets its type and shape here
        target = layout._calls.arrays(target, alpha, beta, spec, a._shared[0], b._shared[0])
    if by_entries:  # padding would carry an infinity or a NaN
        singles, places = _padding.entries(layout, target, None)
        sums = type(a)(singles, target.take(places).reshape(-1, 1, 1))
        x, y = (type(w)(*w._unpadded()) for w in (a, b))
        target.put(places, multiply(x, y, sums, alpha, beta, dtype, casting).values)
    return a._of(layout, target, zeros) if out is None else out
