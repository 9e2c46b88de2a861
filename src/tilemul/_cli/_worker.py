"""A process that runs one library, so that no rival's threads or allocator disturb its times."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
import warnings
from typing import Any

from tilemul._cli._cases import Call, Case, load_device

_THREAD_VARIABLES = ("TILEMUL", "OMP", "OPENBLAS", "MKL", "BLIS", "TBLIS")
_SHORTEST_SAMPLE = 1e-3  # seconds; shorter calls are timed in batches


class WorkerError(RuntimeError):
    """A library raised an exception in its process, or crashed it."""


class Worker:
    """The parent's handle on a process. `ask` calls a method of `_Server` there."""

    def __init__(self, device: str, threads: int) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", f"from {__name__} import serve; serve({device!r})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {f"{name}_NUM_THREADS": str(threads) for name in _THREAD_VARIABLES},
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, method: str, *arguments: Any) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests and replies
        try:
            pickle.dump((method, arguments), requests)
            requests.flush()
            failure, answer = pickle.load(replies)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self.close()
            raise WorkerError(f"its process ended with status {self._process.returncode}") from None
        if failure:
            raise WorkerError(failure)
        return answer

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()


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


def serve(device: str) -> None:
    """Answer requests on standard input until the parent closes it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    warnings.simplefilter("ignore")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not mix with the replies
    server = _Server(device)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            reply: tuple[str, Any]
            try:
                reply = "", getattr(server, method)(*arguments)
            except Exception as error:
                reply = f"{type(error).__name__}: {error}", None
            if method != "unload":
                _wait_for_idle_threads()
            pickle.dump(reply, replies)
            replies.flush()
            del reply
