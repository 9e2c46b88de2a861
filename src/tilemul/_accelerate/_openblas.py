"""Makes OpenBLAS's idle threads sleep soon, so that they do not hold the engine's cores."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack

import threadpoolctl

from tilemul import _native

# Idle threads spin for 2 ** this many cycles.
VARIABLE, SHORT_TIMEOUT, _USUAL_TIMEOUT = "OPENBLAS_THREAD_TIMEOUT", "18", "28"


def _restart(timeout: str) -> bool:
    """Copies that load later, such as SciPy's, read the variable themselves."""
    os.environ[VARIABLE] = timeout
    # The search holds the loader's lock and waits for the GIL; another thread may do the reverse.
    if len(sys._current_frames()) > 1:
        return False
    copies = threadpoolctl.ThreadpoolController().select(internal_api="openblas").info()
    threaded = [copy for copy in copies if copy["threading_layer"] == "pthreads"]
    return all([_native.restart_openblas(copy["filepath"]) for copy in threaded])


def _restore() -> None:
    if os.environ.get(VARIABLE) == SHORT_TIMEOUT:
        _restart(_USUAL_TIMEOUT)
        del os.environ[VARIABLE]


def shorten_timeout(undoing: ExitStack) -> bool:
    """False if a loaded copy keeps its long timeout."""
    if os.environ.get(VARIABLE):
        return True
    undoing.callback(_restore)
    return _restart(SHORT_TIMEOUT)
