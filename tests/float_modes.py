"""This thread's floating-point mode, set through the C library."""

import contextlib
import ctypes
import platform
import sys

import pytest

_LIBM = ctypes.CDLL("libm.so.6") if sys.platform == "linux" else None
# The codes of fesetround, and the 32-bit word of fenv_t with the bits that flush subnormals.
_ROUNDINGS, _WORD, _FLUSHING = {
    "x86_64": ({"down": 0x400, "up": 0x800, "to zero": 0xC00}, 7, 0x8040),
    "aarch64": ({"down": 0x800000, "up": 0x400000, "to zero": 0xC00000}, 0, 1 << 24),
}.get(platform.machine(), ({}, 0, 0))

MODES = ["flush", *_ROUNDINGS] if _LIBM and _ROUNDINGS else []
needs_modes = pytest.mark.skipif(not MODES, reason="cannot set the floating-point mode here")


@contextlib.contextmanager
def float_mode(name):
    """One of MODES, or None for the standard one."""
    before, changed = (ctypes.c_uint32 * 16)(), (ctypes.c_uint32 * 16)()
    _LIBM.fegetenv(before), _LIBM.fegetenv(changed)
    if name == "flush":
        changed[_WORD] |= _FLUSHING
        _LIBM.fesetenv(changed)
    elif name is not None:
        _LIBM.fesetround(_ROUNDINGS[name])
    try:
        yield
    finally:
        _LIBM.fesetenv(before)
