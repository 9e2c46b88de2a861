"""Keeps a program's files, such as a `random.py`, out of the imports of the `tilemul` command.

It acts when it is imported, before anything else of tilemul, and does nothing in other processes.
"""

import os
import sys


def _put_the_standard_library_first() -> None:
    # While Python imports the package of `-m`, that flag stands in the place of the program's name.
    name = sys.argv[0] if sys.argv else ""
    if name == "-m" and sys.orig_argv[-len(sys.argv)].rpartition("-m")[2] == "tilemul":
        if not getattr(sys.flags, "safe_path", sys.flags.isolated):
            sys.path.append(sys.path.pop(0))  # the working folder
    elif os.path.basename(name) not in ("tilemul", "tilemul.exe"):
        return
    standard = os.path.dirname(os.__file__)
    if sys.platform == "win32":
        sys.path[:0] = standard, os.path.join(sys.base_exec_prefix, "DLLs")
    else:
        sys.path[:0] = standard, os.path.join(standard, "lib-dynload")


_put_the_standard_library_first()
