"""SDDMM: dense times dense, at the blocks of a layout only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tilemul._ops._block_sparse import Sddmm, as_gate, check_sampled, shape_of_sum
from tilemul._rules._blocks import Pair
from tilemul._rules._operands import plain_array
from tilemul._sparse._layout import Layout, check_layout
from tilemul._sparse._matrix import BlockSparse

Matrices = ArrayLike | Sequence[ArrayLike]


def _as_list(operand: Any) -> list[NDArray[Any]]:
    """A list of lists of numbers is one matrix; a list of matrices is several."""
    if isinstance(operand, (list, tuple)) and (not operand or np.ndim(operand[0]) >= 2):
        return [plain_array(matrix) for matrix in operand]
    return [plain_array(operand)]


def as_terms(a: Matrices, b: Matrices) -> tuple[list[Any], list[Any], Pair | None]:
    """The factors of a sum of matrix products, and its shape."""
    lefts, rights = _as_list(a), _as_list(b)
    return lefts, rights, shape_of_sum([x.shape for x in lefts], [x.shape for x in rights])


def sampled_matmul(
    a: Matrices,
    b: Matrices,
    layout: Layout,
    out: BlockSparse | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    gate: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> BlockSparse:
    """Compute the product of two dense matrices at the blocks of a layout only (SDDMM).

    The result is `alpha * gate * (a @ b) + beta * out` at those blocks. For `y = x @ w`, the
    gradient of a block-sparse `w` is `sampled_matmul(x.T, dy, w.layout)`.

    Args:
        a: A matrix of shape `(M, K)`, or a list of matrices whose products are summed in one pass.
        b: A matrix of shape `(K, N)`, or a list as long as `a`.
        layout: The blocks to compute. Its shape is `(M, N)`.
        out: A `BlockSparse` on this layout to write the result to.
        alpha: A factor on the product.
        beta: A factor on what `out` holds. With 0, `out` is never read.
        gate: One real factor for each stored block, in the order of the result's `values`. The
            product is not computed for a block whose factor is zero.
        dtype: The type of the product, as in `matmul`.

    Returns:
        `out` if given, and otherwise a new `BlockSparse` on `layout`.

    Examples:
        >>> a = np.array([[1.0, 2.0], [3.0, 4.0]])
        >>> diagonal = tm.Layout(np.eye(2), block=1)
        >>> tm.sampled_matmul(a, a, diagonal).to_dense().tolist()
        [[7.0, 0.0], [0.0, 22.0]]
    """
    check_layout(layout)
    if out is not None:
        if not isinstance(out, BlockSparse):
            raise TypeError(f"out must be a BlockSparse, not {type(out).__name__}")
        if out.layout is not layout and out.layout != layout:
            raise ValueError(f"out has another layout, {out.layout}, than {layout}")
    target = None if out is None else out._values_to_write()
    lefts, rights, shape = as_terms(a, b)
    check_sampled(shape, layout.shape)
    if not lefts:  # an empty sum
        empty = np.empty(0, out.dtype if out is not None else dtype)
        lefts, rights = [empty.reshape(layout.shape[0], 0)], [empty.reshape(0, layout.shape[1])]
    if out is not None and out._transposed:
        layout, lefts, rights = out._stored, [x.T for x in rights], [x.T for x in lefts]

    operands = [matrix for term in zip(lefts, rights, strict=True) for matrix in term]
    if gate is not None:
        operands.append(as_gate(gate, layout.nblocks))
    values = layout._calls.arrays(target, alpha, beta, Sddmm(layout._index, dtype), *operands)
    return BlockSparse(layout, values) if out is None else out
