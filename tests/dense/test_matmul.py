"""matmul's values, shapes and arguments, against NumPy."""

import itertools

import numpy as np
import pytest
from exact import (
    DTYPES,
    Draw,
    assert_same,
    assert_surroundings_untouched,
    guarded_copy,
    small_integers,
    wide,
)
from numpy.lib.stride_tricks import as_strided, sliding_window_view

import tilemul as tm

pytestmark = pytest.mark.kernels

# One of each kind of product: dot, both matrix-vector forms, outer, small, skinny, long, stacked.
KINDS = [
    ((70,), (70,)),
    ((33, 70), (70,)),
    ((70,), (70, 33)),
    ((40, 1), (1, 50)),
    ((4, 4), (4, 4)),
    ((17, 9), (9, 13)),
    ((3, 300), (300, 200)),
    ((5, 9000), (9000, 7)),
    ((130, 300), (300, 70)),
    ((100, 3, 3), (100, 3, 3)),
    ((50, 1, 8), (50, 8, 1)),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_kind_of_product_in_each_type(dtype):
    for shapes in KINDS:
        a, b = small_integers(*shapes, dtype=dtype)
        for left, right in (a, b), (np.asfortranarray(a), b), (a, np.asfortranarray(b)):
            assert_same(tm.matmul(left, right), wide(a) @ wide(b), dtype)


@pytest.mark.parametrize("dtype", "fdFDei")
@pytest.mark.parametrize("at_end", [False, True])
def test_edge_tiles_stay_off_guard_pages(dtype, at_end):
    draw = Draw(0)
    for m, n in itertools.product([1, 2, 3, 5, 7, 13], [*range(1, 19), 23, 31, 33, 47, 65]):
        k = draw.choice([1, 2, 3, 7, 9, 17, 35])
        a, b = draw.values((m, k), dtype), draw.values((k, n), dtype)
        for order in "CF":
            out = guarded_copy(np.ones((m, n), dtype), at_end)
            tm.matmul(guarded_copy(a, at_end), guarded_copy(b, at_end, order), out, beta=1)
            assert_same(out, wide(a) @ wide(b) + 1)


@pytest.mark.parametrize(
    "shapes",
    [
        *KINDS[:3],
        ((2, 3, 4), (4,)),
        ((4,), (2, 4, 3)),
        ((5, 1, 2, 3), (4, 3, 6)),
        ((1,) * 20 + (2, 3), (2,) * 6 + (3, 2)),
        ((0, 4), (4, 5)),
        ((3, 4), (4, 0)),
        ((3, 0), (0, 5)),
        ((0,), (0,)),
        ((0, 2, 3), (1, 3, 4)),
    ],
    ids=str,
)
def test_shapes_and_orders_are_numpys(shapes):
    a, b = small_integers(*shapes)
    actual, expected = tm.matmul(a, b), np.matmul(a, b)
    assert type(actual) is type(expected) and actual.flags.c_contiguous
    assert_same(actual, expected)
    for order, layout in itertools.product("CFA", [np.ascontiguousarray, np.asfortranarray]):
        actual = tm.matmul(layout(a), layout(b), order=order)
        expected = np.matmul(layout(a), layout(b), order=order)
        assert_same(actual, expected)
        assert actual.flags.c_contiguous == expected.flags.c_contiguous
        assert actual.flags.f_contiguous == expected.flags.f_contiguous


@pytest.mark.parametrize("shapes", KINDS, ids=str)
@pytest.mark.parametrize("dtype", "fdDe")
def test_zero_times_infinity_is_nan(shapes, dtype):
    zeros, infinities = np.zeros(shapes[0], dtype), np.full(shapes[1], np.inf, dtype)
    assert np.isnan(tm.matmul(zeros, infinities)).all()
    assert np.isnan(tm.matmul(np.zeros(1, dtype), np.full((1, 3), np.inf, dtype))).all()


@pytest.mark.parametrize("shapes", KINDS, ids=str)
def test_infinity_stays_in_its_row(shapes):
    a, b = (np.ones(shape, np.float32) for shape in shapes)
    a.flat[-1] = np.inf
    assert_same(tm.matmul(a, b), np.einsum(subscripts_for(a, b), a, b))


def subscripts_for(a, b):
    row, column = "i" * (a.ndim > 1), "k" * (b.ndim > 1)
    return f"...{row}j,...j{column}->...{row}{column}"


@pytest.mark.parametrize("shapes", KINDS, ids=str)
@pytest.mark.parametrize("dtype", "fdFD")
def test_rounding_error_is_within_the_usual_bound(rng, shapes, dtype):
    a, b = (rng.standard_normal((*shape, 2)).view(complex)[..., 0] for shape in shapes)
    a, b = (x.astype(dtype) if dtype in "FD" else x.real.astype(dtype) for x in (a, b))
    error = abs(tm.matmul(a, b) - wide(a) @ wide(b))
    assert (error <= (a.shape[-1] + 2) * np.finfo(dtype).eps * (abs(a) @ abs(b))).all()


@pytest.mark.parametrize("order", "CF")
def test_a_long_float32_sum_errs_no_more_than_one_of_384_terms(rng, order):
    def error(terms):
        a, b = rng.standard_normal((96, terms), "f"), rng.standard_normal((terms, 96), "f")
        exact, b = wide(a) @ wide(b), np.asarray(b, order=order)
        plans = [tm.plan("ik,kj->ij", a, b, candidate=i) for i in range(4)]
        return max(np.linalg.norm(plan(a, b) - exact) for plan in plans) / np.linalg.norm(exact)

    one_chain = 0.15 * np.finfo("f").eps * 384**0.5  # the expected error, added term by term
    assert max(map(error, [1024, 2000])) < 1.15 * one_chain


def test_integers_are_exact_and_wrap():
    big = np.full((1, 3), 2**30 + 1, np.int64)
    assert tm.matmul(big, big.T).item() == 3 * (2**30 + 1) ** 2
    hundreds = np.full((2, 64), 100, np.int8)
    assert_same(tm.matmul(hundreds, hundreds.T, dtype=np.int32), np.full((2, 2), 640000), "i4")
    assert_same(tm.matmul(hundreds, hundreds.T), np.zeros((2, 2)), "i1")
    for dtype in "bBhHiIlL":
        a, b = (Draw(0).values(shape, dtype, full_range=True) for shape in [(19, 70), (70, 37)])
        assert_same(tm.matmul(a, b), a @ b, dtype)


@pytest.mark.parametrize("side", [5, 300])
def test_out_may_overlap_an_operand(side):
    a, b = small_integers((side, side), (side, side))
    expected = a.T @ b
    assert tm.matmul(a.T, b, out=a) is a
    assert_same(a, expected)
    expected = b[1:] @ b + 2 * b[:-1]
    assert_same(tm.matmul(b[1:], b, out=b[:-1], beta=2), expected)


@pytest.mark.parametrize("shapes", KINDS, ids=str)
def test_out_at_any_strides_leaves_its_neighbours_alone(shapes):
    a, b = small_integers(*shapes)
    expected = a @ b
    buffer = np.full([2 * size + 3 for size in expected.shape], 7.0)
    out = buffer[(*[slice(-3, 0, -2)] * expected.ndim, ...)]
    assert_same(tm.matmul(a, b, out), expected)
    out[...] = 7
    assert (buffer == 7).all()
    for seed in range(5):
        out = Draw(seed).empty(expected.shape, np.float64)
        assert_same(tm.matmul(a, b, out), expected)
        assert_surroundings_untouched(out)


@pytest.mark.parametrize("shapes", [*KINDS, ((3, 0), (0, 5))], ids=str)
@pytest.mark.parametrize("dtype", "fDe")
def test_alpha_and_beta(shapes, dtype):
    a, b = small_integers(*shapes, dtype=dtype)
    product = wide(a) @ wide(b)
    out = np.full(product.shape, np.nan, dtype)
    assert_same(tm.matmul(a, b, out, alpha=-2), -2 * product)  # the NaN is never read
    out[...] = 3
    assert_same(tm.matmul(a, b, out, alpha=0.5, beta=-1), 0.5 * product - 3)


def unaligned(x):
    copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def as_field(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


ODD_OPERANDS = {
    "read-only": lambda x: np.frombuffer(x.tobytes()).reshape(x.shape),
    "unaligned": unaligned,
    "big-endian": lambda x: x.astype(">f8"),
    "real part": lambda x: (x + 1j).real,
    "field of records": as_field,
    "diagonal": lambda x: np.multiply.outer(x, np.ones(len(x))).diagonal(0, 1, 2),
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "windows": lambda x: sliding_window_view(x.ravel(), len(x))[: len(x)],
    "reversed": lambda x: x[::-1, ::-1],
    "list": lambda x: x.tolist(),
    "memoryview": memoryview,
    "subclass": lambda x: x.view(np.recarray),
}


@pytest.mark.parametrize("make", ODD_OPERANDS.values(), ids=ODD_OPERANDS)
@pytest.mark.parametrize("side", [3, 70])
def test_odd_operands(make, side):
    a, b = small_integers((side, side), (side, side))
    odd = make(a)
    assert_same(tm.matmul(odd, b), np.array(odd) @ b, np.float64)
    assert_same(tm.matmul(b, odd), b @ np.array(odd), np.float64)
    assert_same(tm.einsum("ij,,ji", odd, 2, b), 2 * np.trace(np.array(odd) @ b))


def test_forms_of_out():
    a, b = small_integers((3, 4), (4, 5))
    out = np.empty((2, 3, 5))
    assert tm.matmul(a, b, (out,)) is out
    assert_same(out, np.stack([a @ b] * 2))
    assert_same(tm.matmul(a, b, out=(None,)), a @ b)
    scalar = np.empty(())
    assert tm.matmul(a[0], a[0], scalar) is scalar and scalar == a[0] @ a[0]


def test_strides_past_31_bits():
    step = 2**31 + 64
    memory = np.zeros(2 * step + 4096, np.uint8).view(np.float32)  # only a few pages are touched
    a = as_strided(memory, (3, 40), (step, 4))
    out = as_strided(memory[512:], (3, 50), (step, 4))
    a[...], b = small_integers((3, 40), (40, 50), dtype=np.float32)
    assert_same(tm.matmul(a, b, out), a.copy() @ b)
    assert_same(tm.matmul(a.T, out), a.T.copy() @ out.copy())
