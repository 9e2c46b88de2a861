"""Proxies: what traced code gets in place of every object that exists outside the call.

The code itself runs in Python's own interpreter. Each thing that it learns through a proxy becomes
a read and a guard in the script, and each change is put off until the replay's end. Whatever a
proxy cannot follow is refused, so nothing reaches the real objects.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from tilemul.torch._fusion._script import refuse, script

ABSENT: Any = object()
METHODS = types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType

_LABELS = "__name__", "__qualname__", "__module__", "__doc__"
_MOST_STEPS = 50_000
_IMMUTABLE_TYPE = 1 << 8  # of `type.__flags__`
_FIELD = type(namedtuple("_", "field").field)  # type: ignore[attr-defined]
# Built-in classes whose attributes are found as those of any object are.
_ORDINARY = {
    *(object, dict, OrderedDict, defaultdict, list, tuple, set, frozenset, type, ContextVar),
    *(functools.partial, types.ModuleType, types.SimpleNamespace, types.MappingProxyType),
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
}


@dataclasses.dataclass
class Tracer:
    """The objects that one trace has met. `wrap` and `call` know all their kinds."""

    wrap: Callable[[Any, str], Any]  # from an object and its expression to what traced code gets
    call: Callable[[Traced, tuple[Any, ...], dict[str, Any]], Any]
    rules: dict[int, Callable[..., Any]]  # by the id of the function or descriptor they stand for
    known: dict[int, Traced] = dataclasses.field(default_factory=dict)
    wrapped: dict[str, Any] = dataclasses.field(default_factory=dict)  # by expression
    # The changes that are put off: a format for a line, and the values that go into it.
    changes: list[tuple[str, tuple[Any, ...]]] = dataclasses.field(default_factory=list)
    # The values that the code has given each context variable, and not yet reset.
    context: dict[Proxy, list[Any]] = dataclasses.field(default_factory=dict)
    steps: int = 0  # how often the code has asked for an object
    final_checks: list[Callable[[], None]] = dataclasses.field(default_factory=list)


CURRENT: ContextVar[Tracer] = ContextVar("tracer")
tracer = CURRENT.get


def wrap(real: Any, expression: str) -> Any:
    state = tracer()
    state.steps += 1
    if state.steps > _MOST_STEPS:  # it may be waiting for a change that no proxy would show
        refuse("it is too long")
    if expression not in state.wrapped:
        state.wrapped[expression] = state.wrap(real, expression)
    return state.wrapped[expression]


def wrap_constant(real: Any) -> Any:
    return wrap(real, script().constant(real))


def shared_item(owner: Any, key: str) -> Any:
    """An entry of a dictionary or a class, or else an attribute. It is guarded by its identity."""
    if issubclass(type(owner), (dict, type)):
        value = (vars(owner) if issubclass(type(owner), type) else owner).get(key, ABSENT)
    else:
        value = getattr(owner, key)
    script().shared_items[id(owner), key] = owner, key, value
    return value


def class_attribute(kind: type, name: str, after: type | None = None) -> Any:
    classes = kind.__mro__
    for each in classes[classes.index(after) + 1 :] if after else classes:
        if each.__flags__ & _IMMUTABLE_TYPE:
            value = vars(each).get(name, ABSENT)
        else:
            value = shared_item(each, name)
        if value is not ABSENT:
            return value
    return ABSENT


def _is_data_descriptor(found: Any) -> bool:
    return hasattr(type(found), "__set__") or hasattr(type(found), "__delete__")


class Proxy:
    """It has no attribute of its own that traced code could see. `traced_of` finds its object."""

    __slots__ = ("traced",)
    __array_ufunc__ = None  # so that NumPy's scalars leave an operator to it

    def __getattribute__(self, name: str) -> Any:
        return traced_of(self).attribute(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return tracer().call(traced_of(self), args, kwargs)

    def __bool__(self) -> bool:
        traced = traced_of(self)
        for name in "__bool__", "__len__":
            if class_attribute(traced.kind, name) is not ABSENT:
                return bool(traced.special(name))
        return True

    def __contains__(self, item: Any) -> Any:
        traced = traced_of(self)
        if class_attribute(traced.kind, "__contains__") is ABSENT:
            return any(each is item or each == item for each in traced.special("__iter__"))
        return traced.special("__contains__", item)


traced_of: Callable[[Any], Traced] = Proxy.traced.__get__  # type: ignore[attr-defined]
_set_traced = Proxy.traced.__set__  # type: ignore[attr-defined]

_ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]
_BINARY = [f"{side}{name}" for name in _ARITHMETIC for side in ("", "r", "i")]
_BINARY += ["eq", "ne", "lt", "le", "gt", "ge"]
_OTHERS = [
    "setattr",
    "delattr",
    "getitem",
    "setitem",
    "delitem",
    "len",
    "iter",
    "next",
    "reversed",
    "enter",
    "exit",
    "hash",
    "neg",
    "pos",
    "abs",
    "invert",
    "int",
    "float",
    "complex",
    "index",
    "round",
    "floor",
    "ceil",
    "trunc",
    "repr",
    "str",
    "format",
    "bytes",
    "dir",
]


def _forwarded(name: str, is_binary: bool) -> Callable[..., Any]:
    def method(self: Proxy, *args: Any) -> Any:
        traced = traced_of(self)
        if is_binary and class_attribute(traced.kind, name) is ABSENT:
            return traced.missing_operator(name, *args)
        return traced.special(name, *args)

    return method


for _name in _BINARY + _OTHERS:
    setattr(Proxy, f"__{_name}__", _forwarded(f"__{_name}__", _name in _BINARY))


class Traced:
    """An object from outside, and the name by which the replay knows it."""

    def __init__(self, real: Any, name: str) -> None:
        self.real, self.name, self.kind = real, name, type(real)
        self.proxy: Any = object.__new__(Proxy)
        _set_traced(self.proxy, self)

    def missing_operator(self, name: str, other: Any) -> Any:
        return NotImplemented

    def special(self, name: str, *args: Any) -> Any:
        """Calls a method as Python's operators do, which look only at the class."""
        if (found := class_attribute(self.kind, name)) is ABSENT:
            refuse(f"it needs {name} of a {self.kind.__name__}")
        return self.bound(found)(*args)

    def attribute(self, name: str) -> Any:
        getter = class_attribute(self.kind, "__getattribute__")
        try:
            if isinstance(getter, types.FunctionType):
                return wrap_constant(getter)(self.proxy, name)
            if getattr(getter, "__objclass__", None) not in _ORDINARY:
                refuse(f"it reads {name} of a {self.kind.__name__}")
            if (value := self.ordinary_attribute(name)) is not ABSENT:
                return value
        except AttributeError:
            pass
        if (fallback := class_attribute(self.kind, "__getattr__")) is ABSENT:
            raise AttributeError(f"'{self.kind.__name__}' object has no attribute '{name}'")
        return self.bound(fallback)(name)

    def ordinary_attribute(self, name: str) -> Any:
        """As `object.__getattribute__`, but it returns ABSENT."""
        found = class_attribute(self.kind, name)
        if not _is_data_descriptor(found) and (own := self.own_attribute(name)) is not ABSENT:
            return own
        return ABSENT if found is ABSENT else self.bound(found)

    def own_attribute(self, name: str) -> Any:
        real = self.real
        if issubclass(self.kind, type):
            found = class_attribute(real, name)
            return ABSENT if found is ABSENT else _described(found, None, real)
        if issubclass(self.kind, types.ModuleType):
            if (found := shared_item(vars(real), name)) is not ABSENT:
                return wrap_constant(found)
            fallback = shared_item(vars(real), "__getattr__")
            return ABSENT if fallback is ABSENT else wrap_constant(fallback)(name)
        return self.dictionary().get(name, ABSENT) if self.kind.__dictoffset__ else ABSENT

    def dictionary(self) -> Any:
        """The `Container` of its `__dict__`."""
        expression = f"{self.name}.__dict__"
        if isinstance(self.kind.__getattribute__, types.FunctionType):
            expression = f"object.__getattribute__({self.name}, '__dict__')"
        container: Any = traced_of(wrap(object.__getattribute__(self.real, "__dict__"), expression))
        container.is_namespace = True
        return container

    def set_attribute(self, name: str, value: Any) -> None:
        """As `object.__setattr__`."""
        found = class_attribute(self.kind, name)
        if isinstance(found, property) and found.fset:
            wrap_constant(found.fset)(self.proxy, value)
        elif _is_data_descriptor(found) or issubclass(self.kind, (type, types.ModuleType)):
            refuse(f"it sets {name} of a {self.kind.__name__}")
        else:
            self.dictionary().set(name, value)

    def bound(self, found: Any) -> Any:
        return _described(found, self, self.kind)


def _described(found: Any, instance: Traced | None, owner: type) -> Any:
    """What an attribute of a class gives: Python's descriptor protocol."""
    kind = type(found)
    if kind is staticmethod:
        return wrap_constant(found.__func__)
    if kind is classmethod:
        return types.MethodType(wrap_constant(found.__func__), wrap_constant(owner))
    if kind is types.ClassMethodDescriptorType and id(found) in tracer().rules:
        return types.MethodType(wrap_constant(found), wrap_constant(owner))
    if not hasattr(kind, "__get__"):
        return wrap_constant(found)
    if isinstance(kind.__get__, types.FunctionType):
        proxy = instance.proxy if instance else None
        return traced_of(wrap_constant(found)).special("__get__", proxy, wrap_constant(owner))
    if instance is None:
        return wrap_constant(found)
    if kind in METHODS:
        return types.MethodType(wrap_constant(found), instance.proxy)
    if rule := tracer().rules.get(id(found)):
        return rule(instance.proxy)
    if kind is property:
        return wrap_constant(found.fget)(instance.proxy)
    name = getattr(found, "__name__", "a field")
    if name in ("__class__", "__dict__"):
        return wrap_constant(owner) if name == "__class__" else instance.dictionary().proxy
    if kind in (types.MemberDescriptorType, _FIELD) or name in _LABELS:
        if not hasattr(instance.real, name) and kind is not _FIELD:
            refuse(f"it reads the empty slot {name}")
        expression = f"{script().constant(found)}.__get__({instance.name})"
        return wrap(found.__get__(instance.real), expression)
    refuse(f"it reads {name} of a {owner.__name__}")
