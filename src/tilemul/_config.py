"""What this installation is, and what it runs on."""

from __future__ import annotations

import os
import sys
from typing import Any

from tilemul import _native
from tilemul._system._processor import cpu_model
from tilemul._tuning import _store

_FOLDER = os.path.dirname(os.path.abspath(_native.__file__))
_SCRATCH_BYTES = 16 << 20


def config() -> dict[str, Any]:
    """Describe this installation and its present settings. `tilemul info` prints them too.

    The keys are:

    - `version`: the version of tilemul.
    - `cpu`: the model of the processor.
    - `isa`: the instruction set of the kernels in use, such as `"avx2"`.
    - `dot_products`: the dot-product instructions for integers and bfloat16 that can be used.
    - `vector_bytes`: the width of the instruction set's vectors.
    - `threads`: the value of `get_num_threads()`.
    - `fast_complex`: whether `fast_complex` is on.
    - `max_scratch_bytes_per_thread`: the most scratch memory that one thread keeps.
    - `tuning_file`: the path of the file that `tune` writes, or `None` if its use is turned off.

    Returns:
        A new dict. Changing it changes no setting.

    Examples:
        >>> tm.config()["threads"] == tm.get_num_threads()
        True
    """
    return {
        "version": _native.version,
        "cpu": cpu_model(),
        "isa": _native.isa,
        "dot_products": _native.dot_products(),
        "vector_bytes": _native.vector_bytes,
        "threads": _native.get_num_threads(),
        "fast_complex": _native.fast_complex(),
        "max_scratch_bytes_per_thread": _SCRATCH_BYTES,
        "tuning_file": _store.path() if _store.enabled() else None,
    }


def get_include() -> str:
    """Find the C header `tilemul.h`, to compile a program against the C interface.

    Returns:
        The path of the header's folder, for the compiler's option `-I`.

    Examples:
        >>> import os
        >>> "tilemul.h" in os.listdir(tm.get_include())
        True
    """
    return os.path.join(_FOLDER, "include")


def get_library_dir() -> str:
    """Find the C library, to link a program with `-ltilemul`.

    Returns:
        The path of the library's folder, for the linker's option `-L`.

    Examples:
        >>> import os
        >>> any("tilemul" in name for name in os.listdir(tm.get_library_dir()))
        True
    """
    # Windows finds a DLL only beside the module that needs it.
    return _FOLDER if sys.platform == "win32" else os.path.join(_FOLDER, "lib")
