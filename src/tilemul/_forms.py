"""matmul, dot, tensordot and vecdot as labels: each is one pairwise contraction."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilemul._geometry import Strided
from tilemul._subscripts import Labels

Shape = tuple[int, ...]
# Labels of matmul's own axes. Those of a stack count back from -1, as in broadcasting.
_ROWS, _SUM, _COLUMNS = 0, 1, 2


class Form(NamedTuple):
    a: Labels
    b: Labels
    out: Labels
    conj_a: bool = False


Labeller = Callable[[Strided, Strided, Strided | None, Any], Form]


def _check_summed(name: str, a: Shape, a_axis: int, b: Shape, b_axis: int) -> None:
    if a[a_axis] != b[b_axis]:
        raise ValueError(
            f"{name}: axis {b_axis % len(b)} of operand 1 has size {b[b_axis]}, but is summed with "
            f"axis {a_axis % len(a)} of operand 0, of size {a[a_axis]} (shapes {a} and {b})"
        )


def _check_stacks(name: str, a: Shape, b: Shape) -> None:
    for axis in range(-min(len(a), len(b)), 0):
        if a[axis] != b[axis] and a[axis] != 1 and b[axis] != 1:
            raise ValueError(
                f"{name}: axis {len(b) + axis} of operand 1, of size {b[axis]}, does not broadcast "
                f"with axis {len(a) + axis} of operand 0, of size {a[axis]}"
            )


def check_out(name: str, out: Shape, expected: Shape) -> None:
    if len(out) != len(expected):
        raise ValueError(f"{name}: out has shape {out}, but the result has shape {expected}")
    for axis, (size, wanted) in enumerate(zip(out, expected, strict=True)):
        if size != wanted:
            raise ValueError(
                f"{name}: axis {axis} of out has size {size}, but the result has shape {expected}"
            )


def _stack(rank: int) -> Labels:
    return tuple(range(-rank, 0))


@lru_cache(maxsize=64)
def _matmul_labels(a_rank: int, b_rank: int, stack_rank: int) -> Form:
    rows, columns = (_ROWS,)[: a_rank - 1], (_COLUMNS,)[: b_rank - 1]
    return Form(
        (*_stack(a_rank - 2), *rows, _SUM),
        (*_stack(b_rank - 2), _SUM, *columns),
        (*_stack(stack_rank), *rows, *columns),
    )


def matmul(a: Strided, b: Strided, out: Strided | None, _: None) -> Form:
    left, right = a.shape, b.shape
    if not left or not right:
        raise ValueError(f"matmul: operand {1 if left else 0} is a scalar, but needs an axis")
    _check_summed("matmul", left, -1, right, -2 if len(right) > 1 else -1)
    stack_rank = 0
    if len(left) > 2 or len(right) > 2:
        stack_rank = max(len(left), len(right)) - 2
        _check_stacks("matmul", left[:-2], right[:-2])
    if out is not None:
        core = left[-2:-1] + (right[-1:] if len(right) > 1 else ())
        stack = np.broadcast_shapes(left[:-2], right[:-2]) if stack_rank else ()
        # As in NumPy, the stack of out may be larger still, or lack leading axes of size 1.
        given = out.shape[: max(len(out.shape) - len(core), 0)]
        stack = (1,) * (len(given) - len(stack)) + stack
        while len(stack) > len(given) and stack[0] == 1:
            stack = stack[1:]
        if len(given) == len(stack):
            stack = tuple(big if x == 1 else x for x, big in zip(stack, given, strict=True))
        check_out("matmul", out.shape, stack + core)
        stack_rank = len(stack)
    return _matmul_labels(len(left), len(right), stack_rank)


def checked_axis(name: str, axis: Any, rank: int) -> int:
    index = operator.index(axis)
    if not -rank <= index < rank:
        raise np.exceptions.AxisError(index, rank, name)
    return index % rank


def _summed_over(name: str, a: Shape, b: Shape, a_axes: Shape, b_axes: Shape) -> Form:
    if len(a_axes) != len(b_axes):
        raise ValueError(f"{name}: {len(a_axes)} axes of operand 0 are summed with {len(b_axes)}")
    a_axes = tuple(checked_axis(f"{name}: operand 0", axis, len(a)) for axis in a_axes)
    b_axes = tuple(checked_axis(f"{name}: operand 1", axis, len(b)) for axis in b_axes)
    if len(set(a_axes)) < len(a_axes) or len(set(b_axes)) < len(b_axes):
        raise ValueError(f"{name}: an axis is named twice in {a_axes} or {b_axes}")
    left, right = tuple(range(len(a))), list(range(len(a), len(a) + len(b)))
    for a_axis, b_axis in zip(a_axes, b_axes, strict=True):
        _check_summed(name, a, a_axis, b, b_axis)
        right[b_axis] = a_axis
    return Form(left, tuple(right), tuple(x for x in (*left, *right) if x not in a_axes))


def tensordot(a: Strided, b: Strided, _: Strided | None, axes: tuple[Shape, ...]) -> Form:
    return _summed_over("tensordot", a.shape, b.shape, *axes)


def dot(a: Strided, b: Strided, out: Strided | None, _: None) -> Form:
    axes = ((-1,), (max(len(b.shape) - 2, 0),)) if a.shape and b.shape else ((), ())
    form = _summed_over("dot", a.shape, b.shape, *axes)
    if out is not None:
        check_out("dot", out.shape, tuple((a.shape + b.shape)[label] for label in form.out))
    return form


def vecdot(a: Strided, b: Strided, _: Strided | None, axis: int) -> Form:
    terms, stacks = [], []
    for i, shape in enumerate((a.shape, b.shape)):
        at = checked_axis(f"vecdot: operand {i}", axis, len(shape))
        stack = _stack(len(shape) - 1)
        terms.append((*stack[:at], _SUM, *stack[at:]))
        stacks.append(shape[:at] + shape[at + 1 :])
    _check_summed("vecdot", a.shape, axis, b.shape, axis)
    _check_stacks("vecdot", *stacks)
    return Form(terms[0], terms[1], _stack(max(map(len, stacks))), conj_a=True)
