"""Objects that traced code makes and drops again, such as a context manager or `nn.Softmax()`."""

from __future__ import annotations

import types
from typing import Any

from tilemul.torch._fusion._objects import ABSENT, Traced, class_attribute, tracer
from tilemul.torch._fusion._script import refuse


class _Attributes:
    """As a `Container`, but nothing outside the trace can see it, so it needs no guards."""

    def __init__(self) -> None:
        self.proxy: dict[str, Any] = {}
        self.get, self.set = self.proxy.get, self.proxy.__setitem__


class Instance(Traced):
    """The replay does not have it, and so has no name for it."""

    def __init__(self, kind: type) -> None:
        super().__init__(object.__new__(kind), "")
        self._attributes = _Attributes()
        del self.name

    def __getattr__(self, name: str) -> Any:
        if name == "name":
            refuse(f"it keeps or passes on a new {self.kind.__name__}")
        raise AttributeError(name)

    def dictionary(self) -> Any:
        return self._attributes


def construct(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_plain = (
        class_attribute(type(kind), "__call__") is vars(type)["__call__"]
        and class_attribute(kind, "__new__") is vars(object)["__new__"]
        and class_attribute(kind, "__del__") is ABSENT
        and type(class_attribute(kind, "__init__")) is types.FunctionType
    )
    if not is_plain:
        refuse(f"it makes a {kind.__name__}")
    instance = Instance(kind)
    tracer().known[id(instance)] = instance
    instance.bound(class_attribute(kind, "__init__"))(*args, **kwargs)
    return instance.proxy
