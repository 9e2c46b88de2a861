"""NumPy's other products: matmul, dot, tensordot and vecdot."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tilemul import _dtypes, _forms, _native, _numpy_route, _steps
from tilemul._geometry import Strided, axes_in, resolve_order
from tilemul._sparse import _products
from tilemul._sparse._matrix import BlockSparse
from tilemul._subscripts import MAX_RANK

# What labels the axes, its argument, and dtype, casting and order.
Options = tuple[_forms.Labeller, Any, Any, Any, Any]


def _through_numpy(
    given: Options, form: _forms.Form, dtype: _dtypes.DType, order: Any
) -> Callable[..., Any]:
    def product(a: NDArray[Any], b: NDArray[Any]) -> Any:
        a, b = a.astype(dtype, copy=False), b.astype(dtype, copy=False)
        if given[0] is _forms.matmul:
            return np.matmul(a, b, order=order)
        if form.conj_a and dtype.kind in "cO":
            a = a.conj()
        result = np.asarray(_numpy_route.contract(a, form.a, b, form.b, form.out), order="C")
        return result if result.ndim or given[0] is _forms.tensordot else result[()]

    return _numpy_route.scaled(product, dtype)


def plan_step(
    given: Options, out: Strided | None, a: Strided, b: Strided
) -> _steps.Step | Callable[..., Any]:
    """The step, or for a type without a kernel a function of (out, alpha, beta, a, b)."""
    labeller, argument, dtype, casting, order = given
    form = labeller(a, b, out, argument)
    order = resolve_order(order, (a, b))
    dtypes, out_dtype = (a.dtype, b.dtype), None if out is None else out.dtype
    dtype = _dtypes.result_type(dtypes, out_dtype, dtype, casting)
    if labeller is _forms.dot and out is not None and out_dtype != dtype:
        raise ValueError(f"dot: out has type {out_dtype}, but the result has type {dtype}")
    if _dtypes.needs_numpy(dtype, dtypes, out_dtype):
        return _through_numpy(given, form, dtype, order)
    layout = axes_in(order, len(form.out))
    step = _steps.planned(
        _native.Pair(form[:3], a, b, out, dtype, layout, form.conj_a, False), (0, 1)
    )
    step.call.unwraps_scalar = labeller is not _forms.tensordot
    return step


def _describe(given: Options, out: Strided | None, a: Strided, b: Strided) -> Any:
    step = plan_step(given, out, a, b)
    return step.call if isinstance(step, _steps.Step) else step


_calls = _native.CallCache(_describe)
_label_matmul = _forms.matmul


def only_out(out: Any) -> Any:
    """A ufunc's `out` may come in a tuple."""
    if not isinstance(out, tuple):
        return out
    if len(out) != 1:
        raise ValueError(f"matmul: a tuple for out must hold one array, not {len(out)}")
    return out[0]


def matmul(
    a: ArrayLike | BlockSparse,
    b: ArrayLike | BlockSparse,
    /,
    out: NDArray[Any] | tuple[NDArray[Any] | None] | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    dtype: DTypeLike | None = None,
    casting: str = "same_kind",
    order: str | None = "K",
) -> Any:
    """`numpy.matmul`, as `out = alpha * (a @ b) + beta * out`.

    With `beta=0`, `out` is never read. Either operand may be a `BlockSparse`.
    """
    if type(a) is not ndarray or type(b) is not ndarray or type(out) is tuple:
        out = only_out(out)
        if isinstance(a, BlockSparse) or isinstance(b, BlockSparse):
            return _products.matmul(a, b, out, alpha, beta, (dtype, casting, order))
    return _calls(out, alpha, beta, (_label_matmul, None, dtype, casting, order), a, b)


def dot(a: ArrayLike, b: ArrayLike, out: NDArray[Any] | None = None) -> Any:
    """`numpy.dot`; `out` may have any strides."""
    return _calls(out, 1, 0, (_forms.dot, None, None, "unsafe", "C"), a, b)


def _as_axes(axes: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, axes)) if np.iterable(axes) else (operator.index(axes),)


def summed_axes(axes: Any) -> tuple[tuple[int, ...], ...]:
    """tensordot's `axes`, as those of each operand."""
    if type(axes) is int or not np.iterable(axes):
        count = operator.index(axes)
        if not 0 <= count <= MAX_RANK:
            raise ValueError(f"tensordot: cannot sum over {count} axes")
        return tuple(range(-count, 0)), tuple(range(count))
    pair = tuple(map(_as_axes, axes))
    if len(pair) != 2:
        raise ValueError(f"tensordot: axes must be a number or a pair, not {axes!r}")
    return pair


def tensordot(a: ArrayLike, b: ArrayLike, axes: int | Sequence[Any] = 2) -> Any:
    """`numpy.tensordot`, without its transposed copies."""
    return _calls(None, 1, 0, (_forms.tensordot, summed_axes(axes), None, "unsafe", "C"), a, b)


def vecdot(a: ArrayLike, b: ArrayLike, axis: int = -1) -> Any:
    """`numpy.vecdot`: the sum of `conj(a) * b` along an axis; the other axes broadcast."""
    return _calls(None, 1, 0, (_forms.vecdot, operator.index(axis), None, "unsafe", "C"), a, b)


def transpose(a: ArrayLike, axes: Sequence[int] | None = None) -> NDArray[Any]:
    """`numpy.transpose`: a view, which every product here reads as it lies."""
    return np.transpose(a, axes)
