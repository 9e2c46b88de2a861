"""Objects that traced code makes and drops again, such as a context manager or `nn.Softmax()`."""

from __future__ import annotations

import types
from typing import Any

from tilemul.torch._fusion._builtins import stands_for
from tilemul.torch._fusion._objects import ABSENT, Traced, class_attribute, traced_of, tracer
from tilemul.torch._fusion._script import refuse


class _Attributes:
    """As a `Container`, but nothing outside the trace can see it, so it needs no guards."""

    def __init__(self) -> None:
        self.proxy: dict[str, Any] = {}
        self.get, self.set = self.proxy.get, self.proxy.__setitem__


class Instance(Traced):
    """The replay does not have it, and so has no name for it."""

    def __init__(self, example: Any) -> None:
        super().__init__(example, "")
        self._attributes = _Attributes()
        del self.name

    def __getattr__(self, name: str) -> Any:
        if name == "name":
            refuse(f"it keeps or passes on a new {self.kind.__name__}")
        raise AttributeError(name)

    def dictionary(self) -> Any:
        return self._attributes

    def _is_slot(self, name: str) -> bool:
        return type(class_attribute(self.kind, name)) is types.MemberDescriptorType

    def ordinary_attribute(self, name: str) -> Any:
        if self._is_slot(name):
            return self._attributes.get(name, ABSENT)
        return super().ordinary_attribute(name)

    def set_attribute(self, name: str, value: Any) -> None:
        (self._attributes.set if self._is_slot(name) else super().set_attribute)(name, value)


@stands_for(object.__delattr__)
def _delete_attribute(target: Any, name: str) -> None:
    instance = traced_of(target)
    if (
        not isinstance(instance, Instance)
        or instance.dictionary().proxy.pop(name, ABSENT) is ABSENT
    ):
        refuse(f"it deletes {name} of a {instance.kind.__name__}")


def construct(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_plain = (
        class_attribute(type(kind), "__call__") is vars(type)["__call__"]
        and class_attribute(kind, "__new__") is vars(object)["__new__"]
        and class_attribute(kind, "__del__") is ABSENT
        and type(class_attribute(kind, "__init__")) is types.FunctionType
    )
    if not is_plain:
        refuse(f"it makes a {kind.__name__}")
    instance = Instance(object.__new__(kind))
    tracer().known[id(instance)] = instance
    instance.bound(class_attribute(kind, "__init__"))(*args, **kwargs)
    return instance.proxy
