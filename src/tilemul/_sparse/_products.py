"""Sparse times dense, along any axis of the dense array."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemul import _dtypes, _native
from tilemul._forms import check_out, checked_axis
from tilemul._geometry import Strided, axes_in, dense, resolve_order
from tilemul._sparse._matrix import BlockSparse

# The index, the stored shape, whether it is transposed and conjugated, x's axis (None: the one that
# matmul sums over), and dtype, casting and order.
Options = tuple[_native.BlockIndex, tuple[int, int], bool, bool, int | None, tuple[Any, Any, Any]]
_DEFAULTS = None, "same_kind", "K"


def as_gate(gate: Any, nblocks: int) -> NDArray[np.float64]:
    gate = np.asarray(gate)
    if gate.dtype.kind not in "biuf" and not _dtypes.is_bfloat16(gate.dtype):
        raise TypeError(f"gate must hold real numbers, not {gate.dtype}")
    if gate.shape != (nblocks,):
        raise ValueError(f"gate must have one number a block, shape ({nblocks},), not {gate.shape}")
    return np.require(gate, np.float64, ["C", "A"])


def sparse_result_type(
    operands: tuple[_dtypes.DType, ...], out: Strided | None, dtype: Any, casting: Any, gated: bool
) -> _dtypes.DType:
    out_dtype = None if out is None else out.dtype
    result = _dtypes.result_type(operands, None, dtype, casting)
    if gated and result.kind in "biu":
        if dtype is not None:
            raise TypeError(f"a gate needs a floating-point product, not one of type {result}")
        result = np.dtype(np.float64)
    if _dtypes.needs_numpy(result, operands, out_dtype):
        names = ", ".join(sorted({str(x) for x in (*operands, out_dtype or result)}))
        raise TypeError(f"there is no block-sparse product for the types {names}")
    return _dtypes.result_type(operands, out_dtype, result, casting)


def describe(
    given: Options, out: Strided | None, values: Strided, x: Strided, gate: Strided | None = None
) -> _native.Call:
    index, stored_shape, transposed, conjugated, axis, (dtype, casting, order) = given
    made, summed = stored_shape[::-1] if transposed else stored_shape
    if not x.shape:
        raise ValueError("the dense operand is a scalar, but needs an axis")
    rank = len(x.shape)
    axis = max(rank - 2, 0) if axis is None else checked_axis("the dense operand", axis, rank)
    if x.shape[axis] != summed:
        raise ValueError(
            f"axis {axis} of the dense operand has size {x.shape[axis]} (shape {x.shape}), "
            f"but is summed with a side of the sparse matrix of size {summed}"
        )
    shape = (*x.shape[:axis], made, *x.shape[axis + 1 :])
    order = resolve_order(order, (x,))
    dtype = sparse_result_type((values.dtype, x.dtype), out, dtype, casting, gate is not None)
    if out is None:
        out = dense(shape, dtype, axes_in(order, rank))
    check_out("the sparse product", out.shape, shape)
    return index.plan_apply(transposed, conjugated, values, x, axis, out, dtype, gate is not None)


_calls = _native.CallCache(describe)


def _options(w: BlockSparse, flipped: bool, axis: int | None, rest: tuple[Any, ...]) -> Options:
    layout = w._stored
    return layout._index, layout._shape, w._transposed != flipped, w._conjugated, axis, rest  # type: ignore[return-value, unused-ignore]


def as_application(a: Any, b: Any, rest: tuple[Any, Any, Any]) -> tuple[Options, Any, Any]:
    """`a @ b` as the options, the values and the dense operand."""
    if not isinstance(a, BlockSparse):
        return _options(b, True, -1, rest), b._values, a
    if isinstance(b, BlockSparse):
        raise TypeError("one operand of a product must be dense; to_dense() makes it so")
    return _options(a, False, None, rest), a._values, b


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    alpha: Any = 1,
    beta: Any = 0,
    rest: tuple[Any, Any, Any] = _DEFAULTS,
) -> Any:
    given, values, x = as_application(a, b, rest)
    return _calls(out, alpha, beta, given, values, x)


def apply(
    w: BlockSparse, x: Any, axis: int, gate: Any, out: Any = None, alpha: Any = 1, beta: Any = 0
) -> NDArray[Any]:
    given = _options(w, True, operator.index(axis), _DEFAULTS)
    gates = () if gate is None else (as_gate(gate, len(w._values)),)
    result: NDArray[Any] = _calls(out, alpha, beta, given, w._values, x, *gates)
    return result
