"""What this installation is, and what it runs on."""

from __future__ import annotations

import os
from typing import Any

from tilemul import _native
from tilemul._system._processor import cpu_model
from tilemul._tuning import _store

_FOLDER = os.path.dirname(os.path.abspath(_native.__file__))
_SCRATCH_BYTES = 16 << 20


def config() -> dict[str, Any]:
    """The version, processor, instruction set, threads and tuning file in use."""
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
    """The folder of tilemul.h."""
    return os.path.join(_FOLDER, "include")


def get_library_dir() -> str:
    """The folder of the C library, to link with `-ltilemul`."""
    return os.path.join(_FOLDER, "lib")
