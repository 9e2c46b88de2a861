"""Arrays without their data: all that planning looks at."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

_MAX_BYTES = 2**63 - 1


class Strided(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]


def geometry_of(array: Strided) -> Geometry:
    return Geometry(array.shape, array.strides, array.dtype)


def nbytes(array: Strided) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def dense(shape: tuple[int, ...], dtype: np.dtype[Any], order: Sequence[int]) -> Geometry:
    """A gapless array whose axes lie in `order`, outermost first."""
    strides, size = [0] * len(shape), dtype.itemsize
    for axis in reversed(order):
        strides[axis] = size
        size *= max(shape[axis], 1)
    if size > _MAX_BYTES:
        raise ValueError(f"a result of shape {shape} is too large to address")
    return Geometry(shape, tuple(strides), dtype)


def memory_order(array: Strided) -> list[int]:
    """The axes, outermost first."""
    strides = array.strides
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _is_fortran(array: Strided) -> bool:
    size = array.dtype.itemsize
    for extent, stride in zip(array.shape, array.strides, strict=True):
        if extent != 1 and stride != size:
            return 0 in array.shape
        size *= extent
    return True


def resolve_order(order: str | None, operands: Sequence[Strided]) -> str:
    """NumPy's `order` as "C", "F" or "K"."""
    if order in ("K", "C", "F"):
        return order
    if order is None:
        return "K"
    if not isinstance(order, str):
        raise TypeError(f"order must be a string, not {type(order).__name__}")
    if order.upper() == "A":
        return "F" if all(map(_is_fortran, operands)) else "C"
    if order in ("k", "c", "f"):
        return order.upper()
    raise ValueError(f"order must be one of 'C', 'F', 'A' or 'K', not {order!r}")


def axes_in(order: str, rank: int) -> range:
    """The axes of a result, outermost first; "K" counts as "C"."""
    return range(rank - 1, -1, -1) if order == "F" else range(rank)
