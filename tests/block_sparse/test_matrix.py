import copy
import pickle

import numpy as np
import pytest
from sparse_cases import DTYPES, assert_same, densify, random_layout, random_matrix, wide, windows

import tilemul as tm


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(21, 30), (8, 16), (3, 5), (0, 9), (9, 0)])
def test_dense_round_trip(rng, dtype, shape):
    w, dense = random_matrix(rng, shape, dtype=dtype)
    assert_same(w.to_dense(), dense, dtype)
    assert w.to_dense().flags.c_contiguous
    for source in dense.astype(dtype), np.asfortranarray(dense.astype(dtype)):
        again = tm.BlockSparse.from_dense(source, block=(4, 8))
        assert again.layout == w.layout
        assert again.values.flags.c_contiguous and not np.shares_memory(again.values, source)
        assert_same(again.to_dense(), dense, dtype)


def test_from_dense_keeps_every_block_that_is_not_zero():
    dense = np.diag([np.nan, 0, 0, -0.0, 5e-324, 0, 0, -np.inf])
    assert tm.BlockSparse.from_dense(dense, block=2).layout.rows.tolist() == [0, 2, 3]


def test_views_share_values(rng):
    w, dense = random_matrix(rng, dtype=complex)
    for view, expected in [
        (w.T, dense.T),
        (w.H, dense.T.conj()),
        (w.T.T, dense),
        (w.H.T, dense.conj()),
        (w.H.H, dense),
    ]:
        assert view.values is w.values
        assert view.shape == view.layout.shape == expected.shape
        assert_same(view.to_dense(), expected)
        assert_same(pickle.loads(pickle.dumps(view)).to_dense(), expected)
    assert np.array_equal(w.T.layout.mask, w.layout.mask.T)


def test_values_are_shared_and_assignable():
    values = np.ones((4, 2, 4))[::2, :, ::2]
    w = tm.BlockSparse(tm.Layout(np.eye(2), 2), values)
    w.values *= 3
    assert w.values is values and w.to_dense().sum() == 24
    assert repr(w) == (
        "BlockSparse(shape=(4, 4), block=(2, 2), nblocks=2, density=0.5, fill=100%, dtype=float64)"
    )
    with pytest.raises(ValueError, match=r"shape \(2, 2, 2\)"):
        w.values = values[:1]


def test_bad_arguments():
    layout = tm.Layout(np.eye(2), (2, 3))
    with pytest.raises(ValueError, match=r"shape \(2, 2, 3\).*not \(2, 3, 2\)"):
        tm.BlockSparse(layout, np.ones((2, 3, 2)))
    with pytest.raises(TypeError, match="must be a Layout"):
        tm.BlockSparse(layout.mask, np.ones((2, 2, 3)))
    for dtype in bool, object, "U1", "V2":
        with pytest.raises(TypeError, match="cannot hold"):
            tm.BlockSparse(layout, np.zeros((2, 2, 3), dtype))
    with pytest.raises(ValueError, match="two-dimensional"):
        tm.BlockSparse.from_dense(np.ones(4))
    with pytest.raises(ValueError, match="density"):
        tm.BlockSparse.from_dense(np.ones((4, 4)), density=2)
    with pytest.raises(TypeError, match="to_dense"):
        np.asarray(tm.BlockSparse(layout, np.ones((2, 2, 3))))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("density", [0, 0.25, 1])
def test_pruning_keeps_the_strongest_blocks(rng, dtype, density):
    w, dense = random_matrix(rng, dtype=dtype, density=1)
    for pruned in (
        w.prune(density),
        w.T.prune(density).T,
        tm.BlockSparse.from_dense(dense.astype(dtype), (4, 8), density=density),
    ):
        kept = pruned.layout.mask.ravel()
        norms = np.array([np.linalg.norm(dense[window]) for window in windows(w.layout)])
        assert pruned.layout.density == density
        assert norms[kept].min(initial=np.inf) >= norms[~kept].max(initial=0) - 1e-9
        elements = np.kron(pruned.layout.mask, np.ones((4, 8)))[:21, :30]
        assert_same(pruned.to_dense(), dense * elements, dtype)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_pruning_at_extreme_scales(scale):
    w = tm.BlockSparse.from_dense(np.array([[1.0, 1, 3, 3, 2, 2]]) * scale, (1, 2), density=1 / 3)
    assert w.layout.cols.tolist() == [1]


def test_pruning_hides_no_nan_and_adds_no_block(rng):
    w = tm.BlockSparse.from_dense([[9, np.nan, 0, np.inf]], 1)
    assert w.prune(0.5).layout.cols.tolist() == [1, 3]
    assert w.prune(1).layout == w.layout


def test_with_layout(rng):
    w, dense = random_matrix(rng)
    layout = random_layout(rng, w.shape, (4, 8))
    elements = densify(layout, np.ones((layout.nblocks, 4, 8)))
    moved = w.with_layout(layout)
    assert moved.layout == layout
    assert_same(moved.to_dense(), dense * elements)
    assert_same(w.T.with_layout(moved.T.layout).to_dense(), (dense * elements).T)
    assert np.isnan(wide(w.values)).any()  # the source keeps even its overhang
    with pytest.raises(ValueError, match=r"block \(8, 8\)"):
        w.with_layout(random_layout(rng, w.shape, (8, 8)))
    with pytest.raises(ValueError, match=r"shape \(22, 30\)"):
        w.with_layout(random_layout(rng, (22, 30), (4, 8)))


def test_an_assignment_reaches_views_but_neither_copies_nor_the_old_array():
    old = np.ones((1, 2, 2))
    w = tm.BlockSparse(tm.Layout([[1]], 2), old)
    view, twin = w.T, copy.copy(w)
    w.values = 2 * w.values
    assert (view @ np.ones(2)).tolist() == [4, 4]
    w.H.values = new = np.full((1, 2, 2), 3, "f")
    assert w.values is view.values is new and twin.values is old and (old == 1).all()
