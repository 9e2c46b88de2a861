import os
import signal
import time

import numpy as np
import pytest
import scipy.sparse
from isolated import python

import tilemul as tm

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
tmd = pytest.importorskip("tilemul.dask")
_chains = pytest.importorskip("tilemul.dask._chains")


def chunked(rng, array):
    """The array under random, uneven cuts, some of them empty."""
    cuts = [np.sort(rng.integers(0, n + 1, rng.integers(3))) for n in array.shape]
    sizes = [np.diff([0, *at, n]).tolist() for at, n in zip(cuts, array.shape, strict=True)]
    return da.from_array(array, chunks=tuple(map(tuple, sizes)))


def small_integers(seed, *shapes, dtype=np.float64):
    rng = np.random.default_rng(seed)
    arrays = [np.asarray(rng.integers(-3, 4, shape), dtype) for shape in shapes]
    return arrays, [chunked(rng, array) for array in arrays]


def check(lazy, expected):
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    result = lazy.compute(scheduler="sync")
    assert result.dtype == expected.dtype
    assert np.array_equal(result, expected)


@pytest.fixture(params=["usual", "one product a link"])
def links(request, monkeypatch):
    """Small arrays would otherwise fit in a single link."""
    if request.param != "usual":
        monkeypatch.setattr(_chains, "_MOST_PRODUCTS_PER_LINK", 1)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(7, 9), (9, 5)]),
        ("bij,bkj->kbi", [(3, 7, 9), (3, 5, 9)]),
        ("ijk,kj->", [(4, 7, 9), (9, 7)]),
        ("i,j->ji", [(7,), (5,)]),
        ("iij,jk->ik", [(6, 6, 4), (4, 3)]),
        ("ii->i", [(8, 8)]),
        ("ii", [(8, 8)]),
        ("ij,jk->ik", [(5, 1), (6, 4)]),
        ("...ij,...j->...i", [(3, 1, 4, 5), (6, 5)]),
        (",i->i", [(), (5,)]),
        ("ij,jk->ik", [(3, 0), (0, 4)]),
        ("ij,jk->ik", [(0, 3), (3, 4)]),
        ("ij,jk,kl,li->", [(5, 6), (6, 7), (7, 8), (8, 5)]),
        ("pqrs,pi,qj,rk,sl->ijkl", [(5, 5, 5, 5), (5, 4), (5, 3), (5, 4), (5, 3)]),
    ],
)
def test_einsum(subscripts, shapes, links):
    arrays, lazy = small_integers(len(subscripts), *shapes)
    check(tmd.einsum(subscripts, *lazy), np.einsum(subscripts, *arrays))


@pytest.mark.parametrize(
    "optimize", [True, False, "optimal", [(1, 2), (0, 1)], ["einsum_path", (0, 2), (0, 1)]]
)
def test_paths_and_integer_labels(optimize, links):
    (a, b, c), (x, y, _) = small_integers(0, (6, 7), (7, 8), (8, 5))
    check(tmd.einsum(x, [0, 99], y, [99, 2], c, [2, 3], [3, 0], optimize=optimize), (a @ b @ c).T)


@pytest.mark.parametrize(
    "shapes",
    [[(9,), (9,)], [(9,), (2, 9, 4)], [(2, 4, 9), (9,)], [(3, 1, 4, 9), (5, 9, 6)]],
)
def test_matmul(shapes, links):
    (a, b), (x, y) = small_integers(1, *shapes)
    check(tmd.matmul(x, y), a @ b)
    check(tmd.matmul(a, y), a @ b)


@pytest.mark.parametrize("axes", [0, 1, 2, (1, 0), ([0, -1], [2, 1])])
def test_tensordot(axes):
    (a, b), (x, y) = small_integers(2, (3, 4, 4), (4, 4, 3))
    check(tmd.tensordot(x, y, axes), np.tensordot(a, b, axes))


@pytest.mark.parametrize("dtypes", ["f4 f4", "f4 c16", "i1 i1", "i4 f4", "? ?", "O O"])
def test_types(dtypes, links):
    (a, b), _ = small_integers(3, (5, 40), (40, 6))
    a, b = (x.astype(dtype) for x, dtype in zip((a * 40, b), dtypes.split(), strict=True))
    check(tmd.matmul(da.from_array(a, 3), da.from_array(b, 4)), a @ b)


def test_half_precision_is_rounded_once(links):
    x = da.concatenate([da.full(1, 2048, dtype="f2"), da.ones(40, dtype="f2", chunks=1)])
    ones = da.ones(41, dtype="f2")
    check(tmd.matmul(x, ones), np.float16(2088))
    check(tmd.einsum("i,i,i", x, ones, ones), np.float16(2088))
    check(tmd.einsum("i,i", x, ones, dtype="f8"), np.float64(2088))


def test_mistakes_raise_before_anything_runs():
    x = da.ones((4, 5), chunks=2)
    for error, cause, call in [
        (ValueError, "'j'", lambda: tmd.einsum("ij,jk", x, x)),
        (ValueError, "5", lambda: tmd.matmul(x, x[:1])),
        (ValueError, "5", lambda: tmd.tensordot(x, x[:1], 1)),
        (ValueError, "scalar", lambda: tmd.matmul(x, 2)),
        (ValueError, "compute_chunk_sizes", lambda: tmd.matmul(x[x[:, 0] > 0], x.T)),
        (TypeError, "safe", lambda: tmd.einsum("ij,kj", x, x, dtype="f4")),
        (ValueError, "split_every", lambda: tmd.einsum("ij,kj", x, x, split_every="two")),
        (TypeError, "from_scipy", lambda: tmd.matmul(x, scipy.sparse.eye(5).tocsr())),
        (TypeError, "NumPy", lambda: tmd.matmul(da.ma.masked_less(x, 0), x.T)),
    ]:
        with pytest.raises(error, match=cause):
            call()


def test_masked_values_are_never_multiplied():
    x = np.arange(6.0).reshape(2, 3)
    masked = np.ma.masked_less(x, 1)
    undeclared = da.from_array(x).map_blocks(np.ma.masked_less, 1, meta=x[:0, :0])
    for call in [
        lambda: tmd.matmul(masked, x.T),
        lambda: tmd.matmul(list(masked), x.T),
        lambda: tmd.matmul(undeclared, x.T).compute(),
        lambda: tm.matmul(da.from_array(masked, asarray=False), x.T),
        lambda: tm.matmul([da.from_array(masked, asarray=False)], x.T),
    ]:
        with pytest.raises(TypeError, match="mask"):
            call()
    assert np.array_equal(tmd.matmul(np.ma.array(x), x.T).compute(), x @ x.T)


def test_result_chunks_stay_within_the_usual_size():
    (a, b), _ = small_integers(4, (100, 2), (2, 100))
    with dask.config.set({"array.chunk-size": 8000}):
        product = tmd.matmul(a, b)
    assert np.prod(product.chunksize) <= 1000
    check(product, a @ b)


def test_a_large_sum_is_shared_among_tasks():
    slabs, c = da.ones((64,) * 4, chunks=(8, 64, 64, 64)), np.ones((64, 64))
    assert tmd.einsum("pqrs,pi,qj,rk,sl->ijkl", slabs, c, c, c, c).npartitions >= 8


@pytest.mark.parametrize("seed", range(40))
def test_random_networks(seed, monkeypatch):
    monkeypatch.setattr(_chains, "_MOST_PRODUCTS_PER_LINK", 2)
    monkeypatch.setattr("tilemul.dask._contractions._PRODUCT_COST", 0)  # so that any plan may win
    monkeypatch.setattr("tilemul.dask._contractions._ELEMENT_COST", seed % 2)
    rng = np.random.default_rng(seed)
    sizes = dict(zip("abcde", rng.integers(1, 6, 5), strict=True))
    terms = ["".join(rng.choice(list(sizes), rng.integers(4))) for _ in range(rng.integers(1, 5))]
    output = "".join(x for x in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.5)
    broadcast = [rng.choice(list(sizes)) for _ in terms]
    shapes = [[1 if x == b else sizes[x] for x in t] for t, b in zip(terms, broadcast, strict=True)]
    arrays, lazy = small_integers(seed, *shapes)
    subscripts = f"{','.join(terms)}->{output}"
    with dask.config.set({"array.chunk-size": 64}):
        check(tmd.einsum(subscripts, *lazy), np.einsum(subscripts, *arrays))


def test_no_task_writes_to_its_inputs(links):
    (a, b), _ = small_integers(5, (6, 90), (90, 4))
    product = tmd.matmul(da.from_array(a, (3, 2)), da.from_array(b, (2, 4)))
    seen = []

    def freeze(key, result, *state):
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
            seen.append((result, result.copy()))

    with dask.callbacks.Callback(posttask=freeze):
        check(product, a @ b)
    assert len(seen) > 4 and all(np.array_equal(*pair) for pair in seen)


def test_few_partial_products_are_held_at_once(monkeypatch):
    monkeypatch.setattr(_chains, "_MOST_PRODUCTS_PER_LINK", 1)
    x, held = da.ones((5, 600), chunks=(5, 3)), []

    def count(key, result, graph, state, worker):
        held.append(sum(np.shape(value) == (5, 5) for value in state["cache"].values()))

    with dask.callbacks.Callback(posttask=count):
        check(tmd.matmul(x, x.T), np.full((5, 5), 600.0))
    assert 1 <= max(held) <= 4  # of 200


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")
def test_tasks_start_no_threads(cluster_client):
    def threads_started():
        tm.set_num_threads(4)
        x = np.ones((400, 400))
        counts = [len(os.listdir("/proc/self/task"))]
        for run in lambda: tmd.matmul(x, x).compute(scheduler="sync"), lambda: tm.matmul(x, x):
            run()
            counts.append(len(os.listdir("/proc/self/task")))
        return np.diff(counts).tolist()

    for in_a_task, outside in cluster_client.run(threads_started).values():
        assert in_a_task == 0 < outside


@pytest.fixture(scope="module")
def cluster_client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", scheduler_port=0, **options) as cluster,
        distributed.Client(cluster, set_as_default=False, timeout=300) as client,
    ):
        yield client


def test_a_worker_lost_in_mid_run(cluster_client, tmp_path, monkeypatch):
    monkeypatch.setattr(_chains, "_MOST_PRODUCTS_PER_LINK", 2)
    a = np.random.default_rng(0).standard_normal((30, 400))
    x, marker = da.from_array(a, (30, 5)), tmp_path / "died"
    undisturbed = tmd.matmul(x, x.T).compute(scheduler=cluster_client)
    assert np.allclose(undisturbed, a @ a.T)

    def die_half_way(chunk):
        sums = [key for key in distributed.get_worker().data if "tilemul" in str(key)]
        if sums and not marker.exists():  # this worker holds partial sums, which are lost with it
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.005)
        return chunk

    fragile = x.map_blocks(die_half_way, meta=a[:0, :0])
    assert np.array_equal(tmd.matmul(fragile, x.T).compute(scheduler=cluster_client), undisturbed)
    assert int(marker.read_text()) not in cluster_client.run(os.getpid).values()


@pytest.mark.parametrize("options", [{"split_every": 2}, {"split_every": {1: 4}}, {"order": "F"}])
def test_the_options_of_dasks_einsum(options):
    (a, b), lazy = small_integers(0, (7, 9), (9, 5))
    check(tmd.einsum("ij,jk", *lazy, **options), a @ b)


@pytest.mark.parametrize(
    ("declared", "true", "works"),
    [
        ("f", "d", True),
        ("e", "d", True),
        ("F", "D", True),
        ("f", "l", True),
        ("l", "d", False),
        ("d", "D", False),
        ("b", "l", False),
    ],
)
def test_chunks_that_are_wider_than_their_array_says(declared, true, works):
    (a, b), lazy = small_integers(0, (7, 9), (9, 5), dtype=declared)
    product = tmd.matmul(lazy[0].map_blocks(lambda x: x.astype(true), dtype=declared), lazy[1])
    if works:
        return check(product, a @ b)
    with pytest.raises(TypeError, match=f"{np.dtype(true)}, but its Dask array declares"):
        product.compute(scheduler="sync")


def test_wider_integers_that_fit_the_product():
    (a, b), lazy = small_integers(0, (7, 9), (9, 5), dtype="l")
    check(tmd.matmul(lazy[0].map_blocks(lambda x: x.astype("i"), dtype="h"), lazy[1]), a @ b)


@pytest.mark.skipif(dask.__version__ < "2025.2", reason="dask.array fails to import with them")
def test_array_expressions_are_refused_by_name():
    code = "import dask.array as da, tilemul.dask as t; t.matmul(da.ones(3), da.ones(3))"
    with pytest.raises(AssertionError, match=r"NotImplementedError: .*array\.query-planning"):
        python(code, DASK_ARRAY__QUERY_PLANNING="True")
