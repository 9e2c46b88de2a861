"""Dense times dense, at the blocks of a layout only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tilemul import _native
from tilemul._geometry import dense
from tilemul._sparse import _blocks
from tilemul._sparse._layout import Layout
from tilemul._sparse._matrix import BlockSparse
from tilemul._sparse._products import as_gate, sparse_result_type

Matrices = ArrayLike | Sequence[ArrayLike]


def _as_list(operand: Any) -> list[NDArray[Any]]:
    """A list of lists of numbers is one matrix; a list of matrices is several."""
    if isinstance(operand, (list, tuple)) and (not operand or np.ndim(operand[0]) >= 2):
        return [np.asarray(matrix) for matrix in operand]
    return [np.asarray(operand)]


def as_terms(a: Matrices, b: Matrices) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    """The factors of a sum of matrix products, all of one shape."""
    lefts, rights = _as_list(a), _as_list(b)
    if len(lefts) != len(rights):
        raise ValueError(f"a lists {len(lefts)} matrices, but b lists {len(rights)}")
    for i, (left, right) in enumerate(zip(lefts, rights, strict=True)):
        which = f" (pair {i})" if len(lefts) > 1 else ""
        if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0]:
            raise ValueError(
                f"a and b must be matrices (M, N) and (N, K), not {left.shape} and "
                f"{right.shape}{which}"
            )
        if len(left) != len(lefts[0]) or right.shape[1] != rights[0].shape[1]:
            raise ValueError(
                f"a @ b has shape {len(left), right.shape[1]}{which}, "
                f"but {len(lefts[0]), rights[0].shape[1]} for the first pair"
            )
    return lefts, rights


def _describe(given: Any, out: NDArray[Any] | None, *operands: NDArray[Any]) -> _native.Call:
    index, values_shape, dtype, gated = given
    matrices = operands[:-1] if gated else operands
    dtypes = tuple(dict.fromkeys(matrix.dtype for matrix in matrices))
    dtype = sparse_result_type(dtypes, out, dtype, "same_kind", gated)
    values = dense(values_shape, dtype, range(3)) if out is None else out
    call: _native.Call = index.plan_sampled(matrices, values, dtype, gated)
    return call


_calls = _native.CallCache(_describe)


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
    """`alpha * gate * (a @ b) + beta * out`, at the blocks of `layout` only: a weight's gradient.

    `a` and `b` may be equally long lists, whose products are summed. `gate` has one factor for each
    stored block; a zero skips the block.
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, not {type(layout).__name__}")
    if out is not None:
        if not isinstance(out, BlockSparse):
            raise TypeError(f"out must be a BlockSparse, not {type(out).__name__}")
        if out.layout is not layout and out.layout != layout:
            raise ValueError(f"out has another layout, {out.layout}, than {layout}")
        if out._conjugated and out.dtype.kind == "c":
            raise ValueError("out is a conjugated view, which cannot be written")
    lefts, rights = as_terms(a, b)
    if not lefts:  # an empty sum
        empty = np.empty(0, out.dtype if out is not None else dtype)
        lefts, rights = [empty.reshape(layout.shape[0], 0)], [empty.reshape(0, layout.shape[1])]
    if (shape := (len(lefts[0]), rights[0].shape[1])) != layout.shape:
        raise ValueError(f"a @ b has shape {shape}, but the layout has shape {layout.shape}")
    if out is not None and out._transposed:
        layout, lefts, rights = out._stored, [x.T for x in rights], [x.T for x in lefts]

    operands = [matrix for pair in zip(lefts, rights, strict=True) for matrix in pair]
    if gate is not None:
        operands.append(as_gate(gate, layout.nblocks))
    given = layout._index, layout._values_shape, dtype, gate is not None
    values = _calls(None if out is None else out._values, alpha, beta, given, *operands)
    if layout.shape[0] % layout.block[0] or layout.shape[1] % layout.block[1]:
        _blocks.clear_overhang(layout, values)
    return BlockSparse(layout, values) if out is None else out
