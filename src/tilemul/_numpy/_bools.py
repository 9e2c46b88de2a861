"""Products of bools. NumPy leaves each sum at its first true term, and is slow where none comes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy import matmul  # bound now, since a program may put ours in its place
from numpy.typing import NDArray

from tilemul._planning import _forms as _planning
from tilemul._planning._calls import CACHE, Runner
from tilemul._rules import _forms
from tilemul._rules._geometry import Strided

_FIRST_TERMS = 64  # enough to settle a product of operands that are half true
_FEWEST_LINES = 16  # with fewer rows or columns, converting a term costs what NumPy pays for it
_FEWEST_TERMS = 1 << 16
_KERNELS_LEAD = 32  # how many terms they take while NumPy takes one


def _describe(_: Any, out: Strided, a: Strided, b: Strided) -> Runner:
    """Counts the true terms in float32, where a sum of ones never rounds to zero."""
    form = _forms.matmul(a.shape, b.shape)
    step = _planning.plan(form, (a, b), out, np.dtype(np.float32), "C")
    return _planning.for_any_size(form, step, False)


def any_and(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Stacks of matrices, multiplied in ever longer parts of the sum until all results are true."""
    (stack, rows, depth), columns = a.shape, b.shape[2]
    if min(rows, columns) < _FEWEST_LINES or a.size * columns < _FEWEST_TERMS:
        return matmul(a, b)  # type: ignore[no-any-return]
    found = np.zeros((stack, rows, columns), bool)
    done, unsettled = 0, found.size
    while unsettled and done < depth:
        if unsettled * _KERNELS_LEAD < found.size and depth - done > _KERNELS_LEAD**2:
            return found | matmul(a, b)  # type: ignore[no-any-return]
        terms = slice(done, done := 4 * done or _FIRST_TERMS)
        found |= CACHE.arrays(np.empty_like(found), 1, 0, (_describe,), a[..., terms], b[:, terms])
        unsettled = found.size - int(np.count_nonzero(found))
    return found
