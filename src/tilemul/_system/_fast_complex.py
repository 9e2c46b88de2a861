"""The switch for the 3M method."""

from __future__ import annotations

import itertools
import threading
import weakref

from tilemul import _native

_lock = threading.RLock()
_numbers = itertools.count()
# Those that may yet be undone, oldest first.
_switches: weakref.WeakValueDictionary[int, Switch] = weakref.WeakValueDictionary()


class Switch:
    """What `fast_complex` returns. As a context manager, it undoes itself at the end."""

    def __init__(self, enabled: bool) -> None:
        with _lock:
            self._number, self._before = next(_numbers), _native.fast_complex()
            _switches[self._number] = self
            _native.set_fast_complex(enabled)

    def __enter__(self) -> None:
        if self._number not in _switches:
            raise RuntimeError("this `with` block has ended; call fast_complex() again")

    def __exit__(self, *_: object) -> None:
        with _lock:
            _switches.pop(self._number, None)
            # Blocks in several threads can end in any order, and the last must restore the setting
            # that the first found.
            later = [switch for number, switch in _switches.items() if number > self._number]
            if later:
                later[0]._before = self._before
            else:
                _native.set_fast_complex(self._before)

    def __repr__(self) -> str:
        return f"<tilemul.fast_complex: {'on' if _native.fast_complex() else 'off'}>"


def fast_complex(enabled: bool = True) -> Switch:
    """Compute large complex products from three real products in place of four (the 3M method).

    The call takes effect at once, for all threads. Used in a `with` statement, it puts the earlier
    setting back when the block ends.

    It is off by default. Relative to the magnitude of a result, its error is about as small as
    usual, but an imaginary part that is far smaller than the real part loses its digits.

    Args:
        enabled: Whether to turn the method on or off.

    Returns:
        A context manager, which may be ignored.

    Examples:
        >>> z = np.full((64, 64), 1 + 2j)
        >>> with tm.fast_complex():
        ...     np.allclose(tm.matmul(z, z), z @ z)
        True
        >>> tm.config()["fast_complex"]
        False
    """
    if enabled not in (True, False):
        raise TypeError(f"enabled must be True or False, not {enabled!r}")
    return Switch(bool(enabled))
