"""NumPy's and SciPy's filters under `accelerate`."""

import os

import fuzz
import numpy as np
import pytest
from exact import Draw
from fuzz import convolution
from fuzz.accelerated import at_any_size
from installed_tests import ACCELERATED, failures
from numpy.testing import assert_allclose, assert_array_equal
from profiles import calls_by_decision
from scipy import ndimage, signal

import tilemul as tm
from tilemul._accelerate import _filters

TRACE = np.random.default_rng(0).standard_normal(400_000)
IMAGE, KERNEL = TRACE[:90_000].reshape(300, 300), TRACE[:25].reshape(5, 5)
CALLS = {
    "convolve": (lambda: np.convolve(TRACE, TRACE[:50], "same"), 1),
    "correlate": (lambda: np.correlate(TRACE[:50], TRACE), 1),
    "signal.correlate": (lambda: signal.convolve(IMAGE, KERNEL, "same", "direct"), 1),
    "signal.convolve2d": (lambda: signal.correlate2d(IMAGE, KERNEL, "same", "symm"), 1),
    "ndimage.correlate": (lambda: ndimage.convolve(IMAGE.astype("f"), KERNEL), 1),
    "ndimage.correlate1d": (lambda: ndimage.gaussian_filter(IMAGE, 2), 2),
}


@pytest.mark.parametrize(("budget", "count"), [(300, 300), (20_000, 100)])
def test_random_calls_give_what_their_library_does(budget, count):
    for seed in range(count):
        fuzz.check(convolution.stand_ins, Draw(seed, budget, guarded=True))


@pytest.mark.parametrize("name", CALLS)
def test_large_calls_run_on_tilemul(name):
    call, count = CALLS[name]
    with tm.accelerate() as handle:
        result = call()
    assert calls_by_decision(handle) == {"tilemul": count}
    assert f"tilemul  {name} " in handle.report()
    assert_allclose(result, call(), rtol=1e-6, atol=1e-12)
    assert result.dtype == call().dtype


def with_nan(image):
    return np.where(image > 3, np.nan, image)


@pytest.mark.parametrize(
    ("call", "decision"),
    [
        (lambda: np.convolve(TRACE[:99], TRACE[:9]), "small"),
        (lambda: np.correlate(TRACE, TRACE), "small"),
        (lambda: np.convolve(TRACE, [np.inf] * 20), "range"),
        (lambda: np.correlate(np.ma.array(TRACE), TRACE[:20]), "foreign"),
        (lambda: ndimage.gaussian_filter1d((IMAGE * 9 + 99).astype("B"), 2), "type"),
        (lambda: ndimage.correlate(with_nan(IMAGE), np.tril(KERNEL)), "range"),
        (lambda: ndimage.correlate(IMAGE, np.eye(12)), "no_gain"),
        (lambda: ndimage.correlate1d(x := IMAGE.copy(), KERNEL[0], output=x.T), "overlap"),
    ],
)
def test_what_is_left_alone_keeps_its_bits(call, decision):
    with tm.accelerate() as handle:
        result = call()
    assert calls_by_decision(handle) == {decision: 1}
    assert_array_equal(result, call(), strict=True)


def test_weights_that_scipy_takes_for_zeros_or_for_even():
    tiny = KERNEL * 1e-17
    calls = [
        lambda: ndimage.correlate(IMAGE * 1e20, np.where(KERNEL > 0, KERNEL, tiny)),
        lambda: ndimage.correlate1d(IMAGE * 1e20, tiny[0]),
    ]
    for call in calls:
        with at_any_size() as handle:
            result = call()
        assert calls_by_decision(handle) == {"tilemul": 1}
        assert_allclose(result, call(), rtol=0, atol=1e-14 * abs(result).max())


@pytest.mark.filterwarnings("error")
def test_our_own_checks_raise_no_warning():
    with np.errstate(all="raise"), at_any_size() as handle:
        for fill in np.float16(2), np.int8(-128):
            ndimage.correlate(IMAGE, KERNEL, mode="constant", cval=fill)
        ndimage.correlate1d(IMAGE, [5e-324, 1, 3e-310])
    assert calls_by_decision(handle) == {"tilemul": 3}


def test_a_function_that_does_not_fit_is_left_alone(monkeypatch):
    module = pytest.importorskip("scipy.signal._sigtools")
    theirs = module._convolve2d
    monkeypatch.setattr(module, "_convolve2d", replaced := lambda *xs: theirs(*xs))
    with tm.accelerate() as handle:
        assert module._convolve2d is replaced
    assert "signal.convolve2d is left alone" in handle.report()
    monkeypatch.undo()
    tm.accelerate().undo()
    assert not _filters.remarks


def test_their_own_tests_pass_with_the_engine_forced_on(tmp_path):
    """`make scipy-suite` takes all of both modules' tests."""
    if os.environ.get("ALL_SCIPY_TESTS"):
        modules, options = ["scipy.ndimage", "scipy.signal"], ()
    else:
        core = "_core" if np.__version__ >= "2" else "core"
        modules = ["scipy.ndimage.tests.test_filters", "scipy.signal.tests.test_signaltools"]
        modules.append(f"numpy.{core}.tests.test_numeric")
        names = "correlate or convolve or gauss or sobel or prewitt or laplace"
        options = (
            "-k",
            f"({names}) and not (fft or OAConvolve or many_sizes or consistency or lags)",
        )
    failed, printout = failures(tmp_path, modules, ACCELERATED, 300, *options)
    assert not failed, printout
