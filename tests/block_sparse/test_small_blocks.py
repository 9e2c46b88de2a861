"""Sparse times a few vectors, on the small-block micro-kernels."""

import pickle
import re
import tracemalloc

import numpy as np
import pytest
from sparse_cases import DTYPES, assert_same, integers, random_matrix, wide

import tilemul as tm

BLOCKS = [*((n, n) for n in (1, 2, 3, 4, 5, 6, 7, 8, 21)), (4, 1), (1, 4), (16, 1), (2, 3), (5, 9)]


def call_for(w, x):
    return w._spmm(False, None).plan(None, w.values, x)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [*DTYPES, np.int32, np.int64])
@pytest.mark.parametrize("block", BLOCKS)
def test_a_few_vectors(rng, dtype, block):
    w, dense = random_matrix(rng, (67, 59), block, dtype, density=0.3)
    for view, matrix in (w, dense), (w.H, dense.conj().T):
        for columns in (), (2,), (7,), (37,):
            x = integers(rng, (view.shape[1], *columns), dtype)
            assert_same(view @ x, matrix @ wide(x), dtype)
            assert_same(x.T.copy() @ view.T, wide(x).T @ matrix.T, dtype)


@pytest.mark.threads
@pytest.mark.parametrize("block", [1, 3, (4, 1), 16])
@pytest.mark.parametrize("pattern", ["banded", "random"])
@pytest.mark.parametrize("columns", [(), (3,)])
def test_the_bits_do_not_depend_on_the_threads(rng, block, pattern, columns):
    generate, amount = getattr(tm.layouts, pattern), 12 if pattern == "banded" else 0.03
    results = []
    for threads in 1, 2, 3, 7:
        tm.set_num_threads(threads)
        layout, rng = generate((3001, 3001), amount, block=block, seed=0), np.random.default_rng(0)
        w = tm.BlockSparse(layout, rng.standard_normal((layout.nblocks, *layout.block)))
        x, old = rng.standard_normal((2, 3001, *columns))
        results.append([tm.matmul(view, x, old.copy(), alpha=3, beta=2) for view in (w, w.T)])
    assert all(np.array_equal(result, results[0]) for result in results)
    dense = w.to_dense()
    assert np.allclose(results[0], [3 * dense @ x + 2 * old, 3 * dense.T @ x + 2 * old])


@pytest.mark.threads
@pytest.mark.parametrize("block", [1, 3])
@pytest.mark.parametrize("dtype", [np.float64, np.float16, np.complex64])
def test_threads_share_a_long_row(rng, block, dtype):
    mask = rng.random((4, 60_000)) < np.array([[0.001], [0.9], [0], [0.6]])
    layout = tm.Layout(mask, block, shape=(4 * block - block // 2, 60_000 * block))
    w = tm.BlockSparse(layout, integers(rng, (layout.nblocks, block, block), dtype))
    tm.set_num_threads(3)
    for columns in (), (2,):
        x = integers(rng, (w.shape[1], *columns), dtype)
        assert int(re.search(r"work items: (\d+)", call_for(w, x).describe())[1]) > 8
        product = wide(w.to_dense()) @ wide(x)
        out = np.asfortranarray(integers(rng, product.shape, dtype))
        expected = 2 * product - wide(out)
        assert_same(tm.matmul(w, x, out, alpha=2, beta=-1), expected, dtype)


@pytest.mark.kernels
@pytest.mark.parametrize("step", [3, -1, 0])
@pytest.mark.parametrize("columns", [1, 2, 7, 37])
def test_single_elements_at_any_stride(rng, step, columns):
    layout = tm.layouts.random((200, 200), 0.05, block=1, seed=0)
    values = integers(rng, (3 * layout.nblocks, 1, 1), np.float64)
    shape = layout.nblocks, 1, 1
    values = values[::step][: shape[0]] if step else np.broadcast_to(values[:1] + 9, shape)
    w, x = tm.BlockSparse(layout, values), integers(rng, (200, columns), np.float64)
    for view, dense in (w, w.to_dense()), (w.T, w.to_dense().T):
        assert_same(view @ x, dense @ x, np.float64)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_short_scattered_rows(rng, dtype):
    """Their kernels read on into the next row, whose NaN must stay there."""
    layout = tm.layouts.random((20_000, 3000), 0.001, block=1, seed=0)
    w = tm.BlockSparse(layout, integers(rng, (layout.nblocks, 1, 1), dtype))
    w.values[::50] = np.nan
    for view, rows, cols in (w, layout.rows, layout.cols), (w.T, layout.cols, layout.rows):
        x = integers(rng, view.shape[1], dtype)
        x[::40] = np.nan
        expected = np.bincount(rows, w.values.ravel() * x[cols], view.shape[0])
        np.testing.assert_array_equal(view @ x, expected)


@pytest.mark.kernels
@pytest.mark.parametrize("block", BLOCKS)
def test_infinities_stay_where_they_belong(block):
    """Vectors that overlap, or reach beyond a block, must not make NaN of them."""
    layout = tm.Layout([[True, False], [False, False]], block)
    w = tm.BlockSparse(layout, np.full((1, *block), np.inf))
    for view, (height, width) in (w, block), (w.T, block[::-1]):
        x = np.repeat([1, np.nan], width)
        assert np.array_equal(view @ x, np.repeat([np.inf, 0], height))
        assert np.array_equal(tm.matmul(view, x, alpha=np.inf), np.repeat([np.inf, 0], height))


@pytest.mark.parametrize("width", [256, 257, 65_536, 65_537, 2**24 + 1])
def test_every_width_of_index(width):
    layout = tm.Layout.from_blocks([0, 0, 1], [1, width - 1, width - 2], 1, shape=(2, width))
    w, x = tm.BlockSparse(layout, np.float32([[[2]], [[3]], [[5]]])), np.zeros(width, np.float32)
    x[[1, -2, -1]] = 1, 10, 100
    assert (w @ x).tolist() == [302, 50]
    assert (w.T @ np.float32([1, 10]))[[1, -2, -1]].tolist() == [2, 50, 3]
    assert layout.cols.tolist() == [1, width - 1, width - 2] and layout.cols.dtype == np.int64


def test_a_full_row_is_counted_right():
    assert tm.Layout(np.ones((256, 256), bool), 1).rows[255:257].tolist() == [0, 1]


def test_indices_are_narrow(rng):
    dense = np.float32(rng.random((256, 1024)) < 0.5).repeat(4, 0)
    tracemalloc.start()
    try:
        w = tm.BlockSparse.from_dense(dense, (4, 1))
        w.T @ (w @ dense[0]), w.to_dense(), repr(w)
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 0.6 * dense.nbytes and len(pickle.dumps(w)) < 0.65 * dense.nbytes


@pytest.mark.parametrize("size", [300_000, 3_000_000])
def test_scratch_is_bounded(size):
    rows = np.arange(0, size, 10)
    layout = tm.Layout.from_blocks(rows, rows * 7919 % size, 1, shape=(size, size))
    w = tm.BlockSparse(layout, np.ones((layout.nblocks, 1, 1)))
    for x in np.empty((8, size)).T, np.empty(size, np.float32):
        assert max(call_for(view, x).scratch_bytes for view in (w, w.T)) <= 16 << 20
