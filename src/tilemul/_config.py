"""What this installation is, and what it runs on."""

from __future__ import annotations

import os
import platform
from functools import cache
from typing import Any

from tilemul import _native
from tilemul._tuning import _store
from tilemul._version import __version__

_FOLDER = os.path.dirname(os.path.abspath(_native.__file__))
_SCRATCH_BYTES = 16 << 20


@cache
def _cpu_model() -> str:
    fields: dict[str, str] = {}
    try:
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                if not line.strip():  # the first processor speaks for all
                    break
                name, _, value = line.partition(":")
                fields[name.strip()] = value.strip()
    except OSError:
        pass
    # Virtual machines give many processors one name, so the numbers count too.
    numbers = [fields[x] for x in ("cpu family", "model", "CPU part") if x in fields]
    name = fields.get("model name") or platform.machine()
    return f"{name} ({'/'.join(numbers)})" if numbers else name


@cache
def tuning_device() -> str:
    return f"{_cpu_model()}, {_native.isa}"


def config() -> dict[str, Any]:
    """The version, processor, instruction set, threads and tuning file in use."""
    return {
        "version": __version__,
        "cpu": _cpu_model(),
        "isa": _native.isa,
        "vector_bytes": _native.vector_bytes,
        "threads": _native.get_num_threads(),
        "max_scratch_bytes_per_thread": _SCRATCH_BYTES,
        "tuning_file": _store.path() if _store.enabled() else None,
    }


def get_include() -> str:
    """The folder of tilemul.h."""
    return os.path.join(_FOLDER, "include")


def get_library_dir() -> str:
    """The folder of the C library, to link with `-ltilemul`."""
    return os.path.join(_FOLDER, "lib")
