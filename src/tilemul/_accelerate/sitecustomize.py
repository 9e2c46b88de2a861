"""Python imports this as it starts the program of `tilemul run`, which puts it on the path.

It waits for the program to import NumPy, because many set the number of threads before they do.
"""

import atexit
import importlib
import os
import sys
from typing import Any


def _accelerate_with_numpy(watch: Any, reports: bool) -> None:
    handles, process = [], os.getpid()

    def accelerate(tilemul: Any) -> None:
        watch.stop()
        handles.append(tilemul.accelerate())
        if not reports:
            tilemul._native.stop_sampling()  # until the program asks for a handle of its own

    def report() -> None:
        if os.getpid() == process:
            text = handles[0].report() if handles else "The program never imported NumPy."
            print(text, file=sys.stderr)

    watch.on_import("tilemul", accelerate)
    watch.on_import("numpy", lambda _: importlib.import_module("tilemul"))
    if reports:
        atexit.register(report)


def _start() -> None:
    watch = importlib.import_module("_imports").Watch()
    del sys.modules["_imports"], sys.modules[__name__]
    sys.path.remove(os.path.dirname(__file__))
    _, has_own, own_path = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if has_own:
        os.environ["PYTHONPATH"] = own_path
    _accelerate_with_numpy(watch, os.environ.pop("_TILEMUL_RUN") == "report")
    importlib.import_module(
        __name__
    )  # the one that this has hidden; Python expects it to be absent


if __name__ == "sitecustomize":
    _start()
