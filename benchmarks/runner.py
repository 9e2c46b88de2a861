"""Measure sections into results.json, and write the manual's tables and charts from that file."""

import argparse
import contextlib
import datetime
import importlib
import inspect
import sys
from typing import Any

import tilemul as tm
from benchmarks import manual
from tilemul._bench import _cpu
from tilemul._bench._worker import Worker
from tilemul._cli._info import installed_versions

MODULES = {
    "suites": "products orders attention convolutions density tokens",
    "applications": "programs untuned examples elasticity",
    "models": "models smaller_models training_step rewiring",
    "inference": "onnx_runtime resnet generation",
    "quantization": "quantized_models quantized_layers",
    "scipy_matrices": "in_place scipy spgemm",
    "filters": "filters",
    "large": "yardstick fast_complex",
    "calls": "first_calls tensors threads alternating accuracy planner",
    "memory": "memory growth",
    "dask_contractions": "dask",
    "c_interface": "offset_tables c_calls",
    "gpu_calls": "gpu_calls",
    "gpu": "gpu",
    "stand_ins": "stand_ins",
}
SECTIONS = {name: module for module, names in MODULES.items() for name in names.split()}


def _rounded(value: Any) -> Any:
    """To three digits, as no time repeats more closely than that."""
    if isinstance(value, dict):
        return {key: _rounded(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    if isinstance(value, float):
        return round(value) if value >= 99.95 else float(f"{value:.3g}")
    return value


def measure(name: str) -> manual.Run:
    module = importlib.import_module(f"benchmarks.{SECTIONS[name]}")
    section, rows = getattr(module, name), []
    for row in map(_rounded, section()):
        print(row, file=sys.stderr, flush=True)
        rows.append(row)
    return {
        "hardware": _cpu.describe(),
        "threads": tm.get_num_threads(),
        "date": datetime.date.today().isoformat(),
        "versions": installed_versions(),
        "method": inspect.getdoc(section).replace("\n", " "),
        "rows": rows,
    } | getattr(module, "conditions", dict)()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"none, or any of: {', '.join(SECTIONS)}")
    parser.add_argument("--dry", action="store_true", help="print the figures, and store nothing")
    options = parser.parse_args(arguments)
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()!r}")
    for name in options.sections:
        # A new process, as what one section imports or leaves in a cache would change the next.
        with contextlib.closing(Worker(tm.get_num_threads())) as worker:
            run = worker.run(measure, name)
        if not options.dry:
            manual.store(name, run)
    if not options.dry:
        manual.write()
