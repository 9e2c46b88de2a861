"""From the operands of an operator to a formula over rows: types, numbers and broadcasting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tilemul.torch._fusion._graph import (
    LOADED,
    Rows,
    Term,
    constant,
    graph,
    load,
    row_axis,
    rows_along,
)
from tilemul.torch._fusion._sizes import Size, any_nonnegative, same
from tilemul.torch._fusion._tensors import TracedTensor, view_of
from tilemul.torch._fusion._views import (
    Extents,
    View,
    broadcast_shape,
    dense_strides,
    memory_order,
    need,
)

_LARGEST_FLOAT32, _FLOAT16 = torch.finfo(torch.float32).max, torch.finfo(torch.float16)
_MOST_SINGLE_ROWS = 8192


def number(x: Any) -> float | Size:
    if type(x) is Size:
        return x
    need(isinstance(x, (int, float, np.integer, np.floating)))
    need(not _LARGEST_FLOAT32 < abs(value := float(x)) < math.inf)
    return value


def _overflows(value: float | Size, dtype: torch.dtype) -> bool:
    largest = torch.finfo(dtype).max
    if isinstance(value, Size):  # only float16 has less range than an integer
        return dtype is torch.float16 and bool(abs(value) > int(largest))
    return largest < abs(value) < math.inf


def fitting(value: Any, dtype: torch.dtype) -> Term:
    """PyTorch refuses to fill a tensor with a number that overflows its type."""
    if dtype is torch.bool:
        return constant(float(number(value) != 0))
    need(not _overflows(number(value), dtype))
    return constant(number(value)).rounded(dtype)


@functools.cache
def _promoted(*kinds: tuple[torch.dtype, bool]) -> torch.dtype:
    """Tensors of no axes count only if no other is of a floating-point type."""
    floats = [kind for kind in kinds if kind[0].is_floating_point]
    need(floats and all(dtype in LOADED for dtype, _ in kinds))
    with_axes = [kind for kind in floats if kind[1]]
    return functools.reduce(torch.promote_types, [dtype for dtype, _ in with_axes or floats])


def float_type(*operands: Any) -> torch.dtype:
    return _promoted(
        *[(x.view.dtype, x.view.rank > 0) for x in operands if type(x) is TracedTensor]
    )


def check_rows_pay(shape: Extents, axis: int) -> None:
    """Over many rows of one element, PyTorch is up to 10 times as fast. From two on it is not."""
    if shape:
        need(any_nonnegative(shape[axis] - 2, _MOST_SINGLE_ROWS - math.prod(shape)))


def emit(out: View, axis: int, formula: Term) -> View:
    graph().add(Rows(rows_along(out, axis), formula.rounded(out.dtype)))
    return out


def broadcast_rows(view: View, shape: Extents, axis: int) -> Term:
    """Broadcast to this shape, but for a row of one element."""
    if not shape:
        return load(view.unsqueezed(0))
    more = len(shape) - view.rank
    length = 1 if axis < more or same(view.shape[axis - more], 1) else shape[axis]
    return load(view.expanded((*shape[:axis], length, *shape[axis + 1 :])).with_last(axis))


def _as_converted(view: View, dtype: torch.dtype) -> View:
    """With the strides of the copy that PyTorch makes of an operand of another type."""
    if view.dtype is dtype or not any(same(stride, 0) for stride in view.strides):
        return view
    return view.like(view.shape, dense_strides(view.shape, memory_order(view.shape, [view])))


def _operand(x: Any, shape: Extents, axis: int, dtype: torch.dtype) -> Term:
    """Some of PyTorch's operators round a single number to a half type and some do not, which
    matters where it leaves the range of float16."""
    if type(x) is TracedTensor:
        is_wider_number = x.view.rank == 0 and x.view.dtype not in (dtype, torch.bool)
        need(not (dtype is torch.float16 and is_wider_number))
        return broadcast_rows(x.view, shape, axis).rounded(dtype)
    value = number(x)
    if dtype is torch.float16:
        need(not _overflows(value, dtype))
        need(isinstance(value, Size) or not 0 < abs(value) < _FLOAT16.tiny * _FLOAT16.eps)
    return constant(value)


def _axis_for(out: View, operands: list[View]) -> int:
    """What follows a reduction keeps its rows, so that a whole norm becomes one step."""
    if out.rank and same(out.shape[-1], 1):
        buffers = [view.buffer for view in operands]
        for node in graph().nodes:
            if (
                node.out.buffer in buffers
                and isinstance(node, Rows)
                and same(node.out.shape[-1], 1)
            ):
                return out.rank - 1
    check_rows_pay(out.shape, axis := row_axis(out))
    return axis


def elementwise(
    formula: Callable[..., Term],
    *operands: Any,
    condition: TracedTensor | None = None,
    dtype: torch.dtype | None = None,
    computed_in: torch.dtype | None = None,
    is_contiguous: bool = False,
) -> View:
    """`formula` gets a term for the condition, if there is one, and then one for each operand."""
    computed_in = computed_in or dtype or float_type(*operands)
    views = [_as_converted(x.view, computed_in) for x in operands if type(x) is TracedTensor]
    if condition is not None:
        need(view_of(condition).dtype is torch.bool)
        views, operands = [condition.view, *views], (condition, *operands)
    shape = broadcast_shape(*[view.shape for view in views])
    order = None if is_contiguous else memory_order(shape, views)
    out = graph().new(shape, dtype or computed_in, order)
    axis = _axis_for(out, views)
    return emit(out, axis, formula(*[_operand(x, shape, axis, computed_in) for x in operands]))
