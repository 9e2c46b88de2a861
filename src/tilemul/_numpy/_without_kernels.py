"""Products of the types that have no kernel (bool, object, long double), which NumPy computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import einsum  # bound now, since a program may put ours in its place
from numpy.typing import NDArray

from tilemul._rules import _types
from tilemul._rules._options import check_beta


def scaled(product: Callable[..., Any], dtype: _types.DType) -> Callable[..., Any]:
    """Give `product(*operands)` an out, an alpha and a beta."""

    def factor(name: str, value: Any) -> Any:
        if dtype.kind == "O":
            return value
        _types.scalar_parts(name, value, dtype)
        return dtype.type(value if dtype.kind == "c" else value.real)

    def run(out: NDArray[Any] | None, alpha: Any, beta: Any, *operands: NDArray[Any]) -> Any:
        alpha, beta = factor("alpha", alpha), factor("beta", beta)
        check_beta(beta, out)
        result = product(*operands)
        if alpha != 1:
            result = alpha * result
        if out is None:
            return result
        out[...] = result + beta * out if beta != 0 else result
        return out

    return run


def contract(
    a: NDArray[Any],
    a_labels: tuple[int, ...],
    b: NDArray[Any] | None,
    b_labels: tuple[int, ...],
    labels: tuple[int, ...],
) -> NDArray[Any]:
    """One step of an einsum, with labels renumbered to the 52 that NumPy has."""
    numbers: dict[int, int] = {}

    def renumbered(term: tuple[int, ...]) -> list[int]:
        return [numbers.setdefault(label, len(numbers)) for label in term]

    arguments: list[Any] = [a, renumbered(a_labels)]
    if b is not None:
        arguments += [b, renumbered(b_labels)]
    present = tuple(label for label in labels if label in numbers)
    product = einsum(*arguments, renumbered(present))
    if not present:
        result = np.empty((), a.dtype)
        result[()] = product
        product = result
    return np.expand_dims(product, [i for i, label in enumerate(labels) if label not in numbers])
