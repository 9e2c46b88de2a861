"""`accelerate`, its handle, and the IPython extension."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import ExitStack
from typing import Any

import numpy as np

from tilemul import _native
from tilemul._accelerate import _libraries, _openblas, _products
from tilemul._accelerate._ledger import Ledger, product_of

_STILL_SPINNING = (
    "OpenBLAS cannot be restarted safely, so its idle threads still hold cores. "
    f"Use `tilemul run`, or set {_openblas.VARIABLE}={_openblas.SHORT_TIMEOUT}."
)

_lock = threading.RLock()
_ledgers: list[Ledger] = []  # one for each handle that has not been undone
_remarks: list[str] = []
_undoing = ExitStack()
_shells: dict[Any, Handle] = {}


def _unlock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock)


def _note(
    function: int,
    verdict: _native.Verdict,
    argument: Any,
    operands: list[Any],
    calls: int,
    seconds_each: float,
) -> None:
    product = product_of(function, verdict, argument, operands)
    for ledger in _ledgers:
        ledger.add(product, calls, seconds_each)


def _turn_on() -> ExitStack:
    undoing = ExitStack()  # adapters add to it when their libraries are imported
    with ExitStack() as on_failure:
        on_failure.push(undoing)
        undoing.callback(_native.hand_back)
        _products.take_over(_note)
        _native.heed_blas_threads(sys.modules["numpy.linalg._umath_linalg"].__file__ or "")
        undoing.callback(_native.stop_reusing_array_memory)
        _native.reuse_array_memory([x for x in vars(np).values() if type(x) is np.ufunc])
        _remarks[:] = [] if _openblas.shorten_timeout(undoing) else [_STILL_SPINNING]
        _libraries.adapt(undoing)
        on_failure.pop_all()
    return undoing


class Handle:
    """What `accelerate` returns. As a context manager, it undoes itself at the end."""

    def __init__(self) -> None:
        global _undoing
        with _lock:
            if not _ledgers:
                _undoing = _turn_on()
            self._ledger, self._remarks = Ledger(), _remarks.copy()
            _ledgers.append(self._ledger)
            _native.sample_anew()

    def undo(self) -> None:
        """Put everything back, once no other handle is in force. A second call does nothing."""
        with _lock:
            if self._ledger in _ledgers:
                self._ledger.close()
                _ledgers.remove(self._ledger)
                if not _ledgers:
                    _undoing.close()

    def report(self) -> str:
        """The share of time in products, the heaviest shapes, and what went to NumPy and why."""
        return self._ledger.report(self._remarks)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<tilemul.accelerate: {'in force' if self._ledger in _ledgers else 'undone'}>"


def accelerate() -> Handle:
    """Run NumPy's products on tilemul, in every module and thread, wherever that is faster.

    That covers `@`, `matmul`, `dot`, `einsum`, `tensordot`, `inner`, `vdot`, `vecdot`, `matvec` and
    `vecmat`. Results keep NumPy's types, layouts and exceptions, but not its low bits. It also
    shortens the wait of OpenBLAS's idle threads, and keeps up to 64 MiB of freed results for reuse.

    Returns a handle, which is a context manager too: `undo()` puts everything back, and `report()`
    tells where the time in products went.
    """
    return Handle()


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext tilemul`"""
    if shell not in _shells:
        _shells[shell] = accelerate()


def unload_ipython_extension(shell: Any) -> None:
    """`%unload_ext tilemul`"""
    if shell in _shells:
        _shells.pop(shell).undo()
