"""Runs a Python function's own bytecode, with proxies for its globals, closure and defaults."""

from __future__ import annotations

import builtins
import functools
import sys
import types
from typing import Any

from tilemul.torch._fusion._objects import (
    ABSENT,
    Traced,
    shared_item,
    tracer,
    wrap,
    wrap_constant,
)
from tilemul.torch._fusion._script import refuse, script


class Escape(BaseException):
    """Carries an exception out of traced code, past its handlers."""


def _import(name: str, _globals: Any, _locals: Any, members: Any, level: int) -> Any:
    """Only of a module that is loaded already."""
    if level or shared_item(sys.modules, name) is ABSENT:
        refuse(f"it imports {name}")
    return wrap_constant(sys.modules[name if members else name.partition(".")[0]])


class _Globals(dict[str, Any]):
    """It stays empty, so that the interpreter asks for each name."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={"__import__": _import})
        self._real, self._outer_error = real, sys.exc_info()[1]

    def __missing__(self, name: str) -> Any:
        # An `except` clause looks up its class. Any other error may be due to a proxy.
        error = sys.exc_info()[1]
        is_faithful = isinstance(error, (AttributeError, LookupError, StopIteration))
        if isinstance(error, Exception) and error is not self._outer_error and not is_faithful:
            raise Escape(error)
        for namespace in self._real, vars(builtins):
            if (value := shared_item(namespace, name)) is not ABSENT:
                return wrap_constant(value)
        raise KeyError(name)


class Function(Traced):
    def _part(self, path: str, owner: Any, key: str) -> Any:
        """What a function holds is as shared as the function is."""
        if script().is_constant(self.name):
            return wrap_constant(shared_item(owner, key))
        return wrap(owner[key] if type(owner) is dict else getattr(owner, key), self.name + path)

    @functools.cached_property
    def twin(self) -> types.FunctionType:
        real = self.real
        if script().is_constant(self.name):
            shared_item(real, "__code__")
        else:
            for key in "__code__", "__globals__":
                script().require(f"{self.name}.{key} is {script().constant(getattr(real, key))}")
        held = [
            self._part(f".__closure__[{i}].cell_contents", cell, "cell_contents")
            for i, cell in enumerate(real.__closure__ or ())
        ]
        cells, names = tuple(map(types.CellType, held)), _Globals(real.__globals__)
        twin = types.FunctionType(real.__code__, names, real.__name__, None, cells)
        if real.__defaults__:
            twin.__defaults__ = self._part(".__defaults__", real, "__defaults__")
        if named := real.__kwdefaults__:
            if script().is_constant(self.name):
                shared_item(real, "__kwdefaults__")
            twin.__kwdefaults__ = {
                x: self._part(f".__kwdefaults__[{x!r}]", named, x) for x in named
            }

        def check_nothing_was_assigned() -> None:
            is_kept = (cell.cell_contents is x for cell, x in zip(cells, held, strict=True))
            if len(names) > 1 or not all(is_kept):
                refuse(f"{real.__name__} assigns to a global or nonlocal variable")

        tracer().final_checks.append(check_nothing_was_assigned)
        return twin
