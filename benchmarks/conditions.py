"""tilemul under conditions that a race of one repeated product does not show.

    python benchmarks/conditions.py [alternating changing tensors threads accuracy]

Everything runs in this one process. A time is the best of several rounds, taken in turns.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tilemul as tm

Call = Callable[[], Any]
rng = np.random.default_rng(0)


def operand(*shape: int) -> np.ndarray:
    return rng.random(shape, np.float32)


def best_times(*calls: Call, seconds: float = 0.05, pause: float = 0) -> list[float]:
    """`pause` lets the workers of the last call's library stop spinning."""
    best = [math.inf] * len(calls)
    for _, (i, call) in itertools.product(range(5), enumerate(calls)):
        time.sleep(pause)
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds:
            call()
            count += 1
        best[i] = min(best[i], elapsed / count)
    return best


def alternating() -> None:
    """Milliseconds for two products of float32 squares: the peer's, then the peer's or ours."""
    import torch

    import tilemul.torch

    def pair(first: Any, second: Any, x: Any) -> Call:
        return lambda: (first(x, x), second(x, x))

    for side in 128, 512, 1024:
        x = operand(side, side)
        t = torch.from_numpy(x)
        pairs = {
            "NumPy twice": pair(np.matmul, np.matmul, x),
            "NumPy, tilemul": pair(np.matmul, tm.matmul, x),
            "PyTorch twice": pair(torch.matmul, torch.matmul, t),
            "PyTorch, tilemul.torch": pair(torch.matmul, tilemul.torch.matmul, t),
        }
        times = best_times(*pairs.values(), seconds=0.1, pause=0.15)
        print(f"{side:6}", *(f"{n} {1e3 * s:.3g};" for n, s in zip(pairs, times, strict=True)))


def changing() -> None:
    """Microseconds a call when no shape comes twice."""

    def mean_time(function: Any, cases: list[Any]) -> float:
        time.sleep(0.15)
        start = time.perf_counter()
        for arrays in cases:
            function(*arrays)
        return 1e6 * (time.perf_counter() - start) / len(cases)

    def fresh(subscripts: str, low: int, high: int) -> list[Any]:
        terms = subscripts.split("->")[0].split(",")
        labels = sorted(set("".join(terms)))
        memory = operand(high ** max(map(len, terms)))
        cases = []
        for extents in {tuple(rng.integers(low, high, len(labels))) for _ in range(500)}:
            shapes = [[extents[labels.index(label)] for label in term] for term in terms]
            cases.append([memory[: math.prod(shape)].reshape(shape) for shape in shapes])
        return cases

    for low, high in (2, 20), (20, 100), (100, 400):
        cases = fresh("ij,jk->ik", low, high)
        ours, theirs = (mean_time(library.matmul, cases) for library in (tm, np))
        print(f"matmul, sides {low} to {high}: tilemul {ours:.1f}; NumPy {theirs:.1f}")
    for subscripts, low, high in [
        ("abc,cbd->da", 2, 12),
        ("aebd,ce->dcba", 4, 24),
        ("fbea,ecfd->dcba", 8, 20),
        ("ab,bc,cd,de->ae", 2, 40),
    ]:
        ways = {
            "tilemul": partial(tm.einsum, subscripts),
            "NumPy": partial(np.einsum, subscripts, optimize=True),
            "NumPy's planning alone": partial(np.einsum_path, subscripts, optimize=True),
            "tm.plan alone": partial(tm.plan, subscripts),
        }
        times = (
            f"{name} {mean_time(way, fresh(subscripts, low, high)):.1f};"
            for name, way in ways.items()
        )
        print(f"{subscripts}, sides {low} to {high}:", *times)


def tensors() -> None:
    """Microseconds for a call on 8x8 tensors, where the way to the kernel is all the cost."""
    import torch
    from torch.nn import functional

    import tilemul.torch as tt

    def with_gradients(function: Any, *leaves: torch.Tensor) -> Call:
        seed = function(*leaves).detach()
        return lambda: torch.autograd.grad(function(*leaves), leaves, seed)

    def report(name: str, ours: Call, theirs: Call) -> None:
        times = best_times(ours, theirs)
        print(f"{name}: tilemul {1e6 * times[0]:.1f}; PyTorch {1e6 * times[1]:.1f}")

    x, w, bias = (torch.randn(shape, requires_grad=True) for shape in [(8, 8), (8, 8), (8,)])
    for name, ours, theirs, arguments in [
        ("matmul", tt.matmul, torch.matmul, (x, w)),
        ("einsum", partial(tt.einsum, "ij,kj->ik"), partial(torch.einsum, "ij,kj->ik"), (x, w)),
        ("linear", tt.linear, functional.linear, (x, w, bias)),
    ]:
        with torch.no_grad():
            report(name, partial(ours, *arguments), partial(theirs, *arguments))
        trained = (with_gradients(function, *arguments) for function in (ours, theirs))
        report(f"{name} and its gradients", *trained)
    with torch.no_grad():
        sparse, dense = tt.BlockSparseLinear(8, 8, density=1, block=8), torch.nn.Linear(8, 8)
        report("BlockSparseLinear beside nn.Linear", partial(sparse, x), partial(dense, x))


def threads() -> None:
    """Speed-up of all threads over one, on float32 squares."""
    every = tm.get_num_threads()

    def on(count: int, x: np.ndarray) -> Call:
        def call() -> None:
            tm.set_num_threads(count)
            for _ in range(20):
                tm.matmul(x, x)

        return call

    for side in 32, 48, 64, 80, 96, 128, 192, 256:
        x = operand(side, side)
        one, many = best_times(on(1, x), on(every, x), seconds=0.02)
        print(f"{side}: {one / many:.2f}x", end="  ")
    print()


def accuracy() -> None:
    """The relative error of a float32 dot product of 10**8 positive terms."""
    a, b = operand(10**8), operand(10**8)
    exact = np.einsum("i,i", a, b, dtype=np.float64)
    print(*(f"{x.__name__}.dot {abs(float(x.dot(a, b)) / exact - 1):.1e};" for x in (tm, np)))


def main() -> None:
    parts = {part.__name__: part for part in (changing, tensors, threads, accuracy, alternating)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    names = parser.parse_args().parts or parts
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    for name in names:
        print(f"\n{parts[name].__doc__}")
        parts[name]()


if __name__ == "__main__":
    main()
