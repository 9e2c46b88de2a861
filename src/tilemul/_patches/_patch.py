"""The one way to apply a patch and to undo it."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Concatenate, Generic, ParamSpec

Arguments = ParamSpec("Arguments")

_lock = threading.RLock()


def _replace_lock() -> None:
    """The thread that held it may not exist in a forked child."""
    global _lock
    _lock = threading.RLock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_replace_lock)


class Patch(Generic[Arguments]):
    """`install` makes the change, and pushes what reverses it onto the stack that it is given."""

    def __init__(self, install: Callable[Concatenate[ExitStack, Arguments], str | None]) -> None:
        self._install = install
        self._undoing = ExitStack()
        self._users = 0
        self.remark: str | None = None  # from `install`: what it could not change

    @property
    def is_in_force(self) -> bool:
        return self._users > 0

    def apply(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> ExitStack:
        """Closing the result undoes this call. The first call installs the patch, with its
        arguments, and the patch stays until all calls are undone, in any order."""
        with _lock:
            if not self._users:
                with ExitStack() as on_failure:
                    on_failure.push(self._undoing)
                    self.remark = self._install(self._undoing, *arguments, **named)
                    on_failure.pop_all()
            self._users += 1
        use = ExitStack()
        use.callback(self._release)
        return use

    def _release(self) -> None:
        with _lock:
            self._users -= 1
            if not self._users:
                self._undoing.close()
