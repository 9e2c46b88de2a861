"""The number of threads, set directly or through threadpoolctl."""

from __future__ import annotations

import operator
import os

import threadpoolctl

from tilemul import _native
from tilemul._system._warnings import warn

MAX_THREADS = 1024


def set_num_threads(n: int) -> None:
    """Set the most threads that a product may use, for the whole process.

    The number of threads never changes the bits of a result.

    Args:
        n: A number from 1 to 1024. It includes the calling thread.

    Examples:
        >>> before = tm.get_num_threads()
        >>> tm.set_num_threads(1)
        >>> tm.get_num_threads()
        1
        >>> tm.set_num_threads(before)
    """
    if not 1 <= operator.index(n) <= MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {MAX_THREADS}, not {n}")
    _native.set_num_threads(operator.index(n))


def get_num_threads() -> int:
    """Get the most threads that a product may use.

    It starts as `TILEMUL_NUM_THREADS` or else `OMP_NUM_THREADS`. Without either, it is the number
    of CPUs that the process may run on, capped by its cgroup's CPU quota, rounded up.

    Returns:
        The number of threads, including the calling one.

    Examples:
        >>> tm.get_num_threads() >= 1
        True
    """
    return _native.get_num_threads()


def _check_variables() -> None:
    """Warns of a number of threads that the core ignores. It reads the variables in this order."""
    for name in "TILEMUL_NUM_THREADS", "OMP_NUM_THREADS":
        if _native.threads_in_variable(name):
            return
        if text := os.environ.get(name, "").strip():
            message = f"tilemul ignores {name}={text!r}: it is no number from 1 to {MAX_THREADS}"
            warn(message, RuntimeWarning)


class TilemulController(threadpoolctl.LibController):  # type: ignore[misc]
    user_api = internal_api = "tilemul"
    filename_prefixes = ("libtilemul",)

    def get_num_threads(self) -> int:
        return get_num_threads()

    def set_num_threads(self, num_threads: int) -> None:
        set_num_threads(min(max(num_threads, 1), MAX_THREADS))

    def get_version(self) -> str:
        return _native.version


_check_variables()
threadpoolctl.register(TilemulController)
