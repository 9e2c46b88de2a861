"""Python imports this as it starts the program of `tilemul run`, which puts it on the path."""

import os
import sys


def _start() -> None:
    del sys.modules[__name__]
    _, has_own, own_path = os.environ.pop("PYTHONPATH").partition(os.pathsep)
    if has_own:
        os.environ["PYTHONPATH"] = own_path
    reports, fast_complex = [
        os.environ.pop(name, "") for name in ("_TILEMUL_REPORT", "_TILEMUL_FAST_COMPLEX")
    ]
    __import__("_startup").start_program(reports, bool(fast_complex))
    __import__(__name__)  # the user's own sitecustomize; Python ignores the ImportError if none


if __name__ == "sitecustomize":
    _start()
