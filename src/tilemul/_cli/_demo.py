"""`tilemul demo`: a few everyday workloads, checked against NumPy and timed beside it."""

from __future__ import annotations

import argparse
import contextlib

from tqdm import tqdm

import tilemul as tm
from tilemul._bench import _cpu, _report
from tilemul._bench._cases import Case, Einsum, Matmul, Sparse
from tilemul._bench._race import Race

_TRIPLES = (24, 24, 12, 24), (12, 12, 12, 24)
_WORKLOADS: dict[str, Case] = {
    "Square matrices, 1024 a side": Matmul("demo", (1024, 1024), (1024, 1024)),
    "A 4096-wide layer on 4 tokens": Matmul("demo", (4, 4096), (4096, 4096), transposed="b"),
    "200,000 rotations composed": Matmul("demo", (200_000, 3, 3), (200_000, 3, 3)),
    "Attention scores, 12 heads": Einsum(
        "demo", "bqhd,bkhd->bhqk", ((8, 128, 12, 64),) * 2, "float32"
    ),
    "Coupled-cluster triples": Einsum("demo", "aged,cbfg->fedcba", _TRIPLES, order="C"),
    "A two-qubit gate on 20 qubits": Einsum(
        "demo", "aibjc,xyij->axbyc", ((64, 2, 64, 2, 64), (2, 2, 2, 2)), "complex128"
    ),
    "A layer with 10% of its blocks": Sparse("demo", "x@W", 4096, 64, 32, 0.1),
}


def run(options: argparse.Namespace) -> int:
    threads, status = tm.get_num_threads(), 0
    print(f"tilemul {tm.__version__} on {_cpu.describe()}, threads: {threads}\n")
    print(f"{'':32}{'NumPy':>10}{'tilemul':>10}{'speed-up':>10}", flush=True)
    race = Race("cpu", threads, rounds=3, seconds=0.05, peers=["numpy"])
    with contextlib.closing(race):
        for title, case in tqdm(_WORKLOADS.items(), leave=False, disable=None):
            times, failures = race.times(case)
            if failures:
                tqdm.write(f"{title:32}FAILED: {failures}")
                status = 1
                continue
            ours = times.pop("tilemul")
            theirs = min(times.values())
            cells = f"{_report.duration(theirs):>10}{_report.duration(ours):>10}"
            tqdm.write(f"{title:32}{cells}{theirs / ours:>9.1f}x")
    if status == 0:
        print("\nEvery result agrees with NumPy's. `tilemul bench` runs more cases and more peers.")
    return status
