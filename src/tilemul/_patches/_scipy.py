"""The patch of SciPy: stand-ins for the methods in which its sparse products end."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tilemul._patches._imports import ImportHooks

# From the module `scipy.sparse` to each class and name of a method, and what is to replace that.
StandIns = Callable[[Any], dict[tuple[type, str], Any]]


def _put_back(owner: type, name: str, ours: Any, theirs: Any) -> None:
    if vars(owner).get(name) is ours:  # or the program has changed it since
        setattr(owner, name, theirs)


def replace_products(undoing: ExitStack, stand_ins_for: StandIns) -> None:
    """Now, or when the program imports `scipy.sparse`."""

    def replace(sparse: Any) -> None:
        for (owner, name), ours in stand_ins_for(sparse).items():
            undoing.callback(_put_back, owner, name, ours, vars(owner)[name])
            setattr(owner, name, ours)

    hooks = ImportHooks()
    undoing.callback(hooks.remove)
    hooks.on_import("scipy.sparse", replace)
