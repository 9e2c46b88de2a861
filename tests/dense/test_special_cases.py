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


def test_a_float32_result_keeps_the_subnormals_of_bfloat16():
    a, b = np.full((64, 256), 2.0**-130, BFLOAT16), np.full((256, 64), 2.0**100, BFLOAT16)
    assert (tm.matmul(a, b, dtype=np.float32) == 2.0**-22).all()
    assert (tm.matmul(a, b, np.empty((64, 64), np.float32)) == 2.0**-22).all()
    instruction = {"vdpbf16ps", "bfdot"} & set(tm.plan("ij,jk", a, b).candidates[0].split())
    assert (tm.matmul(a, b).astype(float) == (0 if instruction else 2.0**-22)).all()


@pytest.mark.parametrize("dtype", "fd")
def test_real_times_complex_takes_real_kernels(rng, dtype):
    a, b = inexact(rng, (200, 300), dtype), inexact(rng, (300, 100), dtype.upper())
    b[0, 0] = np.inf
    assert f", {a.dtype.name})" in repr(tm.plan("ij,jk", a, b))
    for product in tm.matmul(a, b), tm.matmul(b.T, a.T).T:
        tolerance = 3000 * np.finfo(dtype).eps
        np.testing.assert_allclose(product.real, a @ b.real, atol=tolerance)
        np.testing.assert_allclose(product.imag, a @ b.imag, atol=tolerance)
