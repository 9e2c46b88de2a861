"""Where the engine by itself would differ from NumPy: layouts, extreme magnitudes and signals."""

import signal
import sys
import threading
import time

import fuzz
import numpy as np
import pytest
from exact import Draw, small_integers
from fuzz.accelerated import at_any_size
from fuzz.programs import against_plain_numpy
from isolated import isolated
from profiles import calls_by_decision, calls_on_tilemul
from systems import press_ctrl_c

import tilemul as tm
from tilemul._accelerate import _products

A, B, STACK = small_integers((9, 10), (10, 11), (5, 6, 7, 7))


@pytest.mark.parametrize(("budget", "count"), [(300, 300), (20_000, 60), (2_000_000, 15)])
def test_random_programs_run_as_in_numpy(budget, count):
    for seed in range(count):
        fuzz.check(against_plain_numpy, Draw(seed, budget))


@pytest.mark.parametrize(
    "call",
    [
        lambda: np.einsum("ij,jk->ki", A, B),
        lambda: np.einsum("ij,jk->ik", A, B, optimize=True),
        lambda: np.einsum("abij,abjk->kbai", STACK, STACK),
        lambda: np.einsum("abij,abjk,abkl->bali", STACK, STACK, STACK),
        lambda: np.einsum("abij,abjk,abkl->bali", STACK, STACK, STACK, optimize=True),
        lambda: np.einsum("abij->jai", STACK),
        lambda: STACK.swapaxes(0, 1) @ STACK[0, 0],
    ],
)
def test_a_result_has_numpys_layout(call):
    expected = call()
    with at_any_size() as handle:
        result = call()
    assert set(calls_by_decision(handle)) == {"tilemul"}
    assert result.strides == expected.strides
    assert np.array_equal(result, expected)


@pytest.mark.parametrize("optimize", [False, True])
def test_order_a_of_a_diagonal_is_numpys(optimize):
    x = np.ones((3, 3, 4, 5), order="F")
    expected = np.einsum("iijk->jk", x, order="A", optimize=optimize)
    with at_any_size():
        assert np.einsum("iijk->jk", x, order="A", optimize=optimize).strides == expected.strides


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("dtype", "fdF")
@pytest.mark.parametrize(
    "shares", [(-0.8, 0.65, 0.65), (0.8, -0.65, -0.65), (0.65, 0.65, -0.8), (-0.65, -0.65, 0.8)]
)
def test_three_factors_overflow_and_underflow_as_in_numpy(shares, dtype, optimize):
    a, b, c = (np.full((20, 20), 2.0 ** int(x * np.finfo(dtype).maxexp), dtype) for x in shares)
    with np.errstate(all="ignore"):
        expected = np.einsum("ij,jk,k->i", a, b, c[0], optimize=optimize)
        with at_any_size():
            result = np.einsum("ij,jk,k->i", a, b, c[0], optimize=optimize)
    np.testing.assert_array_equal(result, expected)


def test_an_underflow_that_cannot_matter_keeps_an_einsum_on_the_engine():
    weights = np.exp(-np.linspace(0, 80, 400, dtype="f")).reshape(20, 20).T
    expected = np.einsum("ij,kj,kl->il", weights, weights, np.ones_like(weights))
    with at_any_size() as handle:
        result = np.einsum("ij,kj,kl->il", weights, weights, np.ones_like(weights))
    assert calls_on_tilemul(handle) == 1
    np.testing.assert_allclose(result, expected, 1e-5)


def test_a_sum_within_one_operand_meets_an_infinity_term_by_term():
    with at_any_size():
        result = np.einsum("ji,k->ik", np.eye(30), np.full(30, np.inf))
    assert np.isnan(result).all()


def test_a_real_operand_of_a_complex_product_has_an_imaginary_zero():
    z = np.full((30, 30), np.inf + 1j)
    with at_any_size():
        assert np.isnan(np.einsum("ij,jk", z, np.ones((30, 30))).imag).all()


def test_a_number_that_overflows_in_half_precision():
    with at_any_size(), np.errstate(over="ignore"):
        assert np.dot(*np.full((2, 9), 200, np.float16)) == np.inf


def interrupt_a_product(name):
    kind = {"ValueError": ValueError, "KeyboardInterrupt": KeyboardInterrupt}[name]

    def handler(*_):
        raise kind

    tm.set_num_threads(1)
    signal.signal(signal.SIGINT, handler)
    a, out = np.ones((1500, 1500), np.int64), np.zeros((1500, 1500), np.int64)
    with tm.accelerate(), pytest.raises(kind):
        np.matmul(a[:99], a, out=out[:99])
        threading.Timer(0.01, press_ctrl_c).start()
        np.matmul(a, a, out=out)
        time.sleep(60)
    assert (out == 1500).all()


@pytest.mark.parametrize("name", ["ValueError", "KeyboardInterrupt"])
def test_a_signal_waits_for_the_product_and_is_then_raised(name):
    isolated(interrupt_a_product, name)


@pytest.mark.parametrize("kind", [ValueError, TypeError, MemoryError])
def test_a_signal_in_the_midst_of_the_rules_is_raised(kind):
    def handler(*_):
        raise kind("deadline")

    def signal_within(frame, event, _):
        if event == "call" and frame.f_code is _products.NumpyCall.plan.__code__:
            signal.raise_signal(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, handler)
    tm._native.forget_calls()
    try:
        sys.setprofile(signal_within)
        with at_any_size(), pytest.raises(kind, match="deadline"):
            A @ B
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGTERM, before)
