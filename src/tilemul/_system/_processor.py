"""Which processor this is."""

from __future__ import annotations

import platform
import sys
from contextlib import suppress
from functools import cache
from itertools import takewhile

from tilemul import _native


@cache
def cpu_model() -> str:
    if sys.platform == "win32":
        import winreg

        path = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            brand = winreg.QueryValueEx(key, "ProcessorNameString")[0].strip()
            kind = winreg.QueryValueEx(key, "Identifier")[0].split()  # "AMD64 Family 25 Model 1"
        return f"{brand} ({'/'.join(kind[2:5:2])})"
    fields: dict[str, str] = {}
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in takewhile(str.strip, lines):  # the first processor speaks for all
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    # Virtual machines give many processors one name, so the numbers count too.
    numbers = [fields[x] for x in ("cpu family", "model", "CPU part") if x in fields]
    name = fields.get("model name") or platform.machine()
    return f"{name} ({'/'.join(numbers)})" if numbers else name


@cache
def tuning_device() -> str:
    return f"{cpu_model()}, {_native.isa}"
