import io
import warnings

import numpy as np
import pytest
from sparse_cases import DTYPES, assert_same, integers, random_matrix

import tilemul as tm

sparse = pytest.importorskip("scipy.sparse")
linalg = pytest.importorskip("scipy.sparse.linalg")


@pytest.mark.filterwarnings("ignore:blocks of")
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


def mesh(unknowns, side=8):
    line = sparse.diags([1.0, 1, 1], [-1, 0, 1], shape=(side, side))
    matrix = sparse.kron(sparse.kron(line, line), np.ones((unknowns, unknowns)), "csr")
    matrix.eliminate_zeros()
    return matrix


@pytest.mark.parametrize("unknowns", [3, 5, 6, 7, 21])
def test_a_natural_block_is_found(unknowns):
    matrix = mesh(unknowns, 40 if unknowns < 8 else 8)
    w = tm.BlockSparse.from_scipy(matrix)
    assert w.values.size == matrix.nnz and min(w.layout.block) >= 3


def test_scattered_entries_are_not_padded_and_crowded_ones_are():
    scattered = sparse.random(300, 2000, 0.02, "csr", random_state=0)
    crowded = sparse.random(400, 400, 0.8, "csr", random_state=0)
    assert tm.BlockSparse.from_scipy(scattered).layout.block == (1, 1)
    assert min(tm.BlockSparse.from_scipy(crowded).layout.block) >= 4


@pytest.mark.parametrize("unknowns", [1, 2])
def test_a_square_matrix_can_multiply_itself(unknowns):
    matrix = mesh(unknowns, 60)
    w = tm.BlockSparse.from_scipy(matrix)
    assert ((w @ w + w.T).to_scipy() != matrix @ matrix + matrix.T).nnz == 0


def test_the_hint_reaches_the_choice():
    matrix, file = sparse.random(400, 400, 0.4, "csr", random_state=0), io.BytesIO()
    sparse.save_npz(file, matrix)
    one, many = (tm.BlockSparse.from_scipy(matrix, columns=n) for n in (1, 64))
    assert many.values.size < one.values.size  # padding is multiplied by every column
    assert tm.BlockSparse.load(file, columns=64).layout == many.layout
    assert tm.BlockSparse.from_scipy(matrix.tobsr((50, 2)), columns=64).layout.block != (50, 2)
    for error, columns in (ValueError, 0), (TypeError, 2.5):
        with pytest.raises(error, match="columns"):
            tm.BlockSparse.from_scipy(matrix, columns=columns)


def test_a_wasteful_block_gets_a_warning():
    with pytest.warns(UserWarning, match="32 times the memory") as caught:
        w = tm.BlockSparse.from_scipy(sparse.identity(256), 32)
    assert caught[0].filename == __file__ and "fill=3.12%" in repr(w)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tm.BlockSparse.from_scipy(sparse.identity(256), 16)


@pytest.mark.parametrize("form", ["bsr", "coo", "csc", "csr"])
def test_truth_values_become_ones(form):
    matrix = sparse.coo_array(([True, True, False, True], ([0, 0, 1, 2], [1, 1, 1, 0])), (4, 4))
    file = io.BytesIO()
    sparse.save_npz(file, matrix.asformat(form))
    for w in tm.BlockSparse.from_scipy(matrix.asformat(form)), tm.BlockSparse.load(file):
        assert_same(w.to_dense(), matrix.toarray(), np.float32)
    assert tm.BlockSparse.from_dense(matrix.toarray(), 2).dtype == np.float32
    repeated = sparse.csr_array(([True, True], [1, 1], [0, 2]), (1, 2))
    assert tm.BlockSparse.from_scipy(repeated).to_dense().tolist() == [[0, 1]]


@pytest.mark.threads
@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "i8", "f4", "f8", "c8", "c16"])
@pytest.mark.parametrize("block", [None, 1, (1, 4), (7, 3)])
def test_a_large_unsorted_matrix(rng, dtype, block):
    tm.set_num_threads(3)
    starts = np.sort([0, *rng.integers(0, 90_000, 700)])
    entries = abs(integers(rng, starts[-1])).astype(dtype), rng.integers(0, 500, starts[-1]), starts
    matrix = sparse.csr_array(entries, (700, 500))
    assert_same(tm.BlockSparse.from_scipy(matrix, block).to_dense(), matrix.toarray(), dtype)


def test_a_huge_matrix_of_few_entries():
    places = np.array([2**34 + 5, 3, 2**34 + 5]), np.array([2**35, 9, 2**35])
    matrix = sparse.coo_array(([1.0, 2, 4], places), (2**35, 2**35 + 1))
    with pytest.raises(ValueError, match="too large for block"):
        tm.BlockSparse.from_scipy(matrix)
    with pytest.warns(UserWarning, match="memory"):
        w = tm.BlockSparse.from_scipy(matrix, (1024, 4096))
    assert (w.layout.rows.tolist(), w.layout.cols.tolist()) == ([0, 2**24], [0, 2**23])
    assert (w.values[0, 3, 9], w.values[1, 5, 0], w.values.sum()) == (2, 5, 7)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_linear_operator(rng, dtype):
    w, dense = random_matrix(rng, (30, 30), (4, 3), dtype)
    w, dense, x = w / 16, dense / 16, integers(rng, (30, 5), dtype)
    operator = w.as_linear_operator()
    assert (operator.shape, operator.dtype) == (w.shape, dtype)
    for ours, theirs in (operator, dense), (operator.H, dense.conj().T), (operator.T, dense.T):
        assert_same(ours @ x, theirs @ x)
        assert_same(ours @ x[:, 0], theirs @ x[:, 0])
    ours = linalg.expm_multiply(operator, x, traceA=w.diagonal().sum())
    assert np.allclose(ours, linalg.expm_multiply(dense, x))


def test_the_operator_takes_all_columns_at_once(rng, monkeypatch):
    w, shapes = random_matrix(rng)[0], []
    multiply = tm.BlockSparse.__matmul__
    monkeypatch.setattr(
        tm.BlockSparse, "__matmul__", lambda w, x: shapes.append(x.shape) or multiply(w, x)
    )
    w.as_linear_operator().H @ (w.as_linear_operator() @ np.ones((30, 5)))
    assert shapes == [(30, 5), (21, 5)]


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


def test_indices_go_out_as_int32_where_they_fit():
    small = tm.BlockSparse.from_dense(np.eye(4), 2).to_scipy()
    for matrix in small, small.tocsr():
        assert matrix.indices.dtype == matrix.indptr.dtype == np.int32
    layout = tm.Layout.from_blocks([0], [2**27], (1, 32))
    wide = tm.BlockSparse(layout, np.ones((1, 1, 32))).to_scipy()
    assert wide.tocoo().col.tolist() == list(range(2**32, 2**32 + 32))


def test_values_are_in_bsr_order(rng):
    w, dense = random_matrix(rng, (16, 32))
    theirs = sparse.bsr_array(dense, blocksize=(4, 8)).sorted_indices()
    assert np.array_equal(w.values, theirs.data)


def test_inconsistent_input():
    with pytest.raises(TypeError, match="SciPy sparse"):
        tm.BlockSparse.from_scipy(np.eye(3))
    matrix = sparse.csr_array(np.eye(3))
    matrix.data = np.ones((3, 2))
    with pytest.raises(ValueError, match="data must be one-dimensional"):
        tm.BlockSparse.from_scipy(matrix)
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
