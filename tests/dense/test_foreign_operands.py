"""Operands that are no plain arrays: read as plain ones, unless that loses their meaning."""

from collections import deque

import numpy as np
import pytest
import scipy.sparse

import tilemul as tm

X = np.arange(16.0).reshape(4, 4)
W = tm.BlockSparse.from_dense(X, 2)
USES = {
    "matmul": lambda x: tm.matmul(x, X),
    "matmul, second": lambda x: tm.matmul(X, x),
    "dot": lambda x: tm.dot(x, x),
    "tensordot": lambda x: tm.tensordot(X, x),
    "vecdot": lambda x: tm.vecdot(x, X),
    "inner": lambda x: tm.inner(x, X),
    "outer": lambda x: tm.outer(X, x),
    "vdot": lambda x: tm.vdot(x, X),
    "matvec": lambda x: tm.matvec(x, X),
    "vecmat": lambda x: tm.vecmat(X, x),
    "einsum": lambda x: tm.einsum("ij,jk", x, X),
    "einsum, as a view": lambda x: tm.einsum("ij->ji", x),
    "in a list": lambda x: tm.matmul([x, x], X),
    "plan": lambda x: tm.plan("ij,jk", x, X),
    "a plan's call": lambda x: tm.plan("ij,jk", X, X)(X, x),
    "Graph.matmul": lambda x: tm.Graph().matmul(x, X),
    "Graph.einsum": lambda x: tm.Graph().einsum("ij,jk", X, x),
    "w @ x": lambda x: W @ x,
    "x @ w": lambda x: tm.matmul(x, W),
    "apply": lambda x: W.apply(x),
    "from_dense": lambda x: tm.BlockSparse.from_dense(x, 2),
    "Layout": lambda x: tm.Layout(x),
    "sampled_matmul": lambda x: tm.sampled_matmul(x, X, W.layout),
    "attention": lambda x: tm.attention([[X]], [[x]], [[X]]),
    "grouped_matmul": lambda x: tm.grouped_matmul(x, X[None], [4]),
    "a list of products": lambda x: tm.grouped_matmul([X, X], [X, x]),
    "block_norms": lambda x: tm.block_norms(x, 2),
    "block_scores": lambda x: tm.block_scores([X], [x], 2),
}


class Quantity(np.ndarray):
    """As in astropy."""

    unit = "km"


class Wrapped:
    """As in pint."""

    units = "km"
    ndim, shape = 2, X.shape

    def __array__(self, dtype=None, copy=None):
        return X

    def __getitem__(self, index):
        return X[index]

    def __dask_graph__(self):
        return None

    def __len__(self):
        return len(X)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("form", ["csr_array", "coo_matrix", "dok_array"])
def test_scipys_matrices_are_refused(use, form):
    with pytest.raises(TypeError, match="from_scipy"):
        USES[use](getattr(scipy.sparse, form)(X))


def test_so_is_whatever_numpy_would_take_for_one_object():
    with pytest.raises(TypeError, match=r"Layout of shape \(4, 4\)"):
        tm.dot(W.layout, X)
    with pytest.raises(TypeError, match="from_scipy"):
        tm.einsum_path("ij,jk", X, scipy.sparse.csr_array(X))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("x", "lost"),
    [(np.ma.masked_less(X, 3), "mask"), (X.view(Quantity), "unit 'km'"), (Wrapped(), "unit 'km'")],
)
def test_a_mask_or_a_unit_is_refused(use, x, lost):
    USES[use](X)  # so that the call is cached
    with pytest.raises(TypeError, match=f"the {lost} of this"):
        USES[use](x)


def test_so_are_those_of_all_other_arguments():
    masked, out = np.ma.masked_less(W.values, 3), np.ma.masked_less(X, 3)
    for use in [
        lambda: tm.BlockSparse(W.layout, masked),
        lambda: setattr(W, "values", masked),
        lambda: W.apply(X, gate=out[0]),
        lambda: W * np.ma.masked,
        lambda: tm.matmul(X, X, out),
        lambda: tm.matmul(W, X, out),
        lambda: tm.grouped_matmul([X], [X], out=[out]),
        lambda: tm.Graph().matmul(X, X, out),
        lambda: tm.matmul(X, X, alpha=np.ma.masked),
        lambda: tm.dot([1.0, 2, np.ma.masked, 4], X),
        lambda: tm.dot(deque([X[0], out[0]]), X),
    ]:
        with pytest.raises(TypeError, match="mask"):
            use()
    assert np.array_equal(out.data, X)


def test_a_graph_sees_a_mask_that_is_set_after_recording():
    graph, x, out = tm.Graph(), np.ma.array(X), np.zeros((4, 4))
    graph.matmul(x, X, out)
    x[0, 0] = np.ma.masked
    with pytest.raises(TypeError, match="mask"):
        graph.run()
    assert not out.any()


def test_a_scaled_ratio_is_a_unit():
    percent = X.view(Quantity)
    percent.unit = "0.01*dimensionless"
    with pytest.raises(TypeError, match="unit"):
        tm.dot(percent, X)


@pytest.mark.filterwarnings("error", "ignore::PendingDeprecationWarning")
def test_where_nothing_is_lost_nothing_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", X)
    ratio = X.view(Quantity)
    ratio.unit = ""
    mapped = np.load(tmp_path / "x.npy", "r")
    for x in np.ma.masked_less(X, 0), np.ma.array(X), ratio, mapped, X.view(np.matrix), X.tolist():
        result = tm.matmul(x, x)
        assert type(result) is np.ndarray and np.array_equal(result, X @ X)
