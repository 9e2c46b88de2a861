"""Memory and speed at a usual size, and with ten times the work. Needs Linux and glibc."""

import contextlib
import ctypes
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilemul as tm
from benchmarks import scipy_matrices
from benchmarks.harness import Call, Rows, best_times, operand, resident_bytes
from tilemul._bench import _cpu
from tilemul._bench._cases import Attention, Case, Einsum, Grouped, Listed, Matmul, Sparse
from tilemul._bench._worker import Worker

MIB = 2**20
LIBRARIES = {"tilemul": "tilemul", "NumPy": "numpy", "PyTorch": "torch"}
# Subscripts, sizes, and the label that grows tenfold.
CONTRACTIONS = [
    ("fbea,ecfd->dcba", {"a": 48, "b": 40, "c": 40, "d": 48, "e": 40, "f": 40}, "b"),
    ("aebd,ce->dcba", {"a": 48, "b": 40, "c": 24, "d": 48, "e": 48}, "b"),
    ("aged,cbfg->fedcba", {"a": 24, "b": 12, "c": 12, "d": 24, "e": 12, "f": 12, "g": 24}, "e"),
    ("kag,kbg->ab", {"k": 32, "a": 96, "b": 96, "g": 2048}, "k"),
    ("bqhd,bkhd->bhqk", {"b": 32, "h": 12, "q": 128, "k": 128, "d": 64}, "b"),
]


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with contextlib.closing(Worker(tm.get_num_threads())) as worker:
        return worker.run(function, *arguments)


def _extra_mib(call: Call) -> float:
    """By how much the process grows at most during the call, less the result."""
    ctypes.CDLL(None).malloc_trim(0)  # or the call could hide in memory that was freed before
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, result = resident_bytes("VmRSS"), call()
    kept = sum(x.nbytes for x in (result if isinstance(result, list) else [result]))
    return round(max(resident_bytes() - before - kept, 0) / MIB, 1)


def _contraction_mib(case: Einsum, library: str) -> float:
    # A tiny call first loads the library's code, which is no part of the contraction's cost.
    _cpu.prepare(Einsum(case.subscripts, tuple((2,) * len(x) for x in case.shapes)), library)()
    return _extra_mib(_cpu.prepare(case, library))


def memory() -> Rows:
    """In MiB. A library's column is a new process's peak beyond the float64 result."""
    for subscripts, usual, grown in CONTRACTIONS:
        for factor in 1, 10:
            sizes = usual | {grown: factor * usual[grown]}
            case = Einsum.of_sizes(subscripts, "float64", "C", **sizes)
            operands, result = (round(8 * sum(map(math.prod, x)) / MIB, 1) for x in case.arrays())
            row = {
                "Contraction": f"`{subscripts}`, {factor}x",
                "Operands": operands,
                "Result": result,
            }
            yield row | {
                x: _in_new_process(_contraction_mib, case, LIBRARIES[x]) for x in LIBRARIES
            }


def _spgemm(side: int) -> tuple[Call, float]:
    layout = tm.layouts.random(side, min(160 / side, 1), block=16, seed=0)
    w = tm.BlockSparse(layout, operand(layout.nblocks, 16, 16))
    products = np.bincount(layout.rows, minlength=side)[layout.cols].sum()
    return lambda: (w @ w).values, 2 * products * 16**3


def _mesh(side: int) -> tuple[Call, float]:
    csr = scipy_matrices.mesh(side, 3).astype(np.float32)
    return partial(tm.matmul, tm.BlockSparse.from_scipy(csr), operand(csr.shape[1])), 2 * csr.nnz


def _int8_layer(side: int) -> tuple[Call, float]:
    import torch

    import tilemul.torch as tt

    layer = tt.accelerate(torch.nn.Linear(side, side, False), weights="int8")
    return partial(layer, torch.randn(64, side)), 2 * 64 * side**2


def _fast_complex(side: int) -> tuple[Call, float]:
    a, b = operand(2, side, 2 * side).view(np.complex64)
    tm.fast_complex()
    return partial(tm.matmul, a, b), 8 * side**3


# A usual size, the power of it with which the work grows, and its case or its call and flops.
PRODUCTS: dict[str, tuple[int, int, Callable[[int], Any]]] = {
    "Square": (2048, 3, lambda n: Matmul((n, n), (n, n))),
    "Complex square, `fast_complex`": (1024, 3, _fast_complex),
    "16 rows": (2048, 2, lambda n: Matmul((16, n), (n, n))),
    "Long sum": (500_000, 1, lambda n: Matmul((16, n), (n, 16))),
    "Stack": (5000, 1, lambda n: Matmul((n, 32, 32), (n, 32, 32))),
    "`fbea,ecfd->dcba`": (40, 6, lambda n: Einsum("fbea,ecfd->dcba", ((n,) * 4,) * 2, "float32")),
    "`aebd,ce->dcba`": (
        40, 1, lambda n: Einsum("aebd,ce->dcba", ((48, 48, n, 48), (24, 48)), "float32")
    ),
    "SpMM": (128, 2, lambda n: Sparse("W@x", 32 * n, 64, 32, 0.2)),
    "SDDMM": (128, 2, lambda n: Sparse("x.T@dy", 32 * n, 64, 32, 0.2)),
    "SpGEMM": (500, 1, lambda n: _spgemm(16 * n)),
    "Mesh times a vector": (24, 3, _mesh),
    "Windowed attention": (4096, 1, lambda n: Attention(8, n, 64, 256)),
    "Causal attention, trained": (2048, 2, lambda n: Attention(8, n, 64, backward=True)),
    "Experts": (16, 1, lambda n: Grouped(64 * n, n, 512, 1024)),
    "A list": (1000, 1, lambda n: Listed(n, 63, "float32")),
    "An int8 layer": (2048, 2, _int8_layer),
}  # fmt: skip


def _rate_and_mib(name: str, factor: float) -> tuple[float, float]:
    usual, power, make = PRODUCTS[name]

    def product(size: int) -> tuple[Call, float]:
        made = make(size)
        return (_cpu.prepare(made, "tilemul"), made.flops) if isinstance(made, Case) else made

    product(2)[0]()  # loads the code
    call, flops = product(round(usual * factor ** (1 / power)))
    mib = _extra_mib(call)
    return flops / best_times(call, rounds=3, seconds=1, batch=0)[0] / 1e9, mib


def growth() -> Rows:
    """In float32, each in a new process. A rate is from the best of three calls or of a second's.
    Memory is the peak beyond the operands and the result, or in training their gradients."""
    for name in PRODUCTS:
        rates, mib = zip(*(_in_new_process(_rate_and_mib, name, x) for x in (1, 10)), strict=True)
        row = {"Product": name, "GFLOP/s": rates[0], "GFLOP/s at 10x": rates[1]}
        yield row | {"MiB": mib[0], "MiB at 10x": mib[1]}
