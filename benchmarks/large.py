"""Large products: beside a plain GEMM after BLIS, and by the 3M method. Needs `c++` with OpenMP."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import tilemul as tm
from benchmarks.harness import Call, Rows, best_times, rng

# What the yardstick does, in the order of its `Choices`, and each of those changed in turn.
YARDSTICK = {"depth": 512, "b_bytes": 256 << 10, "shares_a": 1, "has_huge_pages": 1}
CHANGES = {
    "Yardstick": {},
    "256 deep": {"depth": 256},
    "128 KB of B": {"b_bytes": 128 << 10},
    "Each packs A": {"shares_a": 0},
    "Small pages": {"has_huge_pages": 0},
}
_PAUSE = 0.15  # for OpenBLAS's threads to go to sleep


@cache
def _library() -> ctypes.CDLL:
    os.environ["OMP_WAIT_POLICY"] = "passive"
    source = Path(__file__).with_name("blis_style.cpp")
    flags = "-O2", "-march=native", "-fopenmp", "-shared", "-fPIC"
    flags += ("-mno-avx512f",) * (tm.config()["isa"] == "avx2")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["c++", *flags, source, "-o", f"{folder}/gemm.so"], check=True)
        return ctypes.CDLL(f"{folder}/gemm.so")


def _yardstick(a: np.ndarray, b: np.ndarray, out: np.ndarray, changes: dict[str, int]) -> Call:
    choices = np.array([*(YARDSTICK | changes).values(), tm.get_num_threads()], np.int64)
    sizes = [ctypes.c_int64(x) for x in (a.itemsize, *out.shape, len(b))]
    call = partial(_library().blis_style, *sizes, a.ctypes, b.ctypes, out.ctypes, choices.ctypes)
    out[...] = np.nan
    if call() or not np.allclose(out, a @ b, rtol=1e-4):
        raise RuntimeError(f"the yardstick fails with {changes}")
    return call


def yardstick() -> Rows:
    """GFLOP/s into an `out`, in the best of seven turns. The speed-up is over the yardstick."""
    for side, dtype in (2048, "float32"), (4096, "float32"), (2048, "float64"), (3072, "float64"):
        a, b, out = rng.random((3, side, side)).astype(dtype)
        calls: dict[str, Call] = {
            "tilemul": partial(tm.matmul, a, b, out),
            "NumPy": partial(np.matmul, a, b, out),
        }
        calls |= {name: _yardstick(a, b, out, changes) for name, changes in CHANGES.items()}
        times = best_times(*calls.values(), rounds=7, pause=_PAUSE)
        rates = {name: 2e-9 * side**3 / x for name, x in zip(calls, times, strict=True)}
        speed_up = rates["tilemul"] / rates["Yardstick"]
        yield {"Product": f"Side {side}, {dtype}"} | rates | {"Speed-up": speed_up}


def _fast(function: Any, *arguments: Any) -> Any:
    with tm.fast_complex():
        return function(*arguments)


def fast_complex() -> Rows:
    """Squares, in the best of seven turns. The speed-ups are those of `fast_complex`."""
    for dtype in "complex64", "complex128":
        for side in 256, 512, 1024, 2048:
            a, b = rng.standard_normal((2, side, 2 * side)).view(complex).astype(dtype)
            calls = [partial(x, a, b) for x in (np.matmul, tm.matmul, partial(_fast, tm.matmul))]
            numpy, usual, fast = best_times(*calls, rounds=7, pause=_PAUSE)
            yield {
                "Product": f"Side {side}, {dtype}",
                "Speed-up over NumPy": numpy / fast,
                "Speed-up over tilemul": usual / fast,
            }
