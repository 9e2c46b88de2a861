"""The number of threads, set directly or through threadpoolctl."""

from __future__ import annotations

import importlib.util
import operator

from tilemul import _native

_MAX_THREADS = 1024


def set_num_threads(n: int) -> None:
    """Use at most `n` threads from now on. Results do not depend on it."""
    if not 1 <= operator.index(n) <= _MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {_MAX_THREADS}, not {n}")
    _native.set_num_threads(operator.index(n))


def get_num_threads() -> int:
    """The most threads that a product uses, the caller's included."""
    return _native.get_num_threads()


def _register_with_threadpoolctl() -> None:
    import threadpoolctl

    if not hasattr(threadpoolctl, "register"):  # before 3.2
        return

    class TilemulController(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "tilemul"
        filename_prefixes = ("libtilemul",)

        def get_num_threads(self) -> int:
            return get_num_threads()

        def set_num_threads(self, num_threads: int) -> None:
            set_num_threads(min(max(num_threads, 1), _MAX_THREADS))

        def get_version(self) -> str:
            return _native.version

    threadpoolctl.register(TilemulController)


if importlib.util.find_spec("threadpoolctl") is not None:
    _register_with_threadpoolctl()
