"""The dictionaries, lists and sets that traced code finds outside the call."""

from __future__ import annotations

import types
from collections import OrderedDict
from typing import Any

from tilemul.torch._fusion._objects import ABSENT, Proxy, Traced, traced_of, tracer, wrap
from tilemul.torch._fusion._script import refuse, script
from tilemul.torch._fusion._sizes import Size, level_of, new_size
from tilemul.torch._fusion._values import expression_of, mapped, real_of

MAPPINGS = dict, types.MappingProxyType
KINDS = *MAPPINGS, list, tuple, set, frozenset

_MOST_ITEMS = 1000  # that a replay may have to read from one container
_PROTOCOL = "__getitem__", "__setitem__", "__iter__", "__len__", "__contains__"
_READING = {
    *("__iter__", "__reversed__", "__contains__", "__getitem__", "__eq__", "__ne__", "__add__"),
    *("__mul__", "__rmul__", "__or__", "__and__", "__sub__", "keys", "values", "items", "copy"),
    *("index", "count", "union", "intersection", "difference", "isdisjoint", "issubset"),
}


def _known_early(x: Any) -> Any:
    """Objects are read before anything is computed, so a key cannot depend on a result."""
    return int(x) if type(x) is Size and level_of(x) else x


class Container(Traced):
    is_namespace = False  # whether it is the `__dict__` of an object

    def __init__(self, real: Any, name: str) -> None:
        super().__init__(real, name)
        self.is_mapping = issubclass(self.kind, MAPPINGS)
        self.written: list[tuple[Any, Any]] = []  # keys and values, the latest first
        self.found: list[tuple[Any, Any]] = []  # those that the code has read
        self.appended = 0  # items
        self._length: Size | None = None

    def method(self, name: str, *args: Any) -> Any:
        """One of its built-in methods."""
        if any(type(getattr(self.kind, x, None)) is types.FunctionType for x in _PROTOCOL):
            refuse(f"it reads a {self.kind.__name__}")  # the replay would run that class's code
        if name == "append" and self.kind is list:
            self.appended += 1
            return tracer().changes.append((f"{self.name}.append({{}})", args))
        if name == "__len__" and not (self.is_mapping and self.written):
            return self.length() + self.appended
        if self.appended:
            refuse("it reads a list to which it has appended")
        if name == "__setitem__" and type(args[0]) is not slice:
            return self.set(*args)
        if self.is_mapping and name == "get":
            return self.get(*args)
        if self.is_mapping and name == "__contains__":
            return self._has(*args)
        if name == "__getitem__" and type(args[0]) is not slice:
            return self._item(*args)
        if name not in _READING or self.written:
            refuse(f"it calls {name} of a {self.kind.__name__} from outside")
        return getattr(self.copy(), name)(*map(copy_of, args))

    def missing_operator(self, name: str, other: Any) -> Any:
        """A real list would take a real one on its right."""
        return other + self.copy() if name == "__radd__" else NotImplemented

    def length(self) -> Size:
        if self._length is None:
            self._length = new_size(f"len({self.name})", len(self.real))
        return self._length

    def _position(self, index: Any) -> Any:
        index = index if type(index) is Size else index.__index__()
        if not -self.length() <= index < self.length():
            raise IndexError("list index out of range")
        return index + self.length() if index < 0 else index

    def _item(self, key: Any) -> Any:
        if not self.is_mapping:
            return self._read(self._position(key))
        if (value := self.get(key, ABSENT)) is not ABSENT:
            return value
        if hasattr(self.kind, "__missing__"):
            refuse(f"it adds a key to a {self.kind.__name__}")
        raise KeyError(key)

    def _read(self, key: Any) -> Any:
        for known, value in self.written:
            if known is key or known == key:
                return value
        key = mapped(key, _known_early)
        value = wrap(self.real[real_of(key)], f"{self.name}[{expression_of(key)}]")
        self.found.append((key, value))
        return value

    def _has(self, key: Any) -> bool:
        if any(known is key or known == key for known, _ in self.written):
            return True
        key = mapped(key, _known_early)
        has, text = real_of(key) in self.real, expression_of(key)
        if has and not hasattr(self.kind, "__missing__"):
            script().read(f"{self.name}[{text}]")  # which raises without it
        else:
            script().require(f"{text} {'in' if has else 'not in'} {self.name}")
        return has

    def get(self, key: Any, default: Any = None) -> Any:
        return self._read(key) if self._has(key) else default

    def set(self, key: Any, value: Any) -> None:
        key = key if self.is_mapping else self._position(key)
        hash(real_of(key))
        self.written.insert(0, (key, value))
        tracer().changes.append((f"{self.name}[{{}}] = {{}}", (key, value)))

    def copy(self) -> Any:
        """A built-in container of what traced code would find in this one."""
        if self.written or self.appended or len(self.real) > _MOST_ITEMS:
            refuse(f"it reads all of a {self.kind.__name__} that is long, or that it has changed")
        items = wrap(tuple(self.real), f"tuple({self.name})")
        if self.is_mapping:
            kind = OrderedDict if issubclass(self.kind, OrderedDict) else dict
            return kind((key, self._read(key)) for key in items)
        return next(kind for kind in KINDS if issubclass(self.kind, kind))(items)


def copy_of(value: Any) -> Any:
    """Anything but a container from outside passes."""
    traced = traced_of(value) if type(value) is Proxy else None
    return traced.copy() if isinstance(traced, Container) else value
