"""A process of its own for one library, so that no rival's threads or allocator disturb it."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")
_THREAD_VARIABLES = ("TILEMUL", "OMP", "OPENBLAS", "MKL", "BLIS", "TBLIS", "NUMBA")


class WorkerError(RuntimeError):
    """A function raised an exception in a worker's process, or crashed it."""


class Worker:
    def __init__(self, threads: int, **variables: str) -> None:
        self.alive = True
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        # The process starts with its first task, and libraries read these as they load.
        variables |= {f"{name}_NUM_THREADS": str(threads) for name in _THREAD_VARIABLES}
        with mock.patch.dict(os.environ, variables):
            self.pid = self.run(_start)

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            result: T = self._executor.submit(_answer, function, *arguments).result()
        except BrokenExecutor:
            self.alive = False
            raise WorkerError("its process ended abruptly") from None
        return result

    def close(self) -> None:
        if self.alive:
            self.alive = False
            # It may be in the middle of a long call, or have ended.
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGTERM if sys.platform == "win32" else signal.SIGKILL)
        self._executor.shutdown()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _start() -> int:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_end_with_parent, daemon=True).start()
    warnings.simplefilter("ignore")
    os.dup2(2, 1)  # what a library prints must not mix with a report
    return os.getpid()


def _answer(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:  # a library's own exception may not survive pickling
        raise WorkerError(f"{type(error).__name__}: {error}") from error
