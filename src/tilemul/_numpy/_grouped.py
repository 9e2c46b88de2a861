"""Many products of different sizes in one call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from tilemul import _native
from tilemul._ops import _grouped
from tilemul._ops._calls import CACHE

_PLAIN = _grouped.GroupedGemm(None)


def _of_lists(a: Any, b: Any, out: Any, dtype: Any) -> list[NDArray[Any]]:
    for name, given in {"a": a, "b": b, "out": a if out is None else out}.items():
        if not isinstance(given, (list, tuple)):
            raise TypeError(
                f"without offsets, {name} must be a list of matrices, not {type(given).__name__}"
            )
        if len(given) != len(a):
            raise ValueError(f"a lists {len(a)} matrices, but {name} lists {len(given)}")
    rules = functools.partial(_grouped.check_listed_product, dtype)
    results: list[NDArray[Any]] | None = _native.multiply_lists(tuple(a), tuple(b), out, rules)
    if results is not None:
        return results
    # An `out` may overlap another array, and nothing has been written.
    separate = _of_lists(a, b, [np.empty(x.shape, x.dtype) for x in out], dtype)
    for target, result in zip(out, separate, strict=True):
        target[...] = result
    return list(out)


def grouped_matmul(
    a: ArrayLike | Sequence[ArrayLike],
    b: ArrayLike | Sequence[ArrayLike],
    offsets: ArrayLike | None = None,
    out: NDArray[Any] | Sequence[NDArray[Any]] | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Any:
    """Compute many matrix products of different sizes in one call.

    There are three forms, which the operands tell apart:

    - `a` of shape `(rows, K)` and `b` of `(groups, K, N)` give `(rows, N)`. Each group of rows of
      `a` is multiplied by its own matrix, as in a mixture of experts.
    - `a` of shape `(M, rows)` and `b` of `(rows, N)` give `(groups, M, N)`. Each matrix sums over
      one group of rows, as the gradient of those experts' weights does. An empty group gives zeros.
    - Two equally long lists of matrices, without `offsets`, give the list of their products. Each
      pair has its own shapes and type.

    Operands are read in place at any strides. They may have any type that `matmul` takes, except
    bool, object and long double.

    Args:
        a: A matrix, or a list of matrices.
        b: A stack with one matrix for each group, a matrix, or a list of matrices.
        offsets: One integer for each group: the row before which it ends. Group `g` has the rows
            `offsets[g - 1]:offsets[g]`, and the first starts at 0.
        out: An array to write the result to, or for lists a list of them. It may overlap an
            operand, at the cost of a temporary.
        dtype: The type of the products, as in `matmul`.

    Returns:
        An array, or for lists a list of arrays. They are those of `out`, if given.

    Raises:
        ValueError: If the offsets are negative, decrease, or do not end at the number of rows.
            Nothing has been written then.

    Examples:
        >>> x = np.ones((3, 2))
        >>> weights = np.array([np.eye(2), 10 * np.eye(2)])
        >>> tm.grouped_matmul(x, weights, [2, 3]).tolist()
        [[1.0, 1.0], [1.0, 1.0], [10.0, 10.0]]
        >>> [product.shape for product in tm.grouped_matmul([x, x.T], [x.T, x])]
        [(3, 3), (2, 2)]
    """
    dtype = None if dtype is None else np.dtype(dtype)
    if offsets is None:
        return _of_lists(a, b, out, dtype)
    if isinstance(offsets, (list, tuple)) and not offsets:
        offsets = np.empty(0, np.int64)
    spec = _PLAIN if dtype is None else _grouped.GroupedGemm(dtype)
    return CACHE.arrays(out, 1, 0, spec, a, b, offsets)
