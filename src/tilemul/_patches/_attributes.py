"""Replaces functions and methods of modules that a program may import later."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from tilemul._patches._imports import ImportHooks

# From a module to each owner and name of an attribute, and what is to replace that.
StandIns = Callable[[Any], Mapping[tuple[Any, str], Any]]


def _put_back(owner: Any, name: str, ours: Any, theirs: Any) -> None:
    if vars(owner).get(name) is ours:  # or the program has changed it since
        setattr(owner, name, theirs)


def replace(undoing: ExitStack, by_module: Mapping[str, StandIns]) -> None:
    """Now, or when the program imports each module."""

    def replace_in(stand_ins_for: StandIns, module: Any) -> None:
        for (owner, name), ours in stand_ins_for(module).items():
            undoing.callback(_put_back, owner, name, ours, vars(owner)[name])
            setattr(owner, name, ours)

    hooks = ImportHooks()
    undoing.callback(hooks.remove)
    for name, stand_ins_for in by_module.items():
        hooks.on_import(name, functools.partial(replace_in, stand_ins_for))
