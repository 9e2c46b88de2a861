"""SciPy's sparse products under `accelerate`."""

import mmap
import re
import tracemalloc

import fuzz
import numpy as np
import pytest
from exact import Draw, assert_same, bits
from fuzz.accelerated import at_any_size
from fuzz.scipy_products import against_scipy, contents
from isolated import isolated, python
from profiles import calls_by_decision, calls_on_tilemul
from scipy import sparse
from scipy.sparse import linalg
from threadpoolctl import threadpool_limits

import tilemul as tm


def scattered(rng, rows, columns, count, power=1):
    """Unsorted, with duplicates. A higher power puts more of the entries into the first rows."""
    starts = np.searchsorted(np.sort(rows * rng.random(count) ** power), np.arange(rows + 1))
    indices = rng.integers(0, columns, count, np.int32)
    return sparse.csr_array(
        (rng.standard_normal(count), indices, starts.astype(np.int32)), (rows, columns)
    )


def laplacian(side):
    line = sparse.diags([-1.0, 2.5, -1.0], [-1, 0, 1], shape=(side, side))
    return sparse.csr_array(sparse.kronsum(line, line))


@pytest.mark.parametrize(
    ("budget", "count"),
    [(300, 150), (20_000, 60), pytest.param(1_000_000, 30, marks=pytest.mark.kernels)],
)
def test_random_products_between_guard_pages(budget, count):
    for seed in range(count):
        tm.set_num_threads(1 + seed % 3)
        fuzz.check(against_scipy, Draw(seed, budget, guarded=True))


@pytest.mark.parametrize("format", ["csr", "csc", "bsr"])
@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("family", ["array", "matrix"])
def test_every_form_of_product_runs_on_tilemul(format, family):
    a = getattr(sparse, f"{format}_{family}")(laplacian(100))
    x = np.arange(30_000.0).reshape(-1, 3)
    products = [
        *(lambda: a @ x[:, 0], lambda: x[:, 0] @ a, lambda: a.T @ x, lambda: x.T @ a),
        *(
            lambda: a.dot(x * 1j),
            lambda: a @ np.asmatrix(x),
            lambda: a @ a,
            lambda: a @ a.T.tocoo(),
        ),
    ]
    expected = [contents(product()) for product in products]
    with tm.accelerate() as handle:
        assert [contents(product()) for product in products] == expected
    assert calls_by_decision(handle) == {"tilemul": len(products)}


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["even", "one long row", "banded", "short rows", "wide"])
def test_the_same_bits_on_any_number_of_threads(rng, kind):
    a = {
        "even": lambda: scattered(rng, 3000, 5000, 300_000),
        "one long row": lambda: scattered(rng, 3000, 5000, 300_000, power=60),
        "banded": lambda: laplacian(300) * np.pi,
        "short rows": lambda: scattered(rng, 40_000, 40_000, 200_000),
        "wide": lambda: scattered(rng, 20_000, 150_000, 300_000),
    }[kind]()
    for w in a, a.T:
        for vectors in 1, 3, 19:
            x, results = rng.standard_normal((w.shape[1], vectors)), set()
            with tm.accelerate() as handle, threadpool_limits(8, "blas"):
                for threads in 1, 2, 3, 8:
                    tm.set_num_threads(threads)
                    results.add(bits(result := w @ x))
            assert (len(results), calls_on_tilemul(handle)) == (1, 4)
            np.testing.assert_allclose(result, w @ x, atol=1e-10)


def test_every_write_between_calls_is_seen(rng):
    a, x = laplacian(100), rng.integers(0, 9, 10_000).astype(float)

    def replace_the_arrays():
        a.data, a.indices = a.data + 1, a.indices.astype(np.int64)

    writes = [
        lambda: a.data.__imul__(2),
        lambda: rng.shuffle(a.indices),
        lambda: a.indptr[1:-1].__isub__(1),
        replace_the_arrays,
    ]
    with tm.accelerate() as handle:
        for write in writes:
            before = a @ x
            write()
            expected = np.add.reduceat(a.data * x[a.indices], a.indptr[:-1])
            assert_same(a @ x, expected)
            assert (expected != before).any()
    assert calls_on_tilemul(handle) == 8


@pytest.mark.parametrize(("values", "vector"), ["dD", "fD", "ld", "fd"])
def test_values_of_a_narrower_type_are_not_copied(rng, values, vector):
    a, x = scattered(rng, 500, 500, 500_000).astype(values), np.ones(500, vector)
    with tm.accelerate():
        tracemalloc.start()
        a @ x, x @ a
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < a.data.nbytes / 10


def test_sums_that_cancel_are_dropped_as_by_scipy(rng):
    half = scattered(rng, 300, 300, 3000)
    a, b = sparse.hstack([half, -half], "csr"), sparse.vstack([half, half], "csr")
    expected = a @ b
    assert 0 < expected.nnz < (half @ half).nnz / 2
    with tm.accelerate() as handle:
        assert contents(a @ b) == contents(expected)
    assert calls_on_tilemul(handle) == 1


@pytest.mark.parametrize(
    ("values", "x"),
    [([1e308, -1e308, 1e308, -1e308], np.ones(4)), ([1, 2, 3, 4], [np.inf + 1j, 1, 1, 1])],
    ids=["overflow", "real times a complex infinity"],
)
def test_results_that_depend_on_the_arithmetic_are_scipys(values, x):
    a = sparse.csr_array(np.array([values], float))
    expected = a @ np.array(x)
    with at_any_size() as handle:
        result = a @ np.array(x)
    np.testing.assert_array_equal(result.view(float), expected.view(float))
    assert calls_by_decision(handle) == {"range": 1}


@pytest.mark.parametrize("format", ["csr", "csc"])
def test_rows_that_overlap_go_to_scipy(rng, format):
    a, x = scattered(rng, 2000, 2000, 100_000).asformat(format), np.ones(2000)
    a.indptr[1000] = a.indptr[990]
    expected = bits(a @ x), contents(a @ a)
    with tm.accelerate() as handle:
        assert (bits(a @ x), contents(a @ a)) == expected
    assert calls_by_decision(handle) == {"arguments": 2}


def test_what_is_left_to_scipy_is_reported():
    a, x = laplacian(100), np.ones(10_000)
    for product, decision in [
        (lambda: laplacian(5) @ x[:25], "small"),
        (lambda: a.tocoo() @ x, "format"),
        (lambda: a.todia() @ x, "format"),
        (lambda: a.astype(np.int8) @ np.ones((10_000, 64), np.int8), "type"),
        (lambda: sparse.csc_array((a.data, a.indices, a.indptr), (10**6, 10**4)) @ x, "no_gain"),
        (lambda: a.astype(int) @ x.astype(int), "no_gain"),
    ]:
        expected = product()
        with tm.accelerate() as handle:
            assert_same(product(), expected, expected.dtype)
        assert calls_by_decision(handle) == {decision: 1}
        assert " SciPy    sparse matmul " in handle.report()


def test_a_flood_of_tiny_calls_hides_no_later_product():
    a, x, tiny = laplacian(100), np.ones(10_000), np.ones(2)
    with tm.accelerate() as handle:
        for _ in range(100_000):
            tiny.dot(tiny)
        for _ in range(1000):
            a @ x
    assert 200 < calls_on_tilemul(handle) < 5000
    assert re.search(r"~[\d,]+  tilemul  sparse matmul", handle.report())


def test_mistakes_get_scipys_exceptions():
    with tm.accelerate(), pytest.raises(ValueError, match="dimension mismatch"):
        laplacian(100) @ np.ones(7)


def untouched_zeros(count, dtype):
    """They take no memory until they are written."""
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
    memory = mmap.mmap(-1, count * np.dtype(dtype).itemsize, flags)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs Linux")
def test_more_entries_than_an_int32_counts():
    count = 2**31 + 8
    data, indices = untouched_zeros(count, np.float32), untouched_zeros(count, np.int64)
    data[[0, 2**30, -7, -2, -1]], indices[[0, 2**30, -7, -2, -1]] = [1, 2, 3, 4, 5], [1, 2, 1, 0, 2]
    a = sparse.csr_array((3, 3), dtype=np.float32)
    a.data, a.indices, a.indptr = data, indices, np.array([0, 5, count - 2, count])
    with tm.accelerate() as handle:
        assert_same(a @ np.float32([1, 10, 100]), [10, 230, 504])
    assert calls_on_tilemul(handle) == 1


def solvers():
    a, b = laplacian(100), np.cos(np.arange(10_000))
    largest = linalg.eigsh(a, 1, v0=b, tol=1e-3, return_eigenvectors=False)
    return linalg.cg(a, b, atol=0)[0], largest, linalg.expm_multiply(-a, b)


def graph_algorithms():
    networkx = pytest.importorskip("networkx")
    return [list(networkx.pagerank(networkx.gnm_random_graph(2000, 20_000, seed=0)).values())]


def scikit_learn():
    decomposition = pytest.importorskip("sklearn.decomposition")
    return [decomposition.TruncatedSVD(4, random_state=0).fit(laplacian(60)).singular_values_]


@pytest.mark.parametrize("program", [solvers, graph_algorithms, scikit_learn])
def test_libraries_gain_unchanged(program):
    expected = program()
    with tm.accelerate() as handle:
        for result, wanted in zip(program(), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-6, atol=1e-9)
    assert " tilemul  sparse matmul cs" in handle.report()


def test_scipy_may_be_imported_later():
    program = """
import tilemul as tm
handle = tm.accelerate()
from scipy.sparse import eye
import numpy as np
assert (eye(50_000, format="csr") @ np.ones(50_000)).sum() == 50_000
print(handle.report())
"""
    assert " 1  tilemul  sparse matmul csr 50000x50000, 50000 float64" in python(program)


def change_scipy(change):
    kind = sparse._compressed._cs_matrix
    name = next(name for name in vars(kind) if name.endswith("mul_vector"))
    if change == "replaced":
        method = getattr(kind, name)
        setattr(kind, name, lambda *arguments: method(*arguments))
    elif change == "bypassed":
        sparse.csr_array.__matmul__ = lambda a, x: a.tocoo() @ x
    else:
        kernel = sparse._sparsetools.csr_matvec
        sparse._sparsetools.csr_matvec = lambda *arguments: (kernel(*arguments), kernel(*arguments))
    a, x = laplacian(100), np.ones(10_000)
    expected = a @ x
    with tm.accelerate() as handle:
        assert_same(a @ x, expected)
    assert not calls_on_tilemul(handle)
    assert "This SciPy does not fit: its sparse matrices times a vector are" in handle.report()


@pytest.mark.parametrize("change", ["replaced", "bypassed", "other result"])
def test_a_scipy_that_does_not_fit_is_left_alone(change):
    isolated(change_scipy, change)


def test_this_scipy_fits():
    with tm.accelerate() as handle:
        assert "does not fit" not in handle.report()
