"""Products of the types that have no kernel: bool, object and long double."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import einsum, matmul  # bound now, since a program may put ours in their place
from numpy.typing import NDArray

from tilemul._numpy._bools import any_and
from tilemul._rules import _types
from tilemul._rules._options import check_beta
from tilemul._rules._subscripts import Labels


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
        if beta != 0:
            result = (out if beta == 1 else beta * out) + result
        out[...] = result
        return out

    return run


def _distinct(array: NDArray[Any], labels: Labels, needed: set[int]) -> tuple[Any, Labels]:
    """With diagonals taken, axes of size 1 dropped, and the labels that nothing needs summed."""
    labels = tuple(x for x, size in zip(labels, array.shape, strict=True) if size != 1)
    array, distinct = array.squeeze(), tuple(dict.fromkeys(labels))
    if distinct != labels:
        array = einsum(array, list(map(distinct.index, labels)), list(range(len(distinct))))
    summed = tuple(axis for axis, label in enumerate(distinct) if label not in needed)
    if summed:  # an axis at a time, as objects need not commute
        for axis in summed:
            array = np.add.reduce(array, axis, array.dtype, keepdims=True)
        array = array.squeeze(summed)
    return array, tuple(label for label in distinct if label in needed)


def contract(
    a: NDArray[Any], a_labels: Labels, b: NDArray[Any] | None, b_labels: Labels, labels: Labels
) -> NDArray[Any]:
    """One step of an einsum, as a stack of matrix products.

    Unlike NumPy's einsum, these start a sum from its first term, since an object may not add to 0.
    """
    sizes: dict[int, int] = {}
    whole = []  # each operand's labels, but for those that it broadcasts
    for array, term in (a, a_labels), (b, b_labels):
        shape = () if array is None else array.shape
        whole.append({x: size for x, size in zip(term, shape, strict=True) if size != 1})
        sizes.update(whole[-1])
    product, present = _distinct(a, a_labels, {*labels, *whole[1]})
    if b is not None:
        b, right = _distinct(b, b_labels, {*labels, *whole[0]})
        stack, rows, columns = (
            [x for x in labels if (x in present, x in right) == role]
            for role in ((True, True), (True, False), (False, True))
        )
        summed = [x for x in present if x not in labels]

        def grouped(array: Any, own: Labels, *groups: list[int]) -> NDArray[Any]:
            array = array.transpose([own.index(x) for group in groups for x in group])
            return array.reshape([math.prod(sizes[x] for x in group) for group in groups])  # type: ignore[no-any-return]

        multiply = any_and if a.dtype.kind == "b" else matmul
        product = multiply(
            grouped(product, present, stack, rows, summed),
            grouped(b, right, stack, summed, columns),
        )
        present = (*stack, *rows, *columns)
        product = product.reshape([sizes[label] for label in present])
    product = product.transpose([present.index(label) for label in labels if label in present])
    return product.reshape([sizes.get(label, 1) for label in labels])  # type: ignore[no-any-return]
