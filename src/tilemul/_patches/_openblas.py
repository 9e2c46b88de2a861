"""Makes OpenBLAS's idle threads sleep soon, so that they leave the cores to tilemul's."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack

import threadpoolctl

from tilemul import _native

# Idle threads spin for 2 ** this many cycles.
VARIABLE, SHORT_TIMEOUT, _USUAL_TIMEOUT = "OPENBLAS_THREAD_TIMEOUT", "18", "28"
_STILL_SPINNING = (
    "OpenBLAS cannot be restarted safely, so its idle threads still hold cores. "
    f"Use `tilemul run`, or set {VARIABLE}={SHORT_TIMEOUT}."
)


def _restart(timeout: str) -> bool:
    """Copies that load later, such as SciPy's, read the variable themselves."""
    os.environ[VARIABLE] = timeout
    # threadpoolctl's search for libraries holds the dynamic loader's lock and waits for the GIL.
    # Another thread may do the reverse, and deadlock.
    if len(sys._current_frames()) > 1:
        return False
    copies = threadpoolctl.ThreadpoolController().select(internal_api="openblas").info()
    threaded = [copy for copy in copies if copy["threading_layer"] == "pthreads"]
    return all([_native.restart_openblas(copy["filepath"]) for copy in threaded])


def _restore() -> None:
    if os.environ.get(VARIABLE) == SHORT_TIMEOUT:
        _restart(_USUAL_TIMEOUT)
        del os.environ[VARIABLE]


def shorten_timeout(undoing: ExitStack) -> str | None:
    """Returns a remark if a loaded copy keeps its long timeout."""
    if os.environ.get(VARIABLE) or sys.platform == "win32":  # there its idle threads never spin
        return None
    undoing.callback(_restore)
    return None if _restart(SHORT_TIMEOUT) else _STILL_SPINNING
