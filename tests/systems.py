"""What differs between operating systems, for the tests."""

import ctypes
import mmap
import os
import signal
import sys

import pytest

IS_WINDOWS = sys.platform == "win32"
posix_only = pytest.mark.skipif(IS_WINDOWS, reason="Windows has nothing of the kind")
windows_only = pytest.mark.skipif(not IS_WINDOWS, reason="only Windows has this")


def forbid_page(address):
    """Any access to it crashes from now on."""
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if IS_WINDOWS:
        assert ctypes.windll.kernel32.VirtualProtect(*page, 1, ctypes.byref(ctypes.c_ulong()))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


def press_ctrl_c():
    """Windows calls the C library's handler on another thread, and `os.kill` there just kills."""
    if IS_WINDOWS:
        signal.raise_signal(signal.SIGINT)
    else:
        os.kill(os.getpid(), signal.SIGINT)
