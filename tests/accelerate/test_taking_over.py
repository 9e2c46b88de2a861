"""Which calls of NumPy's tilemul takes, and that the program cannot tell."""

import inspect
import operator
import pickle
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import fuzz
import numpy as np
import pytest
from exact import BFLOAT16, DTYPES, Draw, assert_same, bits, small_integers
from fuzz.accelerated import against_numpy, at_any_size
from numpy import dot as dot_bound_earlier
from profiles import calls_by_decision, calls_on_tilemul
from python_calls import python_calls

import tilemul as tm
from tilemul._accelerate._products import NAMES, NumpyCall

A, B, STACK = small_integers((100, 100), (100, 100), (100, 100, 110))
CALLS = {
    "@": lambda: A @ B,
    "@ of small squares": lambda: A[:9, :9] @ B[:9, :9],
    "@ of tiny sides": lambda: A[:3, :4] @ B[0, :4],
    "operator": lambda: operator.matmul(A, B),
    "matmul": lambda: np.matmul(A, B),
    "matmul into out": lambda: np.matmul(A, B, out=np.empty((100, 100))),
    "dot": lambda: np.dot(A, B),
    "dot, bound earlier": lambda: dot_bound_earlier(A, B),
    "dot, the method": lambda: A.dot(B),
    "multi_dot": lambda: np.linalg.multi_dot([A, B]),
    "inner": lambda: np.inner(A, B),
    "vdot": lambda: np.vdot(*[STACK.astype("f")] * 2),
    "tensordot": lambda: np.tensordot(STACK, B, axes=[[1], [0]]),
    "einsum": lambda: np.einsum("ij,kj", A, B),
    "einsum, interleaved": lambda: np.einsum(A, [0, 1], B, [2, 1]),
    "einsum of one": lambda: np.einsum("ijk->j", STACK),
    "einsum of three": lambda: np.einsum("ij,jk,kl", A[:30], B[:, :30], A[:30, :30]),
    "einsum to a number": lambda: np.einsum("ij,ji", A, B, optimize=True),
    "vecdot": lambda: np.vecdot(STACK, STACK),
    "matvec": lambda: np.matvec(STACK[:, :, :100].reshape(-1, 5, 5), A[0, :5]),
    "vecmat": lambda: np.vecmat(A[0, :5], STACK.reshape(-1, 5, 5)),
}


@pytest.mark.parametrize("way", [x for x in CALLS if x not in NAMES or hasattr(np, x)])
def test_every_way_to_a_product_is_reached(way):
    expected = CALLS[way]()
    with tm.accelerate() as handle:
        result = CALLS[way]()
    assert calls_by_decision(handle) == {"tilemul": 1}
    assert type(result) is type(expected)
    assert_same(result, expected, expected.dtype)


@pytest.mark.parametrize(("axes", "taken"), [(([1, 2], [0, 1]), 1), (([1, 2], [1, 0]), 0)])
def test_a_small_tensordot_is_taken_only_as_a_plain_matrix_product(axes, taken):
    cube = STACK[:4, :4, :4].copy()
    with tm.accelerate() as handle:
        np.tensordot(cube, cube, axes)
    assert calls_on_tilemul(handle) == taken


def test_each_step_of_a_path_is_a_call():
    with tm.accelerate() as handle:
        result = np.einsum("ij,jk,kl", A, B, A, optimize=["einsum_path", (1, 2), (0, 1)])
    assert calls_by_decision(handle) == {"tilemul": 2}
    assert_same(result, A @ B @ A)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_with_a_kernel_is_reached(dtype):
    a, b = abs(A).astype(dtype), abs(B).astype(dtype)
    expected = a @ b
    with tm.accelerate() as handle:
        assert_same(a @ b, expected, expected.dtype)
    assert calls_on_tilemul(handle) == 1


@pytest.mark.parametrize(("budget", "count"), [(300, 600), (20_000, 150)])
def test_random_calls_give_what_numpy_gives(budget, count):
    with tm.accelerate():
        for seed in range(count):
            fuzz.check(against_numpy, Draw(seed, budget))


class Tagged(np.ndarray):
    pass


class Duck:
    def __array_function__(self, function, *_):
        return np.array(function is np.dot)

    def __array_ufunc__(self, ufunc, *_, **__):
        return np.array(ufunc is np.matmul)


def in_place():
    a = A.copy()
    return np.matmul(a, B, out=a)


LEFT_TO_NUMPY = [
    ("small", lambda: A[:9, :8] @ B[:8, :7]),
    ("small", lambda: np.einsum("ij,jk,kl", A[:9, :9], B[:9, :9], A[:9, :9])),
    ("no_gain", lambda: np.dot(*[(STACK + 1j).ravel().real] * 2)),
    ("no_gain", lambda: (A[0] + 1j) @ (STACK + 1j).reshape(100, -1)),
    ("no_gain", lambda: np.einsum("ijk->", STACK)),
    (
        "range",
        lambda: np.einsum("ij,jk,kl", A[:9] * 2.0**1000, B * 2.0**-1000, A[:, :9] * 2.0**20),
    ),
    ("view", lambda: np.einsum("ijk->kji", STACK)),
    ("foreign", lambda: A.view(Tagged) @ B),
    ("foreign", lambda: np.dot(np.ma.masked_less(A, 0), B)),
    ("foreign", lambda: np.dot(A.tolist(), B)),
    ("foreign", lambda: np.dot(A, 2)),
    ("foreign", lambda: np.dot(Duck(), B)),
    ("foreign", lambda: A @ Duck()),
    ("type", lambda: A[:20].astype(object) @ B[:, :20]),
    ("type", lambda: (A > 0) @ (B > 0)),
    ("type", lambda: A.astype(np.longdouble) @ B),
    ("arguments", lambda: np.matmul(A, B, axes=[(1, 0), (0, 1), (1, 0)])),
    ("overlap", in_place),
]


@pytest.mark.parametrize(("reason", "call"), LEFT_TO_NUMPY)
def test_what_is_left_to_numpy_has_its_reason(reason, call):
    expected = call()
    with tm.accelerate() as handle:
        result = call()
    assert calls_by_decision(handle) == {reason: 1}
    assert type(result) is type(expected)
    assert_same(result, expected, expected.dtype)


def test_a_call_goes_the_same_way_whether_or_not_it_is_sampled():
    a, b = np.random.default_rng(0).random((2, 40, 40))
    with tm.accelerate():
        for call in lambda: a @ b, lambda: a[:30] @ b, lambda: a.dot(b):
            assert len({call().tobytes() for _ in range(2000)}) == 1


def test_small_calls_and_repeats_run_next_to_no_python():
    calls_with_python = 0
    tm._native.forget_calls()
    spy = mock.patch.object(NumpyCall, "plan", autospec=True, side_effect=NumpyCall.plan)
    with tm.accelerate(), spy as plan:
        for _ in range(20_000):
            A[:2] @ B[0]
        A @ B
        assert plan.called
        plan.reset_mock()
        for size in [*range(1, 31)] * 30:
            with python_calls() as calls:
                A[:size, :size] @ B[:size, : size + 5]
            calls_with_python += bool(calls)
        A @ B
    assert calls_with_python < 90  # those that the profile samples
    assert not plan.called


@pytest.mark.parametrize(
    "call",
    [
        lambda: A @ STACK.T[:, :99],
        lambda: np.matmul(A, B, out=np.empty((100, 100), int)),
        lambda: np.matmul(A, B, out=np.broadcast_to(B, B.shape)),
        lambda: np.matmul(A, B, colour="red"),
        lambda: np.dot(A, B, out=np.empty((100, 100)).T),
        lambda: np.dot(A, B, np.empty((100, 100)), out=None),
        lambda: np.inner(A, B, out=None),
        lambda: np.tensordot(A, B, axes=3),
        lambda: np.tensordot(A, B, axes=([0, 0], [0, 1])),
        lambda: np.tensordot(A, B, axes=1.0),
        lambda: np.einsum("...i,ij->j", STACK[..., :100], B),
        lambda: np.einsum("ij,j\N{GREEK SMALL LETTER ALPHA}", A, B),
        lambda: np.einsum("ij,j1", A, B),
        lambda: np.einsum("i..j....k,[{", STACK, B),
        lambda: np.einsum("ij,jk", A, B, B),
        lambda: np.einsum("ij,jk,kl", A, B, A, optimize="dp"),
        lambda: np.einsum("ij,jk", A, B, alpha=2),
    ],
)
def test_exceptions_are_numpys_own(call):
    with pytest.raises((ValueError, TypeError, IndexError, KeyError)) as expected:
        call()
    with tm.accelerate(), pytest.raises(expected.type) as raised:
        call()
    assert (raised.type, str(raised.value)) == (expected.type, str(expected.value))
    assert type(raised.value.__context__) is type(expected.value.__context__)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", "fdFD")
def test_finite_products_neither_warn_nor_run_twice(rng, dtype):
    with at_any_size() as handle, np.errstate(all="raise"):
        for m, k, n in rng.integers(1, 150, (40, 3)):
            around = np.full((m + 2, k + 40), np.inf, dtype)
            a = around[1:-1, 20:-20]
            a[...] = rng.standard_normal((m, k))
            a @ rng.standard_normal((k, n)).astype(dtype)
    assert calls_by_decision(handle) == {"tilemul": 40}


@pytest.mark.parametrize(("kind", "value"), [("over", 1e200), ("under", 1e-200)])
def test_floating_point_errors_are_raised_as_numpy_is_told_to(kind, value):
    a = np.ones((4000, 8, 8))
    a[-1] = value  # on the last thread's share
    with tm.accelerate() as handle:
        with np.errstate(**{kind: "raise"}), pytest.raises(FloatingPointError, match=kind):
            a @ a
        with np.errstate(all="ignore"):
            a @ a
    assert calls_on_tilemul(handle) == (kind == "under")


def test_an_infinity_or_nan_in_an_operand_brings_no_warning_of_ours():
    a, b = abs(A[:97, :99]) + 1, abs(B[:99, :93]) + 1
    a[3, 5], a[9, 9] = np.inf, np.nan
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected, count = a @ b, len(caught)
        with tm.accelerate():
            np.testing.assert_array_equal(a @ b, expected)
    assert len(caught) <= 2 * count


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize(
    "shape", [(5000, 9), (3000, 37), (700, 101), (100, 333), (50_000, 3), (400, 300)]
)
def test_a_matrix_times_its_transpose_stays_symmetric(rng, dtype, shape):
    a = rng.standard_normal(shape).astype(dtype)
    with at_any_size() as handle:
        for x in a, np.asfortranarray(a):
            gram = x.T @ x
            assert_same(gram, gram.T)
    assert calls_on_tilemul(handle) == 2


def test_a_repeat_gives_the_same_bits(rng):
    a, b = rng.standard_normal((2, 70, 70))
    with tm.accelerate():
        assert len({bits(a @ b) for _ in range(300)}) == 1


def test_bfloat16_keeps_the_type_that_numpy_gives():
    a = A.astype(BFLOAT16)
    expected = (a @ a).dtype, np.dot(a, a).dtype
    with tm.accelerate():
        assert ((a @ a).dtype, np.dot(a, a).dtype) == expected


def test_the_functions_are_the_same_objects():
    functions = [getattr(np, name) for name in NAMES if hasattr(np, name)]
    signature = inspect.signature(np.einsum)
    with tm.accelerate():
        assert [getattr(np, function.__name__) for function in functions] == functions
        assert pickle.loads(pickle.dumps(functions)) == functions
        assert inspect.signature(np.einsum) == signature


def test_a_function_that_something_else_has_replaced_is_left_alone():
    with mock.patch("numpy.einsum", tm.einsum), pytest.warns(UserWarning, match="numpy.einsum"):
        handle = tm.accelerate()
    with handle:
        assert_same(A @ B, np.einsum("ij,jk", A, B))
    assert calls_on_tilemul(handle) == 1


def test_the_report_has_the_share_and_the_heaviest_shapes():
    with tm.accelerate() as handle:
        for _ in range(3):
            np.einsum("ijk,jl->lik", STACK, A)
        A[:2, :3] @ B[:3, :5].astype("f")
    report = handle.report()
    share = re.match(r"Products took [\d.]+ s of [\d.]+ s \((\d+)%\)", report)[1]
    assert 0 <= int(share) <= 100
    assert " 3  tilemul  einsum ijk,jl->lik 100x100x110, 100x100 float64\n" in report
    assert " 1  NumPy    matmul 2x3, 3x5 float64 float32" in report.partition(" einsum ")[2]
    assert handle.report() == report


def test_the_report_estimates_many_calls_within_bounded_memory():
    rows = np.ones((60_000, 1))
    with tm.accelerate() as handle:
        for count in range(1, 60_001):
            np.dot(rows[count % 4000 :: 20], rows[:1, : count % 2])
    assert sum(calls_by_decision(handle).values()) == pytest.approx(60_000, rel=0.05)
    assert len(handle._profile.products) <= 4096
    assert handle.report().startswith("Products took about ")
    assert re.search(r"~[\d.]+ +~[\d,]+  NumPy: too small to gain", handle.report())


@pytest.mark.threads
def test_the_report_counts_time_once_where_threads_overlap():
    a = np.ones((500, 500))
    with tm.accelerate() as handle, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (a @ a)[0, 0], range(40)))
    report = handle.report()
    busy, elapsed = map(float, re.match(r"Products took ([\d.]+) s of ([\d.]+) s", report).groups())
    (summed,) = re.findall(r"([\d.]+) +40  tilemul\n", report)
    assert busy <= elapsed
    assert busy < float(summed)
    assert "Not seen: LAPACK" in report
