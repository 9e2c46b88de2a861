"""`convolve` and `correlate`, and the window source beneath every convolution."""

import fuzz
import numpy as np
import pytest
from exact import Draw, shaped
from fuzz import convolution
from numpy.testing import assert_array_equal

import tilemul as tm
from tilemul import _native

SIZES = [(300, 100), (20_000, 50), (1_000_000, 8)]


@pytest.mark.kernels
@pytest.mark.parametrize("kind", [convolution.any_plan, convolution.same_bits])
@pytest.mark.parametrize(("budget", "count"), SIZES)
def test_random_plans_between_guard_pages(kind, budget, count):
    for seed in range(count):
        fuzz.check(kind, Draw(seed, budget, guarded=True))


@pytest.mark.parametrize(("budget", "count"), SIZES)
def test_against_numpy_and_scipy(budget, count):
    for seed in range(count):
        fuzz.check(convolution.functions, Draw(seed, budget, guarded=True))


def test_the_default_modes_are_numpys():
    assert tm.convolve([1, 2, 3], [0, 1, 0.5]).tolist() == [0, 1, 2.5, 4, 1.5]
    assert tm.correlate([1, 2, 3], [0, 1, 0.5]).tolist() == [3.5]
    assert tm.convolve(2, 3).tolist() == [6]


def test_an_infinite_tap_does_not_meet_the_padding():
    assert_array_equal(tm.convolve([1.0, 2, 3], [np.inf, 1]), [np.inf, np.inf, np.inf, 3])


@pytest.mark.parametrize("dtype", [bool, object, np.longdouble])
def test_types_without_kernels(dtype):
    a, v = np.array([1, 0, 0, 3, 0], dtype), np.array([2, 1], dtype)
    for name in "convolve", "correlate":
        result, expected = getattr(tm, name)(a, v, "full"), getattr(np, name)(a, v, "full")
        assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())


def test_integers_are_exact():
    a, v = np.random.default_rng(0).integers(-(2**63), 2**63, (2, 300))
    assert_array_equal(tm.convolve(a, v[:40]), np.convolve(a, v[:40]))


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (([], [1]), ValueError, "a cannot be empty"),
        (([1], []), ValueError, "v cannot be empty"),
        (([[1]], [1]), ValueError, "v needs as many axes"),
        (([1], [1], "most"), ValueError, "mode must be"),
        ((np.ones((2, 3)), np.ones((3, 2)), "valid"), ValueError, "at least as large"),
        ((np.ones((2,) * 7), np.ones((2,) * 7), "full"), ValueError, "at most 6 axes"),
        ((["a"], [1]), TypeError, "no product"),
        ((np.ma.masked_equal([1, 2], 2), [1]), TypeError, "mask"),
    ],
)
def test_refusals(arguments, error, words):
    for function in tm.convolve, tm.correlate:
        with pytest.raises(error, match=words):
            function(*arguments)


@pytest.mark.parametrize(
    ("x", "w", "stride", "dilation"),
    [
        ((64, 64, 512, 512), (64, 64, 3, 3), 1, 1),
        ((1, 4096, 64, 64), (4096, 4096, 3, 3), 2, 1),
        ((2, 32, 400, 400, 400), (32, 1, 7, 7, 7), 1, 9),
        ((1, 1, 10**9), (1, 1, 10**6 + 1), 1, 1),
        ((1, 1, 10**4, 10**4), (3, 1, 999, 999), 1, 1),
    ],
)
def test_scratch_is_within_the_bound_for_every_plan(x, w, stride, dilation):
    rank = len(x) - 2
    padding = [dilation * (k // 2) for k in w[2:]]
    y = x[0], w[0], *[-(-n // stride) for n in x[2:]]
    arrays = [shaped(shape, "d") for shape in (x, w, y)]
    options = np.dtype("d"), [stride] * rank, padding, [dilation] * rank, x[1] // w[1]
    for result in _native.ConvolutionResult:
        for candidate in range(12):
            call = _native.plan_convolution(*arrays, *options, result=result, candidate=candidate)
            assert call.scratch_bytes <= tm.config()["max_scratch_bytes_per_thread"]
            assert call.workspace_bytes == 0
