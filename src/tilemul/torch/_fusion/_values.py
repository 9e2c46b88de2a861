"""From a value of traced code back to the real thing: now, and as an expression of the replay."""

from __future__ import annotations

import enum
import math
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tilemul.torch._fusion._objects import Proxy, Traced, traced_of
from tilemul.torch._fusion._script import refuse, script
from tilemul.torch._fusion._sizes import Size, hint, source

# Traced code gets these as they are. The first are guarded by identity, and the others by value.
SINGLETONS = (
    *(type(None), bool, type(Ellipsis), type(NotImplemented)),
    *(torch.dtype, torch.layout, torch.memory_format, enum.Enum),
)
SCALARS = float, complex, str, bytes, range, torch.device, np.number, np.bool_


class Shape(tuple[Any, ...]):
    """Stands for a `torch.Size`, which cannot hold symbolic sizes."""

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Shape(item) if type(index) is slice else item

    def __add__(self, other: Any) -> Any:
        return Shape((*self, *other)) if type(other) in (tuple, Shape) else NotImplemented

    def __repr__(self) -> str:
        return repr(torch.Size(map(int, self)))


def mapped(value: Any, on_leaf: Callable[[Any], Any]) -> Any:
    """Through the containers that traced code has made itself."""
    kind = type(value)
    if kind in (tuple, list, Shape):
        return kind([mapped(item, on_leaf) for item in value])
    if kind is dict:
        return {key: mapped(item, on_leaf) for key, item in value.items()}
    if kind is slice:
        return slice(*mapped((value.start, value.stop, value.step), on_leaf))
    return on_leaf(value)


def _real_leaf(value: Any) -> Any:
    kind = type(value)
    if kind is types.MethodType:
        return kind(_real_leaf(value.__func__), _real_leaf(value.__self__))
    return traced_of(value).real if kind is Proxy else hint(value) if kind is Size else value


def real_of(value: Any) -> Any:
    """What it is in the traced call."""
    if type(value) is Shape:
        return torch.Size(map(hint, value))
    return mapped(value, _real_leaf)


def expression_of(value: Any, name_of: Callable[[Traced], str] = lambda x: x.name) -> str:
    kind = type(value)
    if kind is Proxy or issubclass(kind, Traced):
        return name_of(traced_of(value) if kind is Proxy else value)
    if kind in (int, Size):
        return source(value)
    if kind is str:
        return repr(value)
    if issubclass(kind, SINGLETONS + SCALARS) or any(value is x for x in (int, float, bool)):
        return script().constant(value)
    if kind is dict:
        pairs = [[expression_of(x, name_of) for x in pair] for pair in value.items()]
        return "{" + ", ".join(map(": ".join, pairs)) + "}"
    if kind not in (tuple, list, Shape, slice):
        refuse(f"it keeps or passes on a {kind.__name__}")
    parts = (value.start, value.stop, value.step) if kind is slice else value
    items = "".join(f"{expression_of(item, name_of)}, " for item in parts)
    if kind is Shape:
        return f"{script().constant(torch.Size)}([{items}])"
    return {tuple: "({})", list: "[{}]", slice: "slice({})"}[kind].format(items)
