"""Products that can be had for less: an array times itself, bytes, and real times complex."""

import numpy as np
import pytest
from exact import BFLOAT16, assert_same, bits, small_integers

import tilemul as tm

pytestmark = pytest.mark.kernels


def inexact(rng, shape, dtype):
    parts = rng.standard_normal((2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


@pytest.mark.parametrize("dtype", ["f", "d", "F", "D", "e", BFLOAT16])
@pytest.mark.parametrize("shape", [(300, 500), (3000, 70), (5, 200, 61)])
@pytest.mark.parametrize("order", "CF")
def test_an_array_times_itself_has_the_bits_of_its_copy(rng, dtype, shape, order):
    a = np.asarray(inexact(rng, shape, dtype), order=order)
    copy = a.copy("K")
    for threads, conj in (1, [False, False]), (2, [True, False]), (5, [False, True]):
        tm.set_num_threads(threads)
        gram, product = (tm.einsum("...ki,...kj->...ij", a, b, conj=conj) for b in (a, copy))
        assert bits(gram) == bits(product)


@pytest.mark.parametrize("dtype", "FD")
@pytest.mark.parametrize("conj", [[True, False], [False, True]])
@pytest.mark.parametrize("alpha", [1, -1])
def test_the_zeros_of_a_gram_matrix_have_the_signs_of_its_copy(dtype, conj, alpha):
    (a,) = small_integers((120, 60), dtype=dtype)
    a[:, ::3] = a[:, ::3].real
    found = (tm.einsum("ki,kj->ij", a, b, conj=conj, alpha=alpha) for b in (a, a.copy()))
    assert len(set(map(bits, found))) == 1


@pytest.mark.parametrize("dtype", "FD")
def test_the_first_gram_matrix_has_the_bits_of_later_ones(rng, dtype):
    """Terms that underflow leave zeros whose sign depends on their order."""
    for depth in range(24, 64, 4):
        a, found = inexact(rng, (depth, 40), dtype) * np.finfo(dtype).tiny, set()
        for threads in 1, 1, 1, 8:
            tm.set_num_threads(threads)
            found.add(bits(tm.einsum("ki,kj->ij", a, a, conj=[True, False])))
        assert len(found) == 1


@pytest.mark.parametrize("dtype", "fd")
def test_only_half_is_computed(dtype):
    """Which of two NaNs a product keeps depends on their order, so only a copy repeats them all."""
    whole = np.dtype(dtype.replace("f", "u4").replace("d", "u8"))
    nans = np.full(200, np.nan, dtype).view(whole) + np.arange(200, dtype=whole)
    a = np.ones((300, 200), dtype)
    a[-1] = nans.view(dtype)
    product, gram = (tm.matmul(a.T, b).view(whole) for b in (a.copy(), a))
    if (product == product.T).all():
        pytest.skip("this processor has one NaN")
    assert (gram == gram.T).all()


def test_a_plan_assumes_no_symmetry():
    memory, start = small_integers((201, 150), (150, 150))
    a, shifted = memory[:-1], memory[1:]
    plan = tm.plan("ki,kj->ij", a, a)
    for b in a, shifted, a, a[::-1].copy():
        assert_same(plan(a, b), a.T @ b)
        assert_same(tm.matmul(a.T, b), a.T @ b)
    assert_same(tm.matmul(a.T, a, start.copy(), beta=2), a.T @ a + 2 * start)


def test_the_same_memory_at_other_strides_is_not_symmetric():
    (a,) = small_integers((150, 150))
    assert_same(tm.matmul(a, a), a @ a)
    assert_same(tm.matmul(a.T, a.view(np.int64) * 0 + 1), a.T @ np.ones_like(a))
    x = a.astype(np.int8)
    expected = x.T.astype(int) @ x.view(np.uint8).astype(int)
    assert_same(tm.matmul(x.T, x.view(np.uint8), dtype=np.int32), expected)


@pytest.mark.parametrize("types", ["bb", "Bb", "bB", "BB", "hh", "hB", "HH"])
@pytest.mark.parametrize("shape", [(1, 512, 300), (70, 256, 90), (300, 64, 3)])
def test_no_integer_saturates(rng, types, shape):
    m, k, n = shape
    limits = [np.iinfo(char) for char in types]
    for order in "CF":
        a, b = np.empty((m, k), types[0]), np.empty((k, n), types[1], order)
        for of_a in [127], [limits[0].max], [limits[0].min], [0, 127, limits[0].max, limits[0].min]:
            for of_b in [limits[1].max], [limits[1].min], [0, 127]:
                a[...], b[...] = rng.choice(of_a, a.shape), rng.choice(of_b, b.shape)
                exact = (a.astype(float) @ b.astype(float)).astype(np.int64)
                assert_same(tm.matmul(a, b, dtype=np.int32), exact)
                assert_same(tm.matmul(a, b), exact, np.result_type(a, b))


@pytest.mark.parametrize("shape", [(64, 256, 64), (4, 256, 300), (300, 256, 4), (200, 16, 200)])
@pytest.mark.parametrize("powers", [(-130, 100), (100, -130), (-130, 10), (10, -130), (-66, -66)])
def test_bfloat16_keeps_subnormal_factors_and_sums(shape, powers):
    """Only the last element of the result has them."""
    m, k, n = shape
    a, b = np.ones((m, k), BFLOAT16), np.ones((n, k), BFLOAT16).T
    a[-1], b[:, -1] = 2.0 ** powers[0], 2.0 ** powers[1]
    exact = a.astype(float) @ b.astype(float)
    for found in [
        tm.matmul(a, b),
        tm.matmul(a, b, dtype=np.float32),
        tm.matmul(a, b, np.zeros((m, n), BFLOAT16), beta=1),
        tm.matmul(a.repeat(2, 1)[:, ::2], b[:, ::-1])[:, ::-1],
        tm.grouped_matmul([a, a], [b, b])[1],
        tm.grouped_matmul(a, np.stack([b, b]), [1, m]),
    ]:
        assert np.array_equal(found.astype(float), exact)


@pytest.mark.parametrize("dtype", "fd")
def test_real_times_complex_takes_real_kernels(rng, dtype):
    a, b = inexact(rng, (200, 300), dtype), inexact(rng, (300, 100), dtype.upper())
    b[0, 0] = np.inf
    assert f", {a.dtype.name})" in repr(tm.plan("ij,jk", a, b))
    for product in tm.matmul(a, b), tm.matmul(b.T, a.T).T:
        tolerance = 3000 * np.finfo(dtype).eps
        np.testing.assert_allclose(product.real, a @ b.real, atol=tolerance)
        np.testing.assert_allclose(product.imag, a @ b.imag, atol=tolerance)
