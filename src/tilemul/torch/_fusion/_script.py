"""The source of a replay: a straight-line Python function that stands for one traced call."""

from __future__ import annotations

import ast
import itertools
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NoReturn


class Refusal(BaseException):
    """The call cannot be traced. It is no `Exception`, which the traced code might catch."""


class Script:
    """Its lines lie in levels. Level 0 has the reads and guards that need nothing computed, and
    each later one has PyTorch's operators, the guards on their results, and then one program."""

    def __init__(self) -> None:
        self.levels: list[list[str]] = [[], []]
        # (owner, key, value): guards on classes, functions and globals, which all modules share.
        self.shared_items: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.distinct: list[str] = []  # the names of objects of which no two may be the same
        self.refusal: str | None = None
        # The level whose first line changes something that the caller can see. From there on, the
        # module's own code can no longer take over.
        self.committed_level: int | None = None
        self.numbers = itertools.count()
        self._constants: dict[str, Any] = {"inf": math.inf, "nan": math.nan}
        self._constant_names: dict[int, str] = {}
        self._variables: dict[str, str] = {}
        self._conditions: set[str] = set()

    def constant(self, value: Any) -> str:
        if value is None or type(value) is bool:
            return repr(value)
        if id(value) not in self._constant_names:
            self._constant_names[id(value)] = name = f"c{next(self.numbers)}"
            self._constants[name] = value
        return self._constant_names[id(value)]

    def is_constant(self, name: str) -> bool:
        return name in self._constants or name in ("None", "True", "False")

    def value_of(self, constant: str) -> Any:
        return self._constants[constant] if constant[0] == "c" else ast.literal_eval(constant)

    def new_variable(self) -> str:
        return f"v{next(self.numbers)}"

    def assign(self, expression: str, level: int) -> str:
        self.levels[level].append(f"{(name := self.new_variable())} = {expression}")
        return name

    def read(self, expression: str, level: int = 0) -> str:
        """A variable for an expression without side effects, which is evaluated only once."""
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            self._variables[expression] = self.assign(expression, level)
        return self._variables[expression]

    def require(self, condition: str, level: int = 0) -> None:
        """Adds a guard."""
        if condition in self._conditions:
            return
        if self.committed_level is not None and level >= self.committed_level:
            refuse("it uses one of PyTorch's results after it has written to a tensor in place")
        self._conditions.add(condition)
        self.levels[level].append(f"if not ({condition}): return MISS")

    def compile(self, parameters: str, lines: Iterable[str], **names: Any) -> Callable[..., Any]:
        source = "\n ".join([f"def replay({parameters}):", *lines])
        namespace = self._constants | names
        exec(compile(source, "<tilemul replay>", "exec"), namespace)
        function: Callable[..., Any] = namespace.pop("replay")  # which leaves no cycle
        function.__doc__ = source
        return function


CURRENT: ContextVar[Script] = ContextVar("script")
script = CURRENT.get


def refuse(reason: str) -> NoReturn:
    """The reason is kept too, since a bare `except` or a `finally` may swallow the exception."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    traced = next((frame for frame in frames if type(frame.f_globals) is not dict), None)
    if traced:  # only traced code has globals of another class
        reason += f" ({os.path.basename(traced.f_code.co_filename)}, line {traced.f_lineno})"
    script().refusal = script().refusal or reason
    raise Refusal(reason)
