"""Stand-ins for the three methods in which SciPy's sparse products end.

The methods are private to SciPy. So each is first tried on small matrices, and left alone unless
`@` reaches it and tilemul gives exactly SciPy's result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tilemul import _native
from tilemul._native import Decision

Method = Callable[[Any, Any], Any]

# By the other operand. The second name is that of SciPy 1.11 and 1.12.
_METHODS = {
    "a vector": ("_matmul_vector", "_mul_vector"),
    "a dense matrix": ("_matmul_multivector", "_mul_multivector"),
    "a sparse matrix": ("_matmul_sparse", "_mul_sparse_matrix"),
}
_SERVED_FORMATS = "csr", "csc", "bsr"
_TIMED_FORMATS = "coo", "dia", "dok"  # for the report; LIL converts itself to CSR
_SUM_TYPES = "fdFDiIlLqQ"

remarks: list[str] = []  # on what the latest patch left alone


def _times_sparse(a: Any, b: Any) -> Any:
    """The product, or else the decision that leaves it to SciPy."""
    if a.format not in _SERVED_FORMATS:
        return Decision.format
    if len(a.shape) != 2 or len(b.shape) != 2:
        return Decision.arguments
    if np.promote_types(a.dtype, b.dtype).char not in _SUM_TYPES:  # known before `b` is converted
        return Decision.type
    if a.format == "bsr":
        block = a.blocksize[1], b.blocksize[1] if b.format == "bsr" else 1
        b, make = b.tobsr(block, copy=False), a._bsr_container
    else:
        b, make = type(a)(b), type(a)
    made: Any = _native.compressed_product(a, b)
    if isinstance(made, Decision):
        return made
    *arrays, has_zeros = made
    product = make(tuple(arrays), shape=(a.shape[0], b.shape[1]))
    if has_zeros:
        product.eliminate_zeros()
    return product


def _stand_in(method: Method, operand: str) -> Method:
    times_dense, times_sparse = _native.sparse_times_dense, _native.sparse_times_sparse

    def with_dense(self: Any, other: Any) -> Any:
        return times_dense(method, self, other)

    def with_sparse(self: Any, other: Any) -> Any:
        return times_sparse(method, _times_sparse, self, other, self.shape[-1])

    return functools.wraps(method)(with_sparse if operand == "a sparse matrix" else with_dense)


def _contents(x: Any) -> list[Any]:
    arrays = [x] if isinstance(x, np.ndarray) else [x.data, x.indices, x.indptr]
    return [type(x), x.shape, *((a.dtype, a.tolist()) for a in arrays)]


@functools.cache
def _gives_scipys_result(kind: Any, name: str, operand: str) -> bool:
    has_sparse = operand == "a sparse matrix"
    ours = _times_sparse if has_sparse else _native.compressed_times_dense
    results = []

    def both(self: Any, other: Any) -> Any:
        results.extend([getattr(kind, name)(self, other), ours(self, other)])
        return results[0]

    # Two products of tenths cancel, unless a multiply-add is fused.
    left = np.array([[1, 0, -1, 0], [0, 0, 0, 0], [0, 2, 3, 5], [4, 0, 0, 1]], float)
    right = np.array([[3, 0, 1, 0], [0, 0, 0, 2], [3, 1, 0, 0], [0, 0, 7, 0]], float)
    other = {"a vector": right[:, 0].copy(), "a dense matrix": right}.get(operand)
    if has_sparse:
        left, other = left / 10, kind(right / 10)
    type("Sample", (kind,), {name: both})(left) @ other
    return len(results) == 2 and _contents(results[0]) == _contents(results[1])


def _find(sparse: Any, format: str, operand: str) -> tuple[type, str] | None:
    """The class that defines the method, and its name. None if there is nothing to replace."""
    kind = getattr(sparse, f"{format}_array")
    name = next(name for name in _METHODS[operand] if hasattr(kind, name))
    owner = next(base for base in kind.__mro__ if name in vars(base))
    if issubclass(sparse.lil_array, owner):  # the base of all formats, which converts to CSR
        return None
    if not vars(owner)[name].__globals__["__name__"].startswith("scipy.sparse."):
        raise LookupError("something else has replaced it")
    if format in _SERVED_FORMATS and not _gives_scipys_result(kind, name, operand):
        raise LookupError("it gives another result")
    return owner, name


def stand_ins_for(sparse: Any) -> dict[tuple[type, str], Method]:
    stand_ins, misfits = {}, []
    for operand in _METHODS:
        try:
            places = [_find(sparse, x, operand) for x in _SERVED_FORMATS + _TIMED_FORMATS]
            if not all(places[: len(_SERVED_FORMATS)]):
                raise LookupError("it has moved")
        except Exception:  # whatever another version may raise
            misfits.append(operand)
            continue
        for owner, name in filter(None, places):
            stand_ins[owner, name] = _stand_in(vars(owner)[name], operand)
    remarks[:] = [
        f"This SciPy does not fit: its sparse matrices times {operand} are left alone, and unseen."
        for operand in misfits
    ]
    return stand_ins
