"""Result types, casting, accumulators, and the types that NumPy computes."""

import itertools
import tracemalloc
from datetime import timedelta
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from exact import BFLOAT16, assert_same, bits, small_integers, wide

import tilemul as tm

NUMPY_TYPES = [*map(np.dtype, "?bBhHiIlLefdgFDG")]
HALVES = [np.dtype(np.float16), BFLOAT16]
PRODUCTS = {
    "matmul": lambda library, a, b, **options: library.matmul(a, b, **options),
    "einsum": lambda library, a, b, **options: library.einsum("ij,jk->ik", a, b, **options),
    "dot": lambda library, a, b: library.dot(a, b),
    "tensordot": lambda library, a, b: library.tensordot(a, b, 1),
}


def pair(first, second):
    return small_integers((3, 5), dtype=first)[0], small_integers((5, 4), dtype=second)[0]


def outcome(call, *arguments, **options):
    try:
        result = call(*arguments, **options)
    except TypeError:
        return "refused"
    return result.dtype, result.tolist()


@pytest.mark.kernels
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_every_pair_of_types_is_promoted_as_in_numpy(product):
    for types in itertools.product(NUMPY_TYPES, repeat=2):
        a, b = pair(*types)
        assert outcome(product, tm, a, b) == outcome(product, np, a, b), types


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("name", ["matmul", "einsum"])
@pytest.mark.parametrize("casting", ["no", "equiv", "safe", "same_kind", "unsafe"])
def test_casting_is_numpys(name, casting):
    types = [*map(np.dtype, "?bLefdD"), np.dtype(">f8")]
    for source, target in itertools.product(types, repeat=2):
        a, b = (abs(x).astype(source) for x in pair("d", "d"))
        for option in "dtype", "out":
            if option == "dtype" and not target.isnative:
                continue
            ours, theirs = (
                outcome(PRODUCTS[name], library, a, b, casting=casting, **{option: value})
                for library in (tm, np)
                for value in [target if option == "dtype" else np.zeros((3, 4), target)]
            )
            assert ours == theirs, (source, option, target)


def test_einsum_refuses_to_narrow_by_default():
    with pytest.raises(TypeError, match="operand 0 from float64 to float32"):
        tm.einsum("ij,jk->ik", *pair("d", "d"), dtype=np.float32)


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [3, 3000])
def test_operands_are_promoted_before_any_sum(rows):
    hundreds = np.full((rows, 4), 100, np.int8)
    assert_same(tm.einsum("ab,bc->c", hundreds, np.ones((4, 5))), np.full(5, 400 * rows), "d")
    chain = tm.einsum("ab,bc,cd->d", hundreds, hundreds[:3].T, np.ones((3, 2)), optimize=False)
    assert_same(chain, np.full(2, 120_000 * rows), "d")


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", HALVES, ids=str)
class TestHalfPrecision:
    @pytest.mark.parametrize("columns", [1, 2, 70])
    def test_sums_are_float32_over_all_of_k(self, dtype, columns):
        ones = np.ones((4096, columns), dtype)
        assert_same(tm.einsum("ki,kj->ij", ones, ones), np.full((columns,) * 2, 4096), dtype)
        assert_same(tm.einsum("ki,ki->i", ones, ones), np.full(columns, 4096), dtype)
        assert_same(tm.einsum("ki->i", ones), np.full(columns, 4096), dtype)

    def test_a_wide_out_keeps_float32_precision(self, dtype):
        ones, out = np.ones((3, 4099), dtype), np.full((3, 3), 0.25, np.float32)
        assert_same(tm.matmul(ones, ones.T, out, beta=1), np.full((3, 3), 4099.25))

    def test_alpha_and_beta_apply_before_the_rounding(self, dtype):
        ones, out = np.ones((3, 4099), dtype), np.full((3, 3), 4096, dtype)
        assert_same(tm.matmul(ones, ones.T, out, beta=-1), np.full((3, 3), 3))
        large = np.full((2, 8), 256, dtype)  # the sum overflows float16
        assert_same(tm.matmul(large, large.T, alpha=2.0**-10), np.full((2, 2), 512), dtype)

    def test_intermediates_are_float32(self, dtype):
        a, b = np.ones((2, 4097), dtype), np.ones((4097, 2), dtype)
        b[0, 1] = 0
        result = tm.einsum("ij,jk,k->i", a, b, np.array([1, -1], dtype), optimize=[(0, 1), (0, 1)])
        assert_same(result, np.ones(2), dtype)

    def test_every_value_is_read_and_rounded_as_numpy_does(self, dtype, rng):
        with np.errstate(all="ignore"):
            every = np.arange(2**16, dtype=np.uint16).view(dtype)
            factor = np.array(1.2265625, dtype)
            expected = (every.astype("f") * factor.astype("f")).astype(dtype).astype("f")
            np.testing.assert_array_equal(tm.einsum("i,->i", every, factor).astype("f"), expected)


def test_bfloat16_beside_other_types():
    for other, expected in [(BFLOAT16, BFLOAT16), ("e", "f"), ("b", "f"), ("d", "d"), ("F", "F")]:
        a, b = pair(BFLOAT16, other)
        assert_same(tm.matmul(a, b), wide(a) @ wide(b), expected)


def test_mixed_types_along_a_given_path():
    arrays = [*small_integers((3,), dtype="l"), *small_integers((3, 4)), 1j * np.ones((4, 5))]
    result = tm.einsum("i,ij,jk->k", *arrays, optimize=["einsum_path", (0, 1), (0, 1)])
    assert_same(result, np.einsum("i,ij,jk->k", *arrays), np.complex128)


@pytest.mark.parametrize("scalar", [2, 2.0, 2j, True, np.float32(2), np.array(2, np.int8)])
def test_scalars_are_promoted_as_in_numpy(scalar):
    if np.lib.NumpyVersion(np.__version__) < "2.0.0":
        pytest.skip("NumPy 1 promotes a scalar by its value")
    x = np.arange(3, dtype=np.float32)
    assert bits(tm.einsum(",i->i", scalar, x)) == bits(np.einsum(",i->i", scalar, x))
    assert bits(tm.dot(scalar, x)) == bits(np.dot(scalar, x))


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [("i", 0.5), ("d", 1j), ("B", -1), ("b", 300), ("f", 1e300), ("?", 2), ("d", "2"), ("d", None)],
)
@pytest.mark.parametrize("name", ["alpha", "beta"])
def test_a_factor_that_does_not_fit_is_refused(dtype, factor, name):
    out = np.ones((3, 4), dtype)
    with pytest.raises(TypeError, match=name):
        tm.matmul(*pair(dtype, dtype), out, **{name: factor})
    assert (out == 1).all()


@pytest.mark.parametrize("factor", [2, 2.0, 2 + 0j, np.float32(2), np.array(2), Fraction(2)])
@pytest.mark.parametrize("dtype", "ifDg")
def test_a_factor_may_be_any_number_that_fits(dtype, factor):
    a, b = pair(dtype, dtype)
    assert_same(tm.matmul(a, b, alpha=factor), 2 * a @ b, dtype)


def test_a_64_bit_factor_is_exact():
    one = np.ones(1, np.uint64)
    assert int(tm.matmul(one, one, alpha=2**64 - 1)) == 2**64 - 1


@pytest.mark.parametrize("dtype", "?Og")
def test_types_without_a_kernel(dtype):
    a, b = (abs(x).astype(dtype) for x in pair("l", "l"))
    assert_same(tm.matmul(a, b), a @ b, dtype)
    assert_same(tm.einsum("ij,jk,lk->il", a, b, b), a @ b @ b.T, dtype)
    assert_same(tm.vecdot(a, a), (a @ a.T).diagonal(), dtype)
    out = a @ b
    assert tm.einsum("ij,jk", a, b, out=out, beta=1) is out
    assert_same(out, a @ b + a @ b)
    assert tm.einsum("ij,jk", a, b, order="F").flags.f_contiguous


@pytest.mark.parametrize("dtype", "?Og")
def test_scaled_results_without_a_kernel_keep_their_order(dtype):
    a, b = (abs(x).astype(dtype) for x in pair("l", "l"))
    result = tm.matmul(a, b, alpha=0, order="F")
    assert result.flags.f_contiguous and result.dtype == dtype and not result.any()
    assert type(tm.tensordot(a, a, 2)) is np.ndarray


def test_objects_stay_exact():
    thirds = np.full((2, 3), Fraction(1, 3))
    assert tm.einsum("ij,ij", thirds, thirds, alpha=Fraction(1, 2)) == Fraction(1, 3)
    assert tm.matmul([2**70], [3]) == 3 * 2**70


@pytest.mark.parametrize("dtype", ["U2", "S2", "M8[s]", "m8[s]", "i4,i4", ml_dtypes.float8_e5m2])
def test_other_types_are_refused_but_can_be_viewed(dtype):
    odd = np.zeros((2, 2), dtype)
    with pytest.raises(TypeError, match="operand 1"):
        tm.matmul(np.ones((2, 2)), odd)
    with pytest.raises(TypeError, match="operand 0"):
        tm.einsum("ij->i", odd)
    assert tm.einsum("ij->ji", odd).base is odd


@pytest.mark.kernels
@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("source", ["d", "f", ">d", "h", "l", *HALVES])
def test_a_narrower_dtype_rounds_each_operand_once(rng, half, source):
    x = (rng.standard_normal((40, 9)) * 900).astype(source)
    if x.dtype.kind == "f" and x.itemsize == 8:
        x[0, :2] = 1 + 2**-11 + 2**-30, 1 + 2**-8 + 2**-30  # float32 would make a tie of each
    rounded = x.astype(float).astype(half)
    rounded[0, 1] = (
        1 + 2**-7 if half == BFLOAT16 and x[0, 1] == 1 + 2**-8 + 2**-30 else rounded[0, 1]
    )
    three, options = 3 * np.eye(9), {"dtype": half, "casting": "unsafe"}
    w = tm.BlockSparse.from_dense(x, 4)
    graph, recorded = tm.Graph(), np.empty(x.shape, half)
    graph.matmul(x, three, recorded, **options)
    graph.run()
    for result in [
        recorded,
        tm.matmul(x, three, **options),
        tm.matmul(three, x.T, **options).T,
        tm.einsum("ij,jk,kl", x, np.eye(9), three, **options),
        tm.einsum("ij,jk,kl", x, np.eye(9), three, memory_limit=20, **options),
        tm.einsum("ij->ij", x, alpha=3, **options),
        tm.matmul(w, three, **options),
        tm.matmul(x, tm.BlockSparse.from_dense(three, 4), **options),
        tm.sampled_matmul(x, three, w.layout, dtype=half).to_dense(),
    ]:
        assert_same(result, 3 * wide(rounded), half)


def test_a_sum_of_objects_starts_from_its_first_term():
    days, counts = [timedelta(1), timedelta(2)], [1, 2]
    table = np.array([days, days])
    assert tm.dot(days, counts) == tm.matmul(days, counts) == timedelta(5)
    assert tm.tensordot(days, counts, 1)[()] == tm.einsum("i,i", days, counts) == timedelta(5)
    assert tm.einsum("ii", table) == tm.einsum("i->", days) == timedelta(3)
    assert tm.einsum("ij,j,i", table, counts, counts, memory_limit=1) == timedelta(15)
    assert tm.dot(timedelta(1), 2) == timedelta(2)
    assert tm.dot(np.array(["a", "b"], object), counts) == "abb"
    assert tm.dot(np.empty((2, 0), object), np.empty(0, object)).tolist() == [0, 0]


@pytest.mark.parametrize("share", [0, 0.002, 0.03, 0.5, 1])
@pytest.mark.parametrize("shape", [(40, 30, 50), (40, 2000, 50), (3, 300, 50), (20, 0, 20)])
def test_bools(rng, share, shape):
    m, k, n = shape
    a, b = rng.random((2, m, k)) < share, rng.random((k, n)) < share
    a[0, 0], b[:-1, 1] = False, False  # sums that end late, or never
    expected = a.astype(int) @ b.astype(int) > 0
    for result in tm.matmul(a, b), tm.dot(a, b), tm.tensordot(a, b.T, (2, 1)):
        assert_same(result, expected, bool)
    a[0, 0], b[:, 1] = a[0, 1], b[:, 0]
    a[1, 0] = False
    assert_same(tm.einsum("bij,jk->kbi", a, b), np.moveaxis(a @ b, 2, 0), bool)


@pytest.mark.parametrize("dtype", "?Og")
def test_a_stack_without_a_kernel_is_read_in_place(dtype):
    windows = np.lib.stride_tricks.sliding_window_view(np.ones((20, 600), dtype), 200, axis=1)
    tracemalloc.start()
    result = tm.matmul(windows, np.ones(200, dtype))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < windows.nbytes / 8 and result.flags.owndata
    assert_same(result, windows @ np.ones(200, dtype))
