"""What Python's own library lacks on Windows."""

from __future__ import annotations

import ctypes
import signal
import struct
import subprocess
import sys
from collections.abc import Mapping, Sequence
from ctypes.wintypes import DWORD, HANDLE

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_advapi32 = ctypes.WinDLL("advapi32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = HANDLE

_ACCESS_LIST = 4  # DACL_SECURITY_INFORMATION
_EXTENDED_LIMITS = 9  # JobObjectExtendedLimitInformation
_KILL_ON_CLOSE, _SILENT_BREAKAWAY = 0x2000, 0x1000


def copy_access_list(source: str, target: str) -> None:
    descriptor, size = ctypes.create_string_buffer(1 << 17), DWORD()  # a list has at most 64 KiB
    if not (
        _advapi32.GetFileSecurityW(
            source, _ACCESS_LIST, descriptor, len(descriptor), ctypes.byref(size)
        )
        and _advapi32.SetFileSecurityW(target, _ACCESS_LIST, descriptor)
    ):
        raise ctypes.WinError(ctypes.get_last_error())


def run_in_place(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Stands in for `exec`, which Windows lacks, and returns the program's exit status.

    Ctrl-C is the program's to handle. If this process is killed, the program ends too, but not the
    processes that it has started.
    """
    for number in signal.SIGINT, signal.SIGBREAK:
        signal.signal(number, lambda *_: None)
    job = HANDLE(_kernel32.CreateJobObjectW(None, None))
    limits = struct.pack("16xI124x", _KILL_ON_CLOSE | _SILENT_BREAKAWAY)
    _kernel32.SetInformationJobObject(job, _EXTENDED_LIMITS, limits, len(limits))
    program = subprocess.Popen(command, env=environment, close_fds=False)
    _kernel32.AssignProcessToJobObject(job, HANDLE(program._handle))  # type: ignore[attr-defined]
    return ctypes.c_int32(program.wait()).value  # `sys.exit` takes no unsigned one
