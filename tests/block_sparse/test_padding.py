"""The zeros with which `from_scipy` fills its blocks never carry an infinity or a NaN."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import tilemul as tm

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:divide by zero")
SIDE = 203


def crowded(rng, dtype=float, zeros=False):
    """Small whole numbers, at seven in ten places."""
    s = scipy.sparse.csr_array(rng.random((SIDE, SIDE)) < 0.7).astype(dtype)
    s.data *= rng.integers(0 if zeros else 1, 4, s.nnz)
    w = tm.BlockSparse.from_scipy(s)
    assert w.values.size > 1.3 * s.nnz
    return s, w


def spoilt(shape, value=np.nan, dtype=float):
    x = np.ones(shape, dtype)
    x.flat[[5, -1]] = value
    return x


def assert_equal(found, expected):
    dense = found.to_dense() if isinstance(found, tm.BlockSparse) else found
    expected = expected.toarray() if scipy.sparse.issparse(expected) else expected
    assert 0 < np.isfinite(expected).mean() < 1
    np.testing.assert_array_equal(dense, expected)


@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("types", ["dd", "ff", "df", "fe", "ld"])
@pytest.mark.parametrize("columns", [(), (3,), (40,)])
def test_products_with_arrays(rng, zeros, value, types, columns):
    (s, w), x = crowded(rng, types[0], zeros), spoilt((SIDE, *columns), value, types[1])
    wide = x.astype(float)
    assert_equal(w @ x, s @ wide)
    assert_equal(w.T @ x[::-1], s.T @ wide[::-1])
    assert_equal(x.T @ w, wide.T @ s)
    assert_equal(w.as_linear_operator().H @ x.astype(x.dtype.newbyteorder()), s.T @ wide)


def test_complex_numbers(rng):
    (s, w), x = crowded(rng), spoilt(SIDE, complex(0, np.nan), complex)
    s, w = s * (1 - 1j), -w * (1j - 1)
    assert_equal(w.H @ x, s.T.conj() @ x)
    assert_equal(w.astype(np.complex64) @ x, s @ x)


def test_every_way_to_multiply(rng):
    (s, w), x = crowded(rng), spoilt((SIDE, 4))
    assert_equal(tm.matmul(w, x, np.ones(x.shape), alpha=2, beta=3), 2 * (s @ x) + 3)
    assert_equal(tm.einsum("ij,jk->ki", w, x), (s @ x).T)
    assert_equal(tm.dot(w, x[None])[:, 0], s @ x)
    assert_equal(w.apply(x, 0, np.full(w.layout.nblocks, 2)), 2 * (s.T @ x))
    assert_equal(tm.matmul(w, np.nan_to_num(x, nan=1e300), dtype="f"), s @ spoilt(x.shape, np.inf))

    graph, given, out = tm.Graph(), np.ones(x.shape), np.empty(x.shape)
    graph.matmul(w, graph.einsum("ij,ij->ij", given, given), out)
    graph.run()
    given[...] = x
    graph.run()
    assert_equal(out, s @ x)


def test_what_is_written_to_the_padding_counts(rng):
    w, x = crowded(rng)[1], spoilt(SIDE, np.inf)
    w.values[: len(w.values) // 2] = 5
    assert_equal(w @ x, scipy.sparse.csr_array(w.to_dense()) @ x)


def test_entries_that_cancel_are_stored_zeros(rng):
    s = crowded(rng)[0]
    rows = np.repeat(np.arange(SIDE), np.diff(s.indptr))
    data = np.stack([s.data, -s.data * (rows % 2)], 1).ravel()
    twice = scipy.sparse.csr_array((data, s.indices.repeat(2), 2 * s.indptr))
    assert_equal(tm.BlockSparse.from_scipy(twice) @ spoilt(SIDE), twice @ spoilt(SIDE))


def saved(w):
    w.save(file := io.BytesIO())
    return tm.BlockSparse.load(file)


@pytest.mark.parametrize(
    "derive",
    [
        saved,
        copy.copy,
        copy.deepcopy,
        lambda w: pickle.loads(pickle.dumps(w)),
        lambda w: -(-w * 2 / 2),
        lambda w: w.astype("f"),
        lambda w: w.astype("e"),
        lambda w: w.astype("b"),
        lambda w: w.prune(1),
        lambda w: w.with_layout(w.layout),
        lambda w: w.to_scipy(),
        lambda w: tm.BlockSparse.from_scipy(w.to_scipy()),
    ],
)
def test_copies(rng, derive):
    (s, w), x = crowded(rng, zeros=True), spoilt(SIDE)
    assert_equal(derive(w) @ x, s @ x)
    assert_equal(derive(w.T) @ x, s.T @ x)


def test_arithmetic(rng):
    (s, w), x = crowded(rng), spoilt(SIDE)
    assert_equal((w - w.T) @ x, (s - s.T) @ x)
    assert_equal((-w).astype(">f8") @ x, -s @ x)
    for factor in np.inf, np.nan:
        assert_equal(w * factor, s * factor)
    assert_equal(w / 0, s * np.inf)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_sparse_times_sparse(rng, value):
    s, w = crowded(rng, zeros=True)
    t = s.copy()
    t.data[[7, -1]] = value
    u = tm.BlockSparse.from_scipy(t)
    assert_equal(w @ u, s @ t)
    assert_equal(u.T @ w, t.T @ s)
    out = tm.BlockSparse.from_dense(np.ones(s.shape), w.layout.block)
    tm.matmul(u, w.T, out.T, alpha=2, beta=3)
    assert_equal(out.T, 2 * (t @ s.T).toarray() + 3)

    identity = tm.BlockSparse.from_scipy(scipy.sparse.identity(SIDE), w.layout.block)
    assert_equal(w @ identity @ spoilt(SIDE), s @ scipy.sparse.identity(SIDE) @ spoilt(SIDE))


def test_a_named_block_is_stored_whole():
    s, x = scipy.sparse.identity(8, format="csr"), spoilt(8)
    assert_equal(tm.BlockSparse.from_scipy(s, 4) @ x, s.tobsr((4, 4)) @ x)


def test_the_first_padded_files_still_load():
    """Both hold [[1, 0], [0, 2]] in one block, with a stored zero above the diagonal."""
    path = Path(__file__).with_name("format-1-padded.npz")
    for w in tm.BlockSparse.load(path), pickle.loads(path.with_suffix(".pickle").read_bytes()):
        assert_equal(w @ [np.nan, 1], [np.nan, 2])
        assert np.isnan(w @ [1, np.nan]).all()
