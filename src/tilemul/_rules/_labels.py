"""matmul, dot, their kin and linear as einsum labels: each is one contraction of two operands.

Sizes are only compared, so they may be symbolic.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilemul._rules._geometry import Shape, check_out, checked_axis
from tilemul._rules._subscripts import MAX_RANK, Labels

# Labels of matmul's own axes. Those of a stack count back from -1, as in broadcasting.
_ROWS, _SUM, _COLUMNS = 0, 1, 2

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")


class AxisLabels(NamedTuple):
    """A contraction of two operands, as an einsum label for each axis."""

    a: Labels
    b: Labels
    out: Labels
    exact: Labels = ()  # the labels for which a size of 1 does not broadcast
    conj_a: bool = False
    conj_b: bool = False
    bias: Labels = ()

    def subscripts(self) -> tuple[tuple[Labels, Labels], Labels]:
        """As einsum's interleaved form has them, where no label is negative."""
        least = min(self.a + self.b + self.out, default=0)
        a, b, out = (tuple([label - least for label in term]) for term in self[:3])
        return (a, b), out


# Checks the shapes of a, b and out, and labels their axes. It also takes any `axes` or `axis`.
Labeller = Callable[[Shape, Shape, Shape | None, Any], AxisLabels]


def _check_summed(name: str, a: Shape, a_axis: int, b: Shape, b_axis: int) -> None:
    if a[a_axis] != b[b_axis]:
        raise ValueError(
            f"{name}: axis {b_axis % len(b)} of operand 1 has size {b[b_axis]}, but is summed with "
            f"axis {a_axis % len(a)} of operand 0, of size {a[a_axis]}: "
            f"the inner sizes of shapes {a} and {b} differ"
        )


def _stack(rank: int) -> Labels:
    return tuple(range(-rank, 0))


def matmul_labels(a_rank: int, b_rank: int, stack_rank: int | None = None) -> AxisLabels:
    rows, columns = (_ROWS,)[: a_rank - 1], (_COLUMNS,)[: b_rank - 1]
    return AxisLabels(
        (*_stack(a_rank - 2), *rows, _SUM),
        (*_stack(b_rank - 2), _SUM, *columns),
        (*_stack(max(a_rank, b_rank) - 2 if stack_rank is None else stack_rank), *rows, *columns),
        (_ROWS, _SUM, _COLUMNS),
    )


def _stack_rank(name: str, a: Shape, b: Shape, core: Shape, out: Shape | None) -> int:
    """The number of batch axes of the result, whose other axes are `core`.

    `a` and `b` are the operands' batch axes.
    """
    for axis in range(-min(len(a), len(b)), 0):
        if a[axis] != b[axis] and a[axis] != 1 and b[axis] != 1:
            raise ValueError(
                f"{name}: axis {len(b) + axis} of operand 1, of size {b[axis]}, and "
                f"axis {len(a) + axis} of operand 0, of size {a[axis]}, do not broadcast"
            )
    if out is None:
        return max(len(a), len(b))
    stack = np.broadcast_shapes(a, b) if a or b else ()
    # As in NumPy, the stack of out may be larger still, or lack leading axes of size 1.
    given = out[: max(len(out) - len(core), 0)]
    stack = (1,) * (len(given) - len(stack)) + stack
    while len(stack) > len(given) and stack[0] == 1:
        stack = stack[1:]
    if len(given) == len(stack):
        stack = tuple(big if x == 1 else x for x, big in zip(stack, given, strict=True))
    check_out(name, out, stack + core)
    return len(stack)


def matmul(a: Shape, b: Shape, out: Shape | None = None, _: None = None) -> AxisLabels:
    if not a or not b:
        raise ValueError(f"matmul: operand {1 if a else 0} is a scalar, but needs an axis")
    _check_summed("matmul", a, -1, b, -2 if len(b) > 1 else -1)
    core = a[-2:-1] + (b[-1:] if len(b) > 1 else ())
    return matmul_labels(len(a), len(b), _stack_rank("matmul", a[:-2], b[:-2], core, out))


def _check_ranks(name: str, a: Shape, a_least: int, b: Shape, b_least: int) -> None:
    for i, (shape, least) in enumerate(((a, a_least), (b, b_least))):
        if len(shape) < least:
            needs = "two axes" if least == 2 else "an axis"
            raise ValueError(f"{name}: operand {i} has shape {shape}, but needs {needs}")


def matvec(a: Shape, b: Shape, out: Shape | None, _: None) -> AxisLabels:
    _check_ranks("matvec", a, 2, b, 1)
    _check_summed("matvec", a, -1, b, -1)
    stack = _stack(_stack_rank("matvec", a[:-2], b[:-1], a[-2:-1], out))
    left, right = (*_stack(len(a) - 2), _ROWS, _SUM), (*_stack(len(b) - 1), _SUM)
    return AxisLabels(left, right, (*stack, _ROWS), (_ROWS, _SUM))


def vecmat(a: Shape, b: Shape, out: Shape | None, _: None) -> AxisLabels:
    _check_ranks("vecmat", a, 1, b, 2)
    _check_summed("vecmat", a, -1, b, -2)
    stack = _stack(_stack_rank("vecmat", a[:-1], b[:-2], b[-1:], out))
    left, right = (*_stack(len(a) - 1), _SUM), (*_stack(len(b) - 2), _SUM, _COLUMNS)
    return AxisLabels(left, right, (*stack, _COLUMNS), (_SUM, _COLUMNS), conj_a=True)


def linear_labels(x_rank: int, weight_rank: int, bias_rank: int = 0) -> AxisLabels:
    samples, features = _stack(x_rank - 1), (_COLUMNS,)[: weight_rank - 1]
    out = (*samples, *features)
    return AxisLabels(
        (*samples, _SUM), (*features, _SUM), out, (_SUM,), bias=out[len(out) - bias_rank :]
    )


def check_activation(activation: Any) -> None:
    if activation is not None and activation not in ACTIVATIONS:
        raise ValueError(f"activation must be None or one of {ACTIVATIONS}, not {activation!r}")


def linear(x: Shape, weight: Shape, bias: Shape | None, activation: Any) -> AxisLabels:
    check_activation(activation)
    if not x or len(weight) not in (1, 2) or x[-1] != weight[-1]:
        raise ValueError(
            f"linear takes x as (..., in) and a weight as (out, in), not {x} and {weight}"
        )
    shape, bias = x[:-1] + weight[:-1], bias or ()
    last = range(-len(bias), 0)
    if len(bias) > len(shape) or any(bias[i] != shape[i] and bias[i] != 1 for i in last):
        raise ValueError(f"linear: bias has shape {bias}, but the result has shape {shape}")
    return linear_labels(len(x), len(weight), len(bias))


def _summed_over(name: str, a: Shape, b: Shape, a_axes: Shape, b_axes: Shape) -> AxisLabels:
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
    out = tuple(label for label in (*left, *right) if label not in a_axes)
    return AxisLabels(left, tuple(right), out, out + a_axes)


def _as_axes(axes: Any) -> Shape:
    return tuple(map(operator.index, axes)) if np.iterable(axes) else (operator.index(axes),)


def summed_axes(axes: Any) -> tuple[Shape, ...]:
    """tensordot's `axes`, as those of each operand."""
    if type(axes) is int or not np.iterable(axes):
        count = operator.index(axes)
        if not 0 <= count <= MAX_RANK:
            raise ValueError(f"tensordot: cannot sum over {count} axes")
        return tuple(range(-count, 0)), tuple(range(count))
    both = tuple(map(_as_axes, axes))
    if len(both) != 2:
        raise ValueError(f"tensordot: axes must be a number or a pair, not {axes!r}")
    return both


def tensordot(a: Shape, b: Shape, _: Shape | None, axes: Any) -> AxisLabels:
    return _summed_over("tensordot", a, b, *summed_axes(axes))


def dot(a: Shape, b: Shape, out: Shape | None, _: None) -> AxisLabels:
    axes = ((-1,), (max(len(b) - 2, 0),)) if a and b else ((), ())
    labels = _summed_over("dot", a, b, *axes)
    if out is not None:
        check_out("dot", out, tuple((a + b)[label] for label in labels.out))
    return labels


def inner(a: Shape, b: Shape, _: Shape | None, __: None) -> AxisLabels:
    axes = (-1,) if a and b else ()
    return _summed_over("inner", a, b, axes, axes)


def vdot(a: Shape, b: Shape, _: Shape | None, __: None) -> AxisLabels:
    """For operands of the same shape."""
    axes = tuple(range(len(a)))
    return _summed_over("vdot", a, b, axes, axes)._replace(conj_a=True)


def outer(a: Shape, b: Shape, out: Shape | None, _: None) -> AxisLabels:
    """For vectors."""
    if out is not None:
        check_out("outer", out, a + b)
    return _summed_over("outer", a, b, (), ())


def vecdot(a: Shape, b: Shape, out: Shape | None, axis: int) -> AxisLabels:
    terms, stacks = [], []
    for i, shape in enumerate((a, b)):
        at = checked_axis(f"vecdot: operand {i}", axis, len(shape))
        stack = _stack(len(shape) - 1)
        terms.append((*stack[:at], _SUM, *stack[at:]))
        stacks.append(shape[:at] + shape[at + 1 :])
    _check_summed("vecdot", a, axis, b, axis)
    rank = _stack_rank("vecdot", stacks[0], stacks[1], (), out)
    return AxisLabels(terms[0], terms[1], _stack(rank), (_SUM,), conj_a=True)
