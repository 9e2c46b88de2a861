"""Checking and timing one case in every library, in turns."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemul._bench._cases import EAGER, Attention, Case, Sparse, load_device
from tilemul._bench._worker import Worker, WorkerError

Result = dict[str, Any]  # one entry of the JSON report

# Of the largest difference, as a share of the largest entry.
_TOLERANCES = {"bfloat16": 3e-2, "float16": 5e-3, "float32": 2e-4, "complex64": 2e-4}
_DOUBLE_TOLERANCE = 1e-10
_BANDWIDTH_SIZES = 1 << 14, 1 << 29


def library_of(contestant: str) -> str:
    return contestant.partition("-")[0]


def _probe_size(nbytes: int) -> int:
    """The power of two below: a smaller size is never slower to read, so still gives a limit."""
    return 1 << int(np.clip(nbytes, *_BANDWIDTH_SIZES)).bit_length() - 1


def disagreement(ours: NDArray[Any], reference: NDArray[Any], dtype: str) -> str | None:
    """How a result differs from the reference by more than rounding, if it does."""
    if ours.shape != reference.shape:
        return f"shape {ours.shape} in place of {reference.shape}"
    if "int" in dtype:
        return None if np.array_equal(ours, reference) else "the integers differ"
    if ours.dtype.itemsize == 2:
        ours, reference = ours.astype(np.float32), reference.astype(np.float32)
    error, scale = np.abs(ours - reference).max(initial=0), np.abs(reference).max(initial=0)
    if error <= _TOLERANCES.get(dtype, _DOUBLE_TOLERANCE) * scale:
        return None
    return f"an error of {error:.2g} among entries up to {scale:.2g}"


class Race:
    """One process per library, kept from case to case."""

    def __init__(
        self, device: str, threads: int, rounds: int, seconds: float, peers: list[str] | None = None
    ) -> None:
        self._peers = peers
        self._device, self._threads, self._rounds, self._seconds = device, threads, rounds, seconds
        self._workers: dict[str, Worker] = {}
        self.peaks: dict[str, float] = {}
        self.bandwidths: dict[int, float] = {}

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def _worker(self, contestant: str) -> Worker:
        library = library_of(contestant)
        if library not in self._workers or not self._workers[library].alive:
            self._workers[library] = Worker(self._device, self._threads)
        return self._workers[library]

    def peak_flops(self, dtype: str) -> float:
        if dtype not in self.peaks:
            self.peaks[dtype] = self._worker("tilemul").ask("peak_flops", dtype)
        return self.peaks[dtype]

    def bandwidth(self, nbytes: int = _BANDWIDTH_SIZES[1]) -> float:
        size = _probe_size(nbytes)
        if size not in self.bandwidths:
            self.bandwidths[size] = self._worker("tilemul").ask("bandwidth", size)
        return self.bandwidths[size]

    def _load(self, case: Case, names: list[str], failures: dict[str, str]) -> None:
        results = {}
        for name in names:
            try:
                checked = name in (names[0], "tilemul")
                results[name] = self._worker(name).ask("load", case, name, checked)
            except WorkerError as error:
                failures[name] = str(error)
        if names[0] in failures:
            failures.setdefault("tilemul", f"it cannot be checked without {names[0]}")
        elif "tilemul" not in failures:
            fault = disagreement(results["tilemul"], results[names[0]], case.dtype)
            if fault:
                failures["tilemul"] = f"it disagrees with {names[0]}: {fault}"

    def _time(self, names: list[str], failures: dict[str, str]) -> dict[str, float]:
        times = dict.fromkeys(names, math.inf)
        for turn in range(self._rounds):
            for name in names:
                # Another sample of a slow call that trails far behind would only prolong the run.
                trailing = turn and times[name] > max(0.3, 5 * min(times.values()))
                if name in failures or trailing:
                    continue
                try:
                    sample = self._worker(name).ask("best_time", name, self._seconds)
                    times[name] = min(times[name], sample)
                except WorkerError as error:
                    failures[name] = str(error)
        return {name: time for name, time in times.items() if name not in failures}

    def times(self, case: Case) -> tuple[dict[str, float], dict[str, str]]:
        """The best time of each contestant that finished, and why the others did not."""
        names = load_device(self._device).contestants(case)
        if self._peers is not None:
            names = [name for name in names if name == "tilemul" or library_of(name) in self._peers]
        failures: dict[str, str] = {}
        self._load(case, names, failures)
        times = self._time(names, failures)
        for library in set(map(library_of, names)):
            self._worker(library).ask("unload")
        return times, failures

    def _floors(self, case: Case) -> dict[str, float]:
        """The least time that each of the machine's limits allows."""
        return {
            "arithmetic": case.flops / self.peak_flops(case.dtype),
            "bandwidth": case.nbytes / self.bandwidth(case.nbytes),
        }

    def run(self, case: Case) -> Result:
        times, failures = self.times(case)
        eager = {library_of(n): times.pop(n) for n in list(times) if n.endswith(EAGER)}
        result: Result = {"group": case.group, "name": case.name, "dtype": case.dtype}
        result |= {"flops": case.flops, "bytes": case.nbytes, "seconds": times, "failed": failures}
        if eager:
            result["eager_seconds"] = eager
        if isinstance(case, Sparse):
            result["density"] = case.layout().density
        if isinstance(case, Attention):
            result["tokens"] = case.tokens
        if "tilemul" not in times or set(map(library_of, times)) == {"tilemul"}:
            return result
        ours = times["tilemul"]
        floors = self._floors(case)
        if max(floors.values()) > ours:  # the machine was busy when its limits were measured
            self.peaks.pop(case.dtype)
            self.bandwidths.pop(_probe_size(case.nbytes))
            floors = self._floors(case)
        result["limit"] = max(floors, key=floors.__getitem__)
        result["share_of_limit"] = max(floors.values()) / ours
        result["speedup"] = min(t for n, t in times.items() if library_of(n) != "tilemul") / ours
        if "tilemul-dense" in times:
            result["share_of_dense_rate"] = times["tilemul-dense"] * result["density"] / ours
        return result
