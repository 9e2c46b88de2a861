"""What traced code gets for each kind of object, and what happens when it calls one."""

from __future__ import annotations

import collections
import functools
import types
from typing import Any

import numpy as np
import torch

from tilemul.torch._fusion import _builtins, _containers, _operators
from tilemul.torch._fusion._builtins import RULES
from tilemul.torch._fusion._containers import Container
from tilemul.torch._fusion._functions import Function
from tilemul.torch._fusion._instances import construct
from tilemul.torch._fusion._objects import (
    METHODS,
    Proxy,
    Traced,
    class_attribute,
    traced_of,
    tracer,
    wrap,
    wrap_constant,
)
from tilemul.torch._fusion._script import refuse, script
from tilemul.torch._fusion._sizes import new_attribute
from tilemul.torch._fusion._tensors import PLAIN, TracedQuantizedWeight, TracedTensor
from tilemul.torch._fusion._values import SCALARS, SINGLETONS, Shape
from tilemul.torch._weights._quantized import QuantizedWeight

# Guards compare these by identity. All other objects may be replaced by their like.
_CODE = type, types.ModuleType, types.BuiltinFunctionType, np.ufunc, *METHODS


def _is_code(real: Any) -> bool:
    """A function with a closure is often made anew for each layer, as a hook is."""
    has_closure = type(real) is types.FunctionType and real.__closure__ and id(real) not in RULES
    return issubclass(type(real), _CODE) and not has_closure


def _scalar_guard(real: Any, name: str) -> str:
    """Equality does not tell -0 from 0, nor know a NaN."""
    constant = script().constant(real)
    is_ambiguous = issubclass(type(real), (float, complex, np.inexact)) and not abs(real) > 0
    is_equal = f"repr({name}) == {repr(real)!r}" if is_ambiguous else f"{name} == {constant}"
    return f"type({name}) is type({constant}) and {is_equal}"


def wrap_any(real: Any, expression: str) -> Any:
    kind, name = type(real), script().read(expression)
    is_constant, known = script().is_constant(name), tracer().known
    require = (lambda _: None) if is_constant else script().require
    if issubclass(kind, SINGLETONS) or _builtins.is_harmless(real):
        require(f"{name} is {script().constant(real)}")
        return real
    if kind in SCALARS or (issubclass(kind, np.generic) and issubclass(kind, SCALARS)):
        require(_scalar_guard(real, name))
        return real
    if _is_code(real) and not is_constant:
        require(f"{name} is {script().constant(real)}")
        return wrap_constant(real)
    if id(real) in known:
        script().require(f"{name} is {known[id(real)].name}")
        return known[id(real)].proxy

    if not (is_constant and (_is_code(real) or kind in (int, tuple, dict, types.FunctionType))):
        script().require(f"type({name}) is {script().constant(kind)}")
    if kind is int:
        return real if is_constant else new_attribute(name, real)
    if kind in (tuple, torch.Size):
        if not is_constant:
            require(f"{script().read(f'len({name})')} == {len(real)}")
        items = (
            wrap_constant(x) if is_constant else wrap(x, f"{name}[{i}]") for i, x in enumerate(real)
        )
        return tuple(items) if kind is tuple else Shape(items)
    if kind is types.MethodType:
        parts = wrap(real.__func__, f"{name}.__func__"), wrap(real.__self__, f"{name}.__self__")
        return types.MethodType(*parts)
    is_container = issubclass(kind, _containers.KINDS)
    make = (
        TracedTensor
        if kind in PLAIN
        else TracedQuantizedWeight
        if issubclass(kind, QuantizedWeight)
        else Function
        if kind is types.FunctionType
        else Container
        if is_container
        else Traced
    )
    known[id(real)] = make(real, name)
    return known[id(real)].proxy


def call_any(traced: Traced, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    real, kind = traced.real, traced.kind
    if torch._C._len_torch_function_stack():
        refuse("it sets a default device")
    if rule := RULES.get(id(real)):
        return rule(*args, **kwargs)
    if isinstance(traced, Function):
        # Once torch.compile has run, this notes each new module. None outlives a trace.
        if (real.__module__, real.__name__) == ("torch._dynamo.mutation_guard", "tag"):
            return None
        return traced.twin(*args, **kwargs)
    if kind is np.ufunc and not kwargs:
        return _builtins.call_ufunc(real, *args)
    if issubclass(kind, type):
        return construct(real, args, kwargs)
    if kind is functools.partial or type(class_attribute(kind, "__call__")) is types.FunctionType:
        return traced.bound(class_attribute(kind, "__call__"))(*args, **kwargs)
    if kind in (types.BuiltinFunctionType, *METHODS) and _operators.is_operator(real):
        return _operators.call(real, args, kwargs)
    receiver = traced_of(args[0]) if args and type(args[0]) is Proxy else None
    if kind in METHODS and isinstance(receiver, Container) and not kwargs:
        return receiver.method(real.__name__, *args[1:])
    refuse(f"it calls {getattr(real, '__name__', f'a {kind.__name__}')}")


def require_distinct() -> None:
    """Objects that were two must not have become one: the code may have compared them by `is`, or
    changed one and then read the other."""
    objects = [x for key, x in tracer().known.items() if key == id(x.real) and not _is_code(x.real)]
    containers = [x for x in objects if isinstance(x, Container) and not x.is_namespace]
    changed = {x.kind for x in containers if x.written or x.appended}
    by_kind = collections.defaultdict(list)
    for each in objects:
        if not isinstance(each, (Container, Function)) or (
            each in containers and each.kind in changed
        ):
            by_kind[each.kind].append(each.name)
    script().distinct = [name for group in by_kind.values() if len(group) > 1 for name in group]
