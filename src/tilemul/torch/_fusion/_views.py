"""Buffers, and strided views of them whose sizes may be symbolic."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilemul._rules._convolution import axes_of_format, has_channels_last
from tilemul.torch._fusion._sizes import (
    Extent,
    Size,
    all_same,
    exact_quotient,
    hint,
    same,
    simplified,
    source,
)

Extents = tuple[Extent, ...]


class UnsupportedError(Exception):
    """A rule does not take these arguments. PyTorch then runs the operator, or refuses it."""


def need(condition: Any) -> None:
    if not condition:
        raise UnsupportedError


@dataclasses.dataclass(eq=False)
class Buffer:
    """Memory that is written once: by a program, or before the programs that read it."""

    dtype: torch.dtype
    example: Tensor | None = None  # what it is in the traced call, unless a program writes it
    level: int = 0  # of the script; for a program's, that at whose end the program runs
    variable: str | None = None  # a temporary has none
    layout: View = dataclasses.field(init=False)  # of the variable's tensor; or else gapless
    original: View | None = None  # of which `layout` is a copy
    is_given: bool = False  # whether its tensor exists before the program that writes or reads it
    is_static: bool = False  # whether its sizes are constants that no guard has checked yet
    is_shared: bool = False  # whether anything but views of this buffer may see its memory
    is_claimed: bool = False  # whether one of the code's tensors is the variable's own


@dataclasses.dataclass(eq=False, frozen=True)
class View:
    """Strides and offset count elements."""

    buffer: Buffer
    shape: Extents
    strides: Extents
    offset: Extent = 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    def key(self) -> tuple[Any, ...]:
        """Equal for views that are known to have the same elements in the same order."""
        axes = [
            None if same(size, 1) else (source(size), source(stride))
            for size, stride in zip(self.shape, self.strides, strict=True)
        ]
        return self.buffer, source(self.offset), *axes

    def like(self, shape: Sequence[Extent], strides: Sequence[Extent], shift: Extent = 0) -> View:
        return View(self.buffer, tuple(shape), tuple(strides), self.offset + shift)

    def axis(self, dim: Any, more: int = 0) -> int:
        dim, rank = operator.index(dim), self.rank + more
        need(-rank <= dim < rank)
        return int(dim % rank)

    def permuted(self, order: Sequence[int]) -> View:
        """Axes that it does not list are taken at their first index."""
        return self.like([self.shape[i] for i in order], [self.strides[i] for i in order])

    def with_last(self, axis: int) -> View:
        return self.permuted([*range(axis), *range(axis + 1, self.rank), axis])

    def narrowed(self, axis: int, start: Extent, size: Extent, step: Extent = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * step
        return self.like(shape, strides, start * self.strides[axis])

    def selected(self, axis: int, index: Extent) -> View:
        others = [i for i in range(self.rank) if i != axis]
        return self.narrowed(axis, index, 1).permuted(others)

    def unsqueezed(self, axis: int) -> View:
        stride = self.shape[axis] * self.strides[axis] if axis < self.rank else 1
        shape, strides = list(self.shape), list(self.strides)
        shape.insert(axis, 1)
        strides.insert(axis, stride)
        return self.like(shape, strides)

    def expanded(self, shape: Sequence[Extent]) -> View:
        need((more := len(shape) - self.rank) >= 0)
        strides: list[Extent] = [0] * more
        for size, stride, wanted in zip(self.shape, self.strides, shape[more:], strict=True):
            is_kept = same(size, wanted) or (not same(size, 1) and _is_equal(size, wanted))
            need(is_kept or size == 1)
            strides.append(stride if is_kept else 0)
        return self.like(shape, strides)

    def is_contiguous(self) -> bool:
        expected: Extent = 1
        for size, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if not (same(size, 1) or _is_equal(stride, expected) or size == 1):
                return bool(stride == expected or math.prod(self.shape) == 0)
            expected = expected * size
        return True

    def is_channels_last(self) -> bool:
        return has_channels_last(self.shape, self.strides)

    def covers_buffer(self) -> bool:
        """Whether it is known to have each element of a gapless buffer once."""
        expected: Extent = 1
        for axis in sorted(range(self.rank), key=lambda i: _sort_key(self.strides[i])):
            if not (same(self.shape[axis], 1) or same(self.strides[axis], expected)):
                return False
            expected = expected * self.shape[axis]
        return same(self.offset, 0) and same(expected, math.prod(self.buffer.layout.shape))

    def reshaped(self, shape: Extents) -> View | None:
        """None if that takes a copy. The shape must have as many elements, and at least one."""
        if all_same(shape, self.shape):
            return self
        strides = _strides_for(self, shape)
        return None if strides is None else self.like(shape, strides)


def _sort_key(x: Extent) -> tuple[int, int]:
    """A symbol that is 1 in the traced call still makes a stride larger in others."""
    x = simplified(x)
    return hint(x), max(map(len, x.terms)) if isinstance(x, Size) else 0


def _is_equal(a: Extent, b: Extent) -> bool:
    """It leaves a guard only if they are."""
    return hint(a) == hint(b) and a == b


def _strides_for(view: View, shape: Extents) -> list[Extent] | None:
    """From the innermost axis on, it merges the view's axes into runs, and splits those. It asks
    whether a size is 1 only where two axes do not merge, so that other sizes get no guards."""
    axes = [axis for axis in zip(view.shape, view.strides, strict=True) if not same(axis[0], 1)]
    strides: list[Extent] = []
    left: Extent = 1  # of the present run
    # Last axes of size 1 get it, as in PyTorch, whose attention chooses its kernel by that.
    stride: Extent = view.strides[-1] if view.rank else 1
    for size in reversed(shape):
        while axes and exact_quotient(left, size) is None:
            extent, step = axes[-1]
            if not same(left, 1) and step == stride * left:
                left = left * extent
            elif left == 1:
                left, stride = extent, step
            elif extent != 1:
                break
            axes.pop()
        if (rest := left // size) * size != left:
            return None
        strides.append(stride)
        left, stride = rest, stride * size
    return strides[::-1]


def dense_strides(shape: Extents, order: Sequence[int]) -> Extents:
    """`order` has the axes, outermost first."""
    strides: list[Extent] = [1] * len(shape)
    stride: Extent = 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def broadcast_shape(*shapes: Extents) -> Extents:
    result: list[Extent] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if same(size, 1) or (not same(result[axis], 1) and _is_equal(size, result[axis])):
                continue
            if result[axis] == 1:
                result[axis] = size
            else:
                need(size == 1)
    return tuple(result)


def _is_dense_in(view: View, order: Sequence[int]) -> bool:
    """Unlike `is_contiguous`, it never ties the trace to a size of 1."""
    expected = dense_strides(view.shape, order)
    axes = [*zip(view.shape, view.strides, expected, strict=True)]
    return all(same(size, 1) or _is_equal(stride, wanted) for size, stride, wanted in axes[::-1])


def _is_outside(a: int, b: int, operands: Sequence[Extents]) -> bool | None:
    """By the first of these strides that broadcast along neither axis."""
    for strides in operands:
        if strides[a] == 0 or strides[b] == 0 or same(strides[a], strides[b]):
            continue
        # A multiple is equal only if the inner axis has size 1, and then any order will do.
        if exact_quotient(strides[a], strides[b]) is not None:
            return True
        if exact_quotient(strides[b], strides[a]) is not None:
            return False
        if strides[a] != strides[b]:
            return bool(strides[a] > strides[b])
    return None


def memory_order(shape: Extents, operands: Sequence[View]) -> list[int]:
    """The axes of an elementwise result, outermost first, by PyTorch's insertion sort."""
    order = list(range(len(shape)))
    if all(_is_dense_in(view, range(view.rank)) for view in operands):
        return order
    # PyTorch gives even the axes of size 1 this format's strides, by which later layers know it.
    channels_last = axes_of_format(4, channels_last=True)
    are_images = len(shape) == 4 and all(all_same(view.shape, shape) for view in operands)
    if are_images and all(_is_dense_in(view, channels_last) for view in operands):
        return channels_last
    strides = [view.expanded(shape).strides for view in operands]
    places = [axis for axis in order if not same(shape[axis], 1)]
    # Where the operands leave the order of two axes open, the axes of size 1 have a say.
    if any(_is_outside(a, b, strides) is None for a, b in itertools.combinations(places, 2)):
        places = order.copy()
    axes = places[::-1]
    for i in range(1, len(axes)):
        for j in reversed(range(i)):
            if (swaps := _is_outside(axes[j], axes[i], strides)) is False:
                break
            if swaps:
                axes[i], axes[j], i = axes[j], axes[i], j
    for place, axis in zip(places, reversed(axes), strict=True):
        order[place] = axis
    return order
