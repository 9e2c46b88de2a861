"""A process that runs one library, so that no rival's threads or allocator disturb its times."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import time
import warnings
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any
from unittest import mock

from tilemul._bench._cases import Call, Case, load_device

_THREAD_VARIABLES = ("TILEMUL", "OMP", "OPENBLAS", "MKL", "BLIS", "TBLIS", "NUMBA")
_SHORTEST_SAMPLE = 1e-3  # seconds; shorter calls are timed in batches


class WorkerError(RuntimeError):
    """A library raised an exception in its process, or crashed it."""


class Worker:
    """The parent's handle on a process. `ask` calls a method of `_Server` there."""

    def __init__(self, device: str, threads: int) -> None:
        self.alive = True
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        # The process starts with its first task, and libraries read these as they load.
        variables = {f"{name}_NUM_THREADS": str(threads) for name in _THREAD_VARIABLES}
        with mock.patch.dict(os.environ, variables):
            self.pid = self._run(_start, device)

    def _run(self, *task: Any) -> Any:
        try:
            return self._executor.submit(*task).result()
        except BrokenExecutor:
            self.alive = False
            raise WorkerError("its process ended abruptly") from None

    def ask(self, method: str, *arguments: Any) -> Any:
        return self._run(_answer, method, *arguments)

    def close(self) -> None:
        if self.alive:
            self.alive = False
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)  # it may be in the middle of a long call
        self._executor.shutdown()


def _wait_for_idle_threads() -> None:
    """Thread pools spin for a while after a call, and would take a core from the next library."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


class _Server:
    def __init__(self, device: str) -> None:
        self._device = load_device(device)
        self._calls: dict[str, Call] = {}

    def load(self, case: Case, contestant: str, send_result: bool) -> Any:
        call = self._calls[contestant] = self._device.prepare(case, contestant)
        result = call()
        return self._device.to_numpy(result) if send_result else None

    def unload(self) -> None:
        self._calls.clear()

    def best_time(self, contestant: str, budget: float) -> float:
        call, deadline = self._calls[contestant], time.perf_counter() + budget
        best = self._device.seconds(call, 1)
        while time.perf_counter() < deadline:
            repeats = max(1, int(_SHORTEST_SAMPLE / max(best, 1e-8)))
            best = min(best, self._device.seconds(call, repeats) / repeats)
        return best

    def peak_flops(self, dtype: str) -> float:
        return self._device.peak_flops(dtype)

    def bandwidth(self, nbytes: int) -> float:
        return self._device.bandwidth(nbytes)


_server: _Server  # in a worker's process


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _start(device: str) -> int:
    global _server
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_end_with_parent, daemon=True).start()
    warnings.simplefilter("ignore")
    os.dup2(2, 1)  # what a library prints must not mix with a report
    _server = _Server(device)
    return os.getpid()


def _answer(method: str, *arguments: Any) -> Any:
    try:
        return getattr(_server, method)(*arguments)
    except Exception as error:
        raise WorkerError(f"{type(error).__name__}: {error}") from None
    finally:
        if method != "unload":
            _wait_for_idle_threads()
