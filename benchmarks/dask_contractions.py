"""tilemul.dask beside dask.array on a local cluster of two one-thread worker processes.

    python benchmarks/dask_contractions.py [CASE ...] [--rounds 3]

Each library gets a fresh cluster for each case. A time is the best of the rounds, and includes
making the random input chunks. Memory is the largest peak resident size of a worker (Linux only).
"""

import argparse
import logging
import math
import re
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import opt_einsum
from distributed import Client, LocalCluster

import tilemul.dask

Problem = tuple[str, list[da.Array]]

EINSUMS = {
    "dask.array.einsum": partial(da.einsum, optimize=True),
    "dask.array.tensordot": partial(opt_einsum.contract, backend="dask"),  # pair by pair
    "tilemul.dask.einsum": tilemul.dask.einsum,
}
SMALL_MEMORY = 700 * 10**6


def uniform(seed: int, shape: tuple[int, ...], chunks: tuple[int, ...]) -> da.Array:
    return da.random.default_rng(seed).random(shape, chunks=chunks)


def four_index(side: int, chunks: tuple[int, ...]) -> Problem:
    coefficients = uniform(0, (side, side), (side, side))
    return "pqrs,pi,qj,rk,sl->ijkl", [uniform(1, (side,) * 4, chunks), *[coefficients] * 4]


def long_product(side: int, depth: int, chunk: int) -> Problem:
    a, b = uniform(0, (side, depth), (side, chunk)), uniform(1, (depth, side), (chunk, side))
    return "ik,kj->ij", [a, b]


# Each case's problem, and the memory limit of a worker in bytes (0 for none).
CASES: dict[str, tuple[Callable[[], Problem], int]] = {
    "four-index": (lambda: four_index(56, (14, 56, 56, 56)), 0),
    "many-k": (lambda: long_product(2000, 8_000, 250), 0),
    "deep-k": (lambda: long_product(2000, 8_000, 2000), 0),
    "beyond-memory": (lambda: long_product(1000, 120_000, 1000), SMALL_MEMORY),
}


def peak_bytes() -> int:
    """Not from getrusage, whose peak starts at that of the parent process."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(library: str, case: str, rounds: int) -> tuple[float, int, np.ndarray]:
    """Seconds, peak bytes, and the result summed over all axes but the first."""
    make, limit = CASES[case]
    subscripts, operands = make()
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "memory_limit": limit}
    options |= {
        "dashboard_address": None,
        "silence_logs": logging.CRITICAL,
    }  # shutting down is noisy
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        EINSUMS[library]("i,i", *[da.ones(4, chunks=1)] * 2).compute()  # imports on the workers
        best = math.inf
        for _ in range(rounds):
            start = time.perf_counter()
            result = EINSUMS[library](subscripts, *operands)
            sums = result.sum(axis=tuple(range(1, result.ndim))).compute()
            best = min(best, time.perf_counter() - start)
        return best, max(client.run(peak_bytes).values()), sums


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore", da.PerformanceWarning)  # dask.array.einsum's, on its own cuts
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()!r}")
    for case in options.cases or CASES:
        make, limit = CASES[case]
        size = sum(operand.nbytes for operand in make()[1])
        note = f", workers limited to {limit / 1e6:.0f} MB each" if limit else ""
        print(f"{case}: {size / 1e6:.0f} MB of operands{note}")
        runs = []
        for library in EINSUMS:
            runs.append(measure(library, case, options.rounds))
            print(f"  {library:21}{runs[-1][0]:6.2f} s, {runs[-1][1] / 1e6:5.0f} MB", flush=True)
            np.testing.assert_allclose(runs[-1][2], runs[0][2], rtol=1e-10)
        speedups = " and ".join(f"{run[0] / runs[-1][0]:.2f}x" for run in runs[:-1])
        print(f"  the results agree; speed-up {speedups}")


if __name__ == "__main__":
    main()
