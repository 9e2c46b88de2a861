"""The options that several products take: `order`, `casting`, `conj`, `alpha` and `beta`.

PyTorch's compiler traces these, so the usual values must not reach NumPy.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilemul._rules._geometry import Strided
from tilemul._rules._operands import plain_array

_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


def checked_order(order: Any) -> str:
    """As "K", "C", "F" or "A"."""
    if order is None:
        return "K"
    if not isinstance(order, str):
        raise TypeError(f"order must be a string, not {type(order).__name__}")
    if order.upper() not in ("K", "C", "F", "A"):
        raise ValueError(f"order must be one of 'C', 'F', 'A' or 'K', not {order!r}")
    return order.upper()


def _is_gapless(array: Strided, step: int) -> bool:
    """In Fortran order for a step of 1, and in C order for -1."""
    size = array.dtype.itemsize
    for extent, stride in zip(array.shape[::step], array.strides[::step], strict=True):
        if extent != 1 and stride != size:
            return any(extent == 0 for extent in array.shape)
        size = size * extent
    return True


def result_order(order: Any, operands: Sequence[Strided], follows_operands: bool = False) -> str:
    """The layout of a new result: "C" or "F". "K" is "C", unless the product `follows_operands`."""
    checked = checked_order(order)
    if checked in ("C", "F"):
        return checked
    if checked == "K" and (not follows_operands or all(_is_gapless(x, -1) for x in operands)):
        return "C"  # also if the operands have both orders, as vectors do
    return "F" if all(_is_gapless(operand, 1) for operand in operands) else "C"


def axes_in(order: str, rank: int) -> range:
    """The axes of a result, outermost first."""
    return range(rank - 1, -1, -1) if order == "F" else range(rank)


def check_casting(casting: Any) -> None:
    if not isinstance(casting, str):
        raise TypeError(f"casting must be a string, not {type(casting).__name__}")
    if casting not in _CASTINGS:
        raise ValueError(f"casting must be one of {_CASTINGS}, not {casting!r}")


def conj_flags(conj: Any, count: int) -> tuple[bool, ...] | None:
    if conj is None:
        return None
    try:
        flags = tuple([_flag(flag) for flag in conj])
    except TypeError:
        raise TypeError(f"conj must hold one bool for each operand, not {conj!r}") from None
    if len(flags) != count:
        raise ValueError(f"conj has {len(flags)} flags for {count} operands")
    return flags


def _flag(flag: Any) -> bool:
    return bool(flag if isinstance(flag, (bool, np.bool_)) else operator.index(flag))


def as_number(name: str, value: Any) -> Any:
    """`alpha` or `beta`, out of any NumPy wrapping."""
    if isinstance(value, (int, float, complex)):
        return value
    if isinstance(value, (np.ndarray, np.generic)) and value.ndim == 0:
        value = plain_array(value).item()
    if not isinstance(value, numbers.Complex):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return value


def check_beta(beta: Any, out: object) -> None:
    if out is None and beta != 0:
        raise ValueError("beta scales what out holds, so a non-zero beta needs out")
