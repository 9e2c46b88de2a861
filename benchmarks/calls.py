"""What a race of one repeated product does not show: first calls, tiny ones, threads and plans."""

import collections
import itertools
import math
import time
from functools import partial
from statistics import geometric_mean
from typing import Any

import numpy as np

import tilemul as tm
from benchmarks.harness import Call, Rows, best_times, operand, rng, span
from tilemul._system._timing import wall_timer


def _new_shapes(subscripts: str, low: int, high: int, *functions: Any) -> list[float]:
    """Each function's microseconds a call, when no shape comes twice."""
    terms = subscripts.split("->")[0].split(",")
    labels, memory = sorted(set("".join(terms))), operand(high ** max(map(len, terms)))
    cases, times = [], []
    for extents in {tuple(rng.integers(low, high, len(labels))) for _ in range(500)}:
        shapes = [[extents[labels.index(label)] for label in term] for term in terms]
        cases.append([memory[: math.prod(shape)].reshape(shape) for shape in shapes])
    for function in functions:
        time.sleep(0.15)  # for the other library's threads to go to sleep
        run_all = partial(collections.deque, itertools.starmap(function, cases), 0)
        times.append(1e6 * wall_timer(run_all)(1) / len(cases))
    return times


def first_calls() -> Rows:
    """Mean microseconds a call, over 500 shapes that each come once. NumPy's `einsum` has
    `optimize=True`."""

    def einsum(subscripts: str, *sides: int) -> list[float]:
        theirs = partial(np.einsum, subscripts, optimize=True)
        return _new_shapes(subscripts, *sides, partial(tm.einsum, subscripts), theirs)

    rows = {
        f"`matmul`, sides {low} to {high}": _new_shapes("ij,jk", low, high, tm.matmul, np.matmul)
        for low, high in [(2, 20), (20, 100), (100, 400)]
    }
    twos = (
        einsum("abc,cbd->da", 2, 12),
        einsum("aebd,ce->dcba", 4, 24),
        einsum("fbea,ecfd->dcba", 8, 20),
    )
    rows["`einsum` of two arrays"] = list(map(span, zip(*twos, strict=True)))
    rows["`einsum` of four"] = einsum("ab,bc,cd,de->ae", 2, 40)
    for name, (ours, theirs) in rows.items():
        yield {"First call": name, "tilemul": ours, "NumPy": theirs}


def tensors() -> Rows:
    """Microseconds a call on 8x8 tensors, in the best of five turns."""
    import torch

    import tilemul.torch as tt

    def row(name: str, *calls: Call) -> dict[str, Any]:
        ours, theirs = best_times(*calls)
        return {"Call": name, "tilemul": 1e6 * ours, "PyTorch": 1e6 * theirs}

    def with_gradients(function: Any, *leaves: torch.Tensor) -> Call:
        upstream = function(*leaves).detach()
        return lambda: torch.autograd.grad(function(*leaves), leaves, upstream)

    x, w, bias = (torch.randn(shape, requires_grad=True) for shape in [(8, 8), (8, 8), (8,)])
    for name, functions, operands in [
        ("`matmul`", [tt.matmul, torch.matmul], (x, w)),
        ("`linear`", [tt.linear, torch.nn.functional.linear], (x, w, bias)),
        ("`einsum`", [partial(library.einsum, "ij,kj->ik") for library in (tt, torch)], (x, w)),
    ]:
        with torch.no_grad():
            yield row(name, *(partial(function, *operands) for function in functions))
        yield row(f"{name} and its gradients", *(with_gradients(f, *operands) for f in functions))
    layers = tt.BlockSparseLinear(8, 8, density=1, block=8), torch.nn.Linear(8, 8)
    with torch.no_grad():
        yield row("`BlockSparseLinear`, beside `nn.Linear`", *(partial(f, x) for f in layers))


def threads() -> Rows:
    """All threads beside one, on float32 squares, in the best of five turns."""

    def products(count: int, x: np.ndarray) -> None:
        tm.set_num_threads(count)
        for _ in range(20):
            tm.matmul(x, x)

    counts = 1, tm.get_num_threads()
    for sides in [32, 48, 64, 80], [96, 128, 192, 256]:
        times = [best_times(*(partial(products, n, operand(x, x)) for n in counts)) for x in sides]
        speedups = span([one / every for one, every in times])
        yield {"Sides": f"{sides[0]} to {sides[-1]}", "Speed-up": speedups}


def alternating() -> Rows:
    """A peer's product of float32 squares and then tilemul's, in multiples of the time of two of
    the peer's, in the best of five turns. Of two sides the worse counts."""
    import torch

    import tilemul.torch as tt

    def slowdown(peer: Any, ours: Any, side: int) -> float:
        x = peer.asarray(operand(side, side))
        calls = [lambda f=f: (peer.matmul(x, x), f(x, x)) for f in (ours.matmul, peer.matmul)]
        mixed, alone = best_times(*calls, batch=0.1, pause=0.15)
        return mixed / alone

    for sides in [128], [512, 1024]:
        yield {
            "Sides": " and ".join(map(str, sides)),
            "After NumPy": max(slowdown(np, tm, side) for side in sides),
            "After PyTorch": max(slowdown(torch, tt, side) for side in sides),
        }


def accuracy() -> Rows:
    """The norm of the error in float32, over that of the same product in float64."""
    cases = {"A dot product of 10<sup>8</sup> positive terms": (operand(10**8), operand(10**8))}
    for side in 1024, 2048:
        a, b = rng.standard_normal((2, side, side), np.float32)
        cases[f"Normal random matrices of side {side}"] = a, b
    for name, (a, b) in cases.items():
        exact = a.astype(np.float64) @ b.astype(np.float64)
        errors = [
            np.linalg.norm(dot(a, b) - exact) / np.linalg.norm(exact) for dot in (tm.dot, np.dot)
        ]
        yield {"Product": name, "tilemul": float(errors[0]), "NumPy": float(errors[1])}


def planner(count: int = 300) -> Rows:
    """The default plan's time over that of the best candidate, in four rounds."""
    from tools.cost_fit import problems, sampler

    regrets = [sampler.regret(x, 4)[0] for x in problems.random_problems(count, 2000)]
    row = {"Products": count, "Geometric mean": geometric_mean(regrets), "Worst": max(regrets)}
    yield row | {"Products over 1.3": sum(x > 1.3 for x in regrets)}
