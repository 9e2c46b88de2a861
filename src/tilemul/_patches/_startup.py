"""Accelerates the program of `tilemul run`, and its workers. They import this file by itself.

It waits for the program to import NumPy, because many set the number of threads before they do.
Until then it loads no module that could hide a file of the program's.
"""

from __future__ import annotations

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(__file__)
_STANDARD = os.path.dirname(os.__file__)
_EXTENSIONS = (
    os.path.join(sys.base_exec_prefix, "DLLs")
    if sys.platform == "win32"
    else os.path.join(_STANDARD, "lib-dynload")
)
# opt_einsum would otherwise be imported in the midst of some product.
_NEEDED = "tilemul", "threadpoolctl", "opt_einsum"
# The modules that prepare a new worker, for multiprocessing and for its two well-known forks.
_SPAWNERS = [
    f"{package}.spawn"
    for package in (
        "multiprocessing",
        "multiprocess",
        "loky.backend",
        "joblib.externals.loky.backend",
    )
]


def _shadowed(our_path: list[str]) -> set[str]:
    """The modules that tilemul may need, and for which the program has files of its own."""
    from importlib.machinery import PathFinder  # NumPy has loaded it

    def origin(name: str, path: list[str]) -> str | None:
        spec = PathFinder.find_spec(name, path)
        return spec.origin if spec else None

    ahead = sys.path[: sys.path.index(_STANDARD)] if _STANDARD in sys.path else sys.path
    ahead = [entry for entry in ahead if os.path.exists(entry or ".")]
    present = [name for name in {*sys.stdlib_module_names, *_NEEDED} if origin(name, ahead)]
    return {name for name in present if origin(name, sys.path) != origin(name, our_path)}


def _take_modules(packages: set[str]) -> dict[str, Any]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _import_tilemul(our_path: list[str]) -> None:
    """If the program has a `random.py`, say, it and tilemul each get their own `random`."""
    shadowed = _shadowed(our_path)
    if not shadowed:
        __import__("tilemul")
        return
    programs_path, programs_modules = sys.path, _take_modules(shadowed)
    sys.path = our_path + programs_path
    try:
        for name in _NEEDED:
            __import__(name)
    finally:
        _take_modules(shadowed)
        sys.modules.update(programs_modules)
        sys.path = programs_path


def _accelerate_with_numpy(
    hooks: Any, our_path: list[str], options: dict[str, Any], is_worker: bool
) -> list[Any]:
    """The list gets the handle, once there is one."""
    handles: list[Any] = []
    process, started = os.getpid(), time.perf_counter()

    def accelerate(tilemul: Any) -> None:
        if handles or not hasattr(tilemul, "_native"):  # or it is the program's own `tilemul.py`
            return
        hooks.remove()
        is_forked = os.getpid() != process
        handles.append(
            tilemul._accelerate._handle.for_run(is_worker or is_forked, started, **options)
        )

    hooks.on_import("tilemul", accelerate)
    if not handles:
        hooks.on_import("numpy", lambda _: _import_tilemul(our_path))
    return handles


class _WorkerStart:
    """Unpickling this calls `start_worker`."""

    def __init__(self, *arguments: Any) -> None:
        self._call = f"start_worker(*{arguments!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        code = f"import sys; sys.path.insert(0, {_FOLDER!r}); __import__('_startup').{self._call}"
        return exec, (code, {})


def _follow_into_workers(spawn: Any, our_path: list[str], options: dict[str, Any]) -> None:
    """A new worker first unpickles its preparation data, and ignores the keys that it lacks."""
    prepare = getattr(spawn, "get_preparation_data", None)
    if not prepare or not hasattr(spawn, "get_executable"):
        return
    python = sys.executable

    def get_preparation_data(*arguments: Any, **named: Any) -> Any:
        data = prepare(*arguments, **named)
        runs_this_python = os.fsdecode(spawn.get_executable() or "") == python
        programs_path = [x for x in data.get("sys_path", sys.path) if type(x) is str]
        start = _WorkerStart(our_path, options, programs_path)
        return data | {"tilemul": start} if runs_this_python else data

    spawn.get_preparation_data = get_preparation_data


def _start(our_path: list[str] | None, options: dict[str, Any]) -> tuple[list[str], list[Any]]:
    """A worker gets the path from which the program's own process has imported tilemul."""
    import_hooks = __import__("_imports").ImportHooks
    del sys.modules["_imports"], sys.modules[__name__]
    sys.path.remove(_FOLDER)
    sys.path_importer_cache.pop(_FOLDER, None)
    is_worker = our_path is not None
    path = our_path or [_STANDARD, _EXTENSIONS, *sys.path]
    hooks = import_hooks()
    for name in _SPAWNERS:
        hooks.on_import(name, lambda spawn: _follow_into_workers(spawn, path, options))
    return path, _accelerate_with_numpy(import_hooks(), path, options, is_worker)


def start_worker(our_path: list[str], options: dict[str, Any], programs_path: list[str]) -> None:
    """If NumPy is loaded, this imports tilemul, before the worker has got the program's path."""
    own_path, sys.path = sys.path, [_FOLDER, *programs_path]
    own_path.remove(_FOLDER)
    try:
        _start(our_path, options)
    finally:
        sys.path = own_path


def start_program(reports: str, fast_complex: bool) -> None:
    """`reports` is a folder for the workers' profiles, or empty if there is to be no report."""
    our_path, handles = _start(None, {"reports": reports, "fast_complex": fast_complex})
    process = os.getpid()

    def report() -> None:
        if os.getpid() != process:
            return
        has_folder = os.path.isdir(reports)  # the program may have cleaned it away
        try:
            if not handles and has_folder and os.listdir(reports):
                _import_tilemul(our_path)
            text = handles[0].report() if handles else "The program never imported NumPy."
        finally:
            if has_folder:
                _remove_folder(reports)
        print(text, file=sys.stderr)

    if reports:
        atexit.register(report)


def _remove_folder(folder: str) -> None:
    moved = f"{folder}-ended"  # so that workers which still run add no file to it
    try:
        os.rename(folder, moved)
    except PermissionError:  # on Windows, while such a worker has its file open
        return
    for name in os.listdir(moved):
        os.remove(os.path.join(moved, name))
    os.rmdir(moved)
