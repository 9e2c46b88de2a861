"""`tilemul run`: this process becomes a new Python, which runs the program itself."""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile

from tilemul import _patches
from tilemul._cli._arguments import UsageError
from tilemul._patches import _openblas


def _python_flags() -> list[str]:
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if sys.orig_argv[-len(sys.argv)] == "tilemul" and flags:  # the last is -m, or such as -um
        flags[-1] = flags[-1].removesuffix("m")
    return [flag for flag in flags if flag != "-"]


def _isolates(program: list[str]) -> bool:
    """Whether Python's flags ahead of the program include -E, -I or -S."""
    words = iter(program)
    for word in words:
        if not (flags := re.fullmatch(r"-(?=\w)([^cmWX]*)(.?)(.*)", word, re.S)):
            break
        if set(flags[1]) & set("EIS"):
            return True
        if flags[2] in ("c", "m"):
            break
        if flags[2] and not flags[3]:  # the next word is this flag's value
            next(words, None)
    return False


def run(options: argparse.Namespace) -> int:
    if not options.program:
        raise UsageError("name a script, or -m and a module")
    if sys.flags.ignore_environment or sys.flags.no_site or _isolates(options.program):
        raise UsageError("Python's flags -E, -I and -S shut it out; call tilemul.accelerate()")
    environment = os.environ.copy()
    # Python finds sitecustomize.py there, which puts these variables back.
    folders = [*_patches.__path__, *filter(None, [environment.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(folders)
    environment["_TILEMUL_REPORT"] = tempfile.mkdtemp(prefix="tilemul-") if options.report else ""
    environment["_TILEMUL_FAST_COMPLEX"] = "1" if options.fast_complex else ""
    environment.setdefault(_openblas.VARIABLE, _openblas.SHORT_TIMEOUT)
    command = [sys.executable, *_python_flags(), *options.program]
    if sys.platform == "win32":
        from tilemul._system._windows import run_in_place

        return run_in_place(command, environment)
    os.execve(sys.executable, command, environment)
