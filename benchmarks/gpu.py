"""The report that `make gpu` has left in build/gpu-results, on this machine or on another."""

import json
from statistics import geometric_mean
from typing import Any

from benchmarks.harness import Rows
from benchmarks.manual import ROOT
from tilemul._bench import _report

TITLES = {
    "large": "Squares of 2048 to 8192, beside cuBLAS",
    "deepbench": "DeepBench's layers, beside cuBLAS",
    "float32": "float32 without TF32, beside cuBLAS",
    "tccg": "TCCG's contractions, beside `torch.einsum`",
    "sparse": "Block-sparse at a density of 20%, beside the faster of dense and PyTorch's BSR",
    "experts": "Experts, beside `torch._grouped_mm`",
    "attention": "Attention, beside the faster of PyTorch's two",
}


def _last_report() -> Any:
    return json.loads((ROOT / "build/gpu-results/bench.json").read_text())


def conditions() -> dict[str, Any]:
    return {key: _last_report()[key] for key in ("hardware", "threads", "versions")}


def gpu() -> Rows:
    """From `make gpu`, in bfloat16 unless named, as replays of a CUDA graph. A speed-up is the
    geometric mean of the cases'."""
    kinds = _report.by_kind(_last_report()["results"])
    for kind, title in TITLES.items():
        ratios = [result["speedup"] for result in kinds[kind]]
        yield {
            "Work": title,
            "Cases": len(ratios),
            "Most TFLOP/s": max(x["flops"] / x["seconds"]["tilemul"] for x in kinds[kind]) / 1e12,
            "Speed-up": geometric_mean(ratios),
            "Range of speed-ups": [min(ratios), max(ratios)],
        }
