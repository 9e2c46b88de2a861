"""Python's own functions in traced code: those that may see proxies, and stand-ins for others."""

from __future__ import annotations

import builtins
import collections
import contextlib
import contextvars
import dataclasses
import functools
import inspect
import itertools
import math
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from tilemul.torch._fusion._containers import Container, copy_of
from tilemul.torch._fusion._functions import Function
from tilemul.torch._fusion._objects import (
    ABSENT,
    Proxy,
    class_attribute,
    traced_of,
    tracer,
    wrap,
    wrap_constant,
)
from tilemul.torch._fusion._script import refuse, script
from tilemul.torch._fusion._sizes import Size
from tilemul.torch._fusion._values import Shape, expression_of, mapped, real_of

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[int, Callable[..., Any]] = {}  # by the id of the function that they stand for
_REPLACED: list[Any] = []  # keeps those ids from being used again

_BUILT_IN = """abs all any bool bytes complex dict divmod enumerate filter float frozenset getattr
    hasattr iter list map max min next pow range reversed round set setattr slice sorted str
    sum tuple zip int"""
# These have no side effects, and reach their arguments only in ways that a proxy sees.
_HARMLESS = {
    id(function)
    for function in (
        *(getattr(builtins, name) for name in _BUILT_IN.split()),
        *(x for module in (math, operator, itertools) for x in vars(module).values()),
        *(functools.partial, functools.reduce, contextlib.nullcontext, collections.OrderedDict),
        *(torch.device, torch.dtype, torch.iinfo, torch.promote_types, torch.can_cast),
    )
    if callable(function) and getattr(function, "__name__", "_")[0] != "_"
}


def is_harmless(real: Any) -> bool:
    kind = type(real)
    if issubclass(kind, type) and issubclass(real, (BaseException, np.number)):
        return True
    return id(real) in _HARMLESS or kind is types.UnionType


def stands_for(*functions: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _REPLACED.extend(functions)
        RULES.update(dict.fromkeys(map(id, functions), rule))
        return rule

    return register


def always(result: Any, *functions: Any) -> None:
    stands_for(*functions)(lambda *_, **__: result)


def query(function: Any, *args: Any) -> Any:
    """Calls a function that only reads the program's state, now and in each replay."""
    arguments = ", ".join(map(expression_of, args))
    return wrap(function(*real_of(args)), f"{script().constant(function)}({arguments})")


def queries(*functions: Any) -> None:
    for function in functions:
        stands_for(function)(functools.partial(query, function))


always(NotImplemented, object.__eq__, object.__ne__)  # Python then compares the proxies' identity


always(None, object.__init__)


@stands_for(isinstance)
def _isinstance(value: Any, kinds: Any) -> bool:
    return isinstance(real_of(value), real_of(kinds))


@stands_for(issubclass)
def _issubclass(kind: Any, kinds: Any) -> bool:
    return issubclass(real_of(kind), real_of(kinds))


@stands_for(callable)
def _callable(value: Any) -> bool:
    return callable(real_of(value))


@stands_for(type)
def _type(value: Any) -> Any:
    return wrap_constant(type(real_of(value)))


@stands_for(len)
def _len(value: Any) -> Any:
    return traced_of(value).special("__len__") if type(value) is Proxy else len(value)


@stands_for(vars)
def _vars(value: Any) -> Any:
    return value.__dict__


@stands_for(id)
class _Identity:
    """It serves only as a key, so that a trace holds for other objects too."""

    def __init__(self, value: Any) -> None:
        if type(value) is not Proxy or isinstance(traced_of(value), (Container, Function)):
            refuse("it asks for an id")
        self._traced = traced_of(value)

    def __hash__(self) -> int:
        return id(self._traced.real)

    def __eq__(self, other: object) -> bool:
        return (
            self._traced is other._traced if type(other) is _Identity else refuse("it uses an id")
        )

    def __repr__(self) -> str:
        refuse("it uses an id")


@stands_for(contextvars.ContextVar.get)
def _get_variable(variable: Any, *default: Any) -> Any:
    values = tracer().context.get(variable)
    return values[-1] if values else query(contextvars.ContextVar.get, variable, *default)


@stands_for(contextvars.ContextVar.set)
def _set_variable(variable: Any, value: Any) -> _Token:
    """The replay has nothing to do, provided that the code resets it."""
    values = tracer().context.setdefault(variable, [])
    values.append(value)
    tracer().final_checks.append(lambda: refuse("it sets a context variable") if values else None)
    return _Token(len(values) - 1)


@dataclasses.dataclass
class _Token:
    depth: int


@stands_for(contextvars.ContextVar.reset)
def _reset_variable(variable: Any, token: Any) -> None:
    if type(token) is not _Token or len(tracer().context.get(variable, ())) != token.depth + 1:
        refuse("it resets a context variable")
    tracer().context[variable].pop()


@stands_for(object.__hash__, contextvars.ContextVar.__hash__)
def _hash(value: Any) -> int:
    return id(traced_of(value))


@stands_for(object.__getattribute__)
def _getattribute(value: Any, name: str) -> Any:
    if (found := traced_of(value).ordinary_attribute(name)) is ABSENT:
        raise AttributeError(name)
    return found


@stands_for(object.__setattr__, types.SimpleNamespace.__setattr__)
def _setattr(target: Any, name: str, value: Any) -> None:
    traced_of(target).set_attribute(name, value)


@stands_for(functools.partial.__call__)
def _call_partial(partial: Any, /, *args: Any, **kwargs: Any) -> Any:
    return partial.func(*partial.args, *args, **{**partial.keywords, **kwargs})


@stands_for(inspect.signature)
def _signature(function: Any) -> inspect.Signature:
    plain = function.__func__ if type(function) is types.MethodType else function
    if type(plain) is not Proxy or not isinstance(traced := traced_of(plain), Function):
        refuse("it asks for the signature of what is no plain function")
    _ = traced.twin  # which guards its code
    parameters = inspect.signature(real_of(function)).parameters.values()
    return inspect.Signature([inspect.Parameter(each.name, each.kind) for each in parameters])


@stands_for(torch.Size)
def _size(sizes: Any = ()) -> Shape:
    return Shape(x if type(x) is Size else operator.index(x) for x in sizes)


@stands_for(torch.finfo)
def _finfo(dtype: torch.dtype) -> torch.finfo:
    return torch.finfo(dtype)


def call_ufunc(ufunc: np.ufunc, *args: Any) -> Any:
    """As in `np.sqrt(features)`."""
    numbers = mapped(list(map(copy_of, args)), lambda x: int(x) if type(x) is Size else x)
    if not all(issubclass(type(x), (int, float, np.number)) for x in numbers):
        refuse(f"it calls NumPy's {ufunc.__name__}")
    return ufunc(*numbers)


@stands_for(super)
class _Super:
    def __init__(self, *args: Any) -> None:
        if not args:  # as Python does, it looks into the method that calls it
            frame = sys._getframe(1)
            while "__class__" not in frame.f_code.co_freevars and frame.f_back:
                frame = frame.f_back
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        object.__setattr__(self, "arguments", args)

    def __getattribute__(self, name: str) -> Any:
        after, proxy = object.__getattribute__(self, "arguments")
        traced = traced_of(proxy)
        if issubclass(traced.kind, type):
            refuse("it calls super() in a class method")
        if (found := class_attribute(traced.kind, name, real_of(after))) is ABSENT:
            raise AttributeError(f"'super' object has no attribute '{name}'")
        return traced.bound(found)
