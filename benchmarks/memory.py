"""Peak memory of one contraction in tilemul, NumPy and PyTorch, at the usual size and ten times it.

    python benchmarks/memory.py

Each figure is the growth of a fresh process's peak resident memory during the call, less the
result itself. It needs Linux, where that peak can be reset.
"""

import importlib.util
import math
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from tilemul._bench import _cpu
from tilemul._bench._cases import Einsum

LIBRARIES = {"tilemul": "tilemul", "numpy": "NumPy", "torch": "PyTorch"}
MIB = 2**20

# Subscripts, sizes, and the label that grows tenfold.
CONTRACTIONS = [
    ("fbea,ecfd->dcba", {"a": 48, "b": 40, "c": 40, "d": 48, "e": 40, "f": 40}, "b"),
    ("aebd,ce->dcba", {"a": 48, "b": 40, "c": 24, "d": 48, "e": 48}, "b"),
    ("aged,cbfg->fedcba", {"a": 24, "b": 12, "c": 12, "d": 24, "e": 12, "f": 12, "g": 24}, "e"),
    ("kag,kbg->ab", {"k": 32, "a": 96, "b": 96, "g": 2048}, "k"),
    ("bqhd,bkhd->bhqk", {"b": 32, "h": 12, "q": 128, "k": 128, "d": 64}, "b"),
]


def contraction(subscripts: str, sizes: dict[str, int]) -> Einsum:
    return Einsum.of_sizes("memory", subscripts, "float64", sizes, "C")


def status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def peak_during(call: Callable[[], Any]) -> tuple[int, Any]:
    """By how many bytes the process grows at most, and the result."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    result = call()
    return status("VmHWM") - before, result


def extra_bytes(library: str, subscripts: str, sizes: dict[str, int]) -> int:
    # A tiny call first loads the library's code, which is no part of the contraction's cost.
    _cpu.prepare(contraction(subscripts, dict.fromkeys(sizes, 2)), library)()
    peak, result = peak_during(_cpu.prepare(contraction(subscripts, sizes), library))
    return peak - result.nbytes


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    libraries = [name for name in LIBRARIES if importlib.util.find_spec(name)]
    print("MiB, float64, C-order result. A library's column is its peak beyond the result.\n")
    print(
        f"| Contraction | Size | Operands | Result | {' | '.join(map(LIBRARIES.get, libraries))} |"
    )
    print("|---" * (4 + len(libraries)) + "|")
    for subscripts, usual, grown in CONTRACTIONS:
        for factor in 1, 10:
            sizes = usual | {grown: factor * usual[grown]}
            result = 8 * math.prod(sizes[label] for label in subscripts.split("->")[1])
            figures = [contraction(subscripts, sizes).nbytes - result, result]
            figures += [
                max(0, in_fresh_process(extra_bytes, name, subscripts, sizes)) for name in libraries
            ]
            cells = " | ".join(f"{figure / MIB:.1f}" for figure in figures)
            print(f"| `{subscripts}` | {factor}x | {cells} |", flush=True)


if __name__ == "__main__":
    main()
