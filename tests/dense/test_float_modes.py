"""Every job runs in its caller's floating-point mode, whichever the pool was started in."""

import numpy as np
import pytest
from exact import bits
from float_modes import MODES, float_mode, needs_modes
from isolated import isolated

import tilemul as tm

pytestmark = [needs_modes, pytest.mark.threads]


def graph_of_small_steps(x):
    graph, out = tm.Graph(), np.empty((40, 50, 50), x.dtype)
    for i, result in enumerate(out):
        graph.matmul(x[i : i + 50, :50], x[:50, :50], out=result)
    graph.run()
    return out


def products(x):
    w = tm.BlockSparse(layout := tm.layouts.banded(600, 3, block=20), np.empty((198, 20, 20), "f"))
    w.values[...] = x[0, 0]
    return [
        tm.matmul(x, x),
        tm.einsum("ij,ij->", x, x),
        w @ x,
        tm.sampled_matmul(x, x, layout).values,
        graph_of_small_steps(x),
    ]


def switch_flushing(first):
    tiny = np.full((600, 600), 1e-21, np.float32)
    tm.set_num_threads(3)
    for mode in (first, None, "flush", None) * 2:
        with float_mode(mode):
            results = products(tiny)
        for result in results:
            assert not result.any() if mode else result.all()


@pytest.mark.parametrize("first", [None, "flush"])
def test_flushing_follows_the_caller(first):
    isolated(switch_flushing, first)


@pytest.mark.kernels
def test_rounding_follows_the_caller(rng):
    x, found = rng.random((600, 600), np.float32), {}
    for threads in 3, 1:
        tm.set_num_threads(threads)
        for mode in None, *MODES:
            with float_mode(mode):
                results = products(x)
            assert list(map(bits, found.setdefault(mode, results))) == list(map(bits, results))
    exact = x.astype(float) @ x.astype(float)
    assert (found["down"][0] < exact).all() and (exact < found["up"][0]).all()


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", "fd")
@pytest.mark.parametrize("mode", MODES)
def test_halves_always_round_to_the_nearest(dtype, mode):
    x = (np.arange(-4100, 4100) * 2.0**-26).astype(dtype)
    with float_mode(mode):
        rounded = tm.einsum("i->i", x, out=np.empty(len(x), "e"), casting="unsafe")
    assert np.array_equal(rounded, x.astype("e"))
