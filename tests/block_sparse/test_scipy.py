import numpy as np
import pytest
from sparse_cases import DTYPES, assert_same, integers, random_matrix

import tilemul as tm

sparse = pytest.importorskip("scipy.sparse")
linalg = pytest.importorskip("scipy.sparse.linalg")


@pytest.mark.parametrize("form", ["bsr", "coo", "csc", "csr", "dia", "dok", "lil"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("block", [None, 1, (4, 8), 5, 64])
def test_any_format_comes_in(rng, form, kind, block):
    _, dense = random_matrix(rng, (20, 30), dtype=complex)
    w = tm.BlockSparse.from_scipy(getattr(sparse, f"{form}_{kind}")(dense), block)
    assert_same(w.to_dense(), dense, complex)
    assert tm.BlockSparse.from_scipy(sparse.coo_array((3, 4)).asformat(form), block).shape == (3, 4)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
@pytest.mark.parametrize("block", [None, (3, 2), (4, 6)])
def test_unsorted_and_duplicate_entries(rng, index_type, block):
    indices, starts = np.array([2, 0, 2, 1, 1], index_type), np.array([0, 3, 3, 5], index_type)
    rows = np.array([2, 0, 2, 1, 1], index_type)
    for matrix in (
        sparse.bsr_array((integers(rng, (5, 2, 3)), indices, starts), shape=(6, 9)),
        sparse.csr_array((integers(rng, 5), indices, starts), shape=(3, 3)),
        sparse.coo_array((integers(rng, 5), (rows, indices)), shape=(3, 3)),
    ):
        before = matrix.data.copy()
        w = tm.BlockSparse.from_scipy(matrix, block)
        assert_same(w.to_dense(), matrix.toarray())
        w.values[...] = 7
        assert np.array_equal(matrix.data, before)


def test_default_block(rng):
    layout = tm.layouts.random((256, 256), 0.1, block=8, seed=0)
    blocky = tm.BlockSparse(layout, rng.random((layout.nblocks, 8, 8))).to_dense()
    assert tm.BlockSparse.from_scipy(sparse.csr_array(blocky)).layout == layout
    bsr = sparse.bsr_array(blocky, blocksize=(2, 16))
    assert tm.BlockSparse.from_scipy(bsr).layout.block == (2, 16)
    assert tm.BlockSparse.from_scipy(sparse.identity(64, format="csr")).layout.block == (1, 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "block"), [((16, 32), (4, 8)), ((18, 21), (2, 1)), ((0, 8), (4, 8))]
)
def test_bsr_goes_out(rng, dtype, shape, block):
    w, dense = random_matrix(rng, shape, dtype=dtype)
    matrix = w.to_scipy()
    matrix.check_format()
    assert (matrix.format, matrix.blocksize) == ("bsr", block)
    assert matrix.dtype == (np.float32 if w.dtype.itemsize == 2 else dtype)
    assert_same(matrix.toarray(), dense)
    assert_same(w.H.to_scipy().toarray(), dense.conj().T)


def test_values_are_in_bsr_order(rng):
    w, dense = random_matrix(rng, (16, 32))
    theirs = sparse.bsr_array(dense, blocksize=(4, 8)).sorted_indices()
    assert np.array_equal(w.values, theirs.data)


def test_inconsistent_input():
    with pytest.raises(TypeError, match="SciPy sparse"):
        tm.BlockSparse.from_scipy(np.eye(3))
    matrix = sparse.csr_array(np.eye(3))
    matrix.indices[1] = 3
    with pytest.raises(ValueError, match="index 3 in cols"):
        tm.BlockSparse.from_scipy(matrix)
    matrix.indptr[1:3] = 2, 1
    with pytest.raises(ValueError, match="indptr"):
        tm.BlockSparse.from_scipy(matrix)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_solvers_take_the_matrix_as_it_is(rng, dtype):
    _, half = random_matrix(rng, (50, 50), (4, 4), dtype, density=0.2)
    dense = half + half.conj().T + 100 * np.eye(50)
    w, b = tm.BlockSparse.from_dense(dense, 4), integers(rng, 50, dtype)
    x, status = linalg.cg(w, b)
    assert status == 0 and np.allclose(x, np.linalg.solve(dense, b), atol=1e-5)
    largest = linalg.eigsh(w, k=2, v0=b, return_eigenvectors=False)
    assert np.allclose(np.sort(largest), np.linalg.eigvalsh(dense)[-2:])
    tall = tm.BlockSparse.from_dense(dense[:, :30], 4)
    least_squares = np.linalg.lstsq(dense[:, :30], b, rcond=None)[0]
    assert np.allclose(linalg.lsqr(tall, b)[0], least_squares, atol=1e-5)
