"""Which objects are read as arrays, and what is lost when they are."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemul._system._warnings import warn

_NUMBERS = float, int, complex, np.generic


def refuse_sparse(operand: Any) -> None:
    """NumPy would take it for one object, and multiply every element by that."""
    scipy = sys.modules.get("scipy.sparse")
    if scipy is not None and scipy.issparse(operand):
        raise TypeError(
            f"a dense array is needed here, not SciPy's {type(operand).__name__}: multiply it as "
            "tilemul.BlockSparse.from_scipy(s), or make it dense with s.toarray()"
        )


def _check_losses(operand: Any) -> None:
    if isinstance(operand, (list, tuple)):
        for item in operand if operand and not isinstance(operand[0], _NUMBERS) else ():
            if type(item) is not np.ndarray:
                _check_losses(item)
        return
    refuse_sparse(operand)
    kind, is_array = type(operand), isinstance(operand, np.ndarray)
    mask = getattr(operand, "mask", None) if is_array else None
    if mask is not None and not operand.dtype.names and np.any(mask):
        warn(
            f"the mask of a {kind.__name__} is dropped, and the values under it count: "
            "filled(0) leaves them out of a product"
        )
    for name in "unit", "units":
        # Labelled arrays and tables answer to any name in their data, so there the class decides.
        unit = getattr(operand, name, None) if is_array or hasattr(kind, name) else None
        if unit is not None and str(unit) and not str(unit).endswith("dimensionless"):
            return warn(f"the unit '{unit}' of a {kind.__name__} is dropped")


def plain_array(operand: Any) -> NDArray[Any]:
    """`numpy.asarray`, but never silently another thing than the caller meant."""
    if type(operand) is np.ndarray:
        return operand
    _check_losses(operand)
    array: NDArray[Any] = np.asanyarray(operand)
    if type(array) is not np.ndarray:
        if array is not operand:  # a variable in a file may be read as a masked array
            _check_losses(array)
        return np.asarray(array)
    if array.dtype.kind == "O" and not array.ndim and (shape := _shape_of(operand)):
        raise TypeError(
            f"a dense array is needed here, but this {type(operand).__name__} of shape {shape} "
            "does not convert to one"
        )
    return array


def _shape_of(operand: Any) -> tuple[int, ...]:
    shape = getattr(operand, "shape", ())
    return shape if isinstance(shape, tuple) else ()
