"""A program may put our functions in the place of NumPy's."""

import numpy as np
import pytest
from exact import assert_same

import tilemul as tm

NAMES = [name for name in tm.__all__ if callable(getattr(np, name, None)) and name != "get_include"]


def results(a):
    return [
        np.matmul(a, a),
        np.dot(a, a),
        np.tensordot(a, a),
        np.einsum("ii,ij,jk->k", a, a, a, optimize=np.einsum_path("ii,ij,jk->k", a, a, a)[0]),
        np.transpose(a),
        np.inner(a, a),
        np.outer(a, a),
        np.vdot(a, a),
        *(getattr(np, name)(a, a) for name in ("vecdot", "matvec", "vecmat") if name in NAMES),
    ]


@pytest.mark.parametrize("dtype", "d?Og")
@pytest.mark.parametrize("side", [3, 20])
def test_nothing_recurses(monkeypatch, rng, dtype, side):
    a = (rng.random((side, side)) < 0.2).astype(int).astype(dtype)
    expected = results(a)
    for name in NAMES:
        monkeypatch.setattr(np, name, getattr(tm, name))
    for ours, theirs in zip(results(a), expected, strict=True):
        assert_same(ours, theirs)
