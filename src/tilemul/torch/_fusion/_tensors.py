"""The tensors of traced code: those from outside, and those that it computes."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilemul import _native
from tilemul.torch._fusion._builtins import stands_for
from tilemul.torch._fusion._graph import graph
from tilemul.torch._fusion._objects import ABSENT, Traced, traced_of, tracer, wrap
from tilemul.torch._fusion._script import refuse, script
from tilemul.torch._fusion._sizes import Extent, new_size, simplified
from tilemul.torch._fusion._values import Shape
from tilemul.torch._fusion._views import Buffer, View, need

PLAIN = Tensor, nn.Parameter

_ANY_TENSOR = torch.empty(0, device="cpu")
_CPU = torch.device("cpu")


@dataclasses.dataclass(eq=False)
class Storage:
    """What a tensor and its views have in common. An operator in place gives it a new buffer."""

    buffer: Buffer


class TracedTensor(Traced):
    """One that the replay has as a variable is looked at only when the code needs to."""

    def __init__(self, real: Tensor, name: str, level: int = 0) -> None:
        super().__init__(real, name)
        self.level = level  # of the script, at which it is defined
        self.is_shared = level == 0
        self._storage: Storage | None = None
        self._view: View

    @staticmethod
    def of(view: View, storage: Storage | None = None) -> TracedTensor:
        tensor = TracedTensor(_ANY_TENSOR, "")
        tensor._storage, tensor._view = storage or Storage(view.buffer), view
        tracer().known[id(tensor)] = tensor
        return tensor

    @property
    def storage(self) -> Storage:
        if self._storage is None:
            self._look(is_static=self.kind is nn.Parameter and self.level == 0)
        assert self._storage is not None
        return self._storage

    @property
    def view(self) -> View:
        if self.storage.buffer is not self._view.buffer:
            self._view, self.name = dataclasses.replace(self._view, buffer=self.storage.buffer), ""
        return self._view

    def as_weight(self) -> View:
        """Its sizes are taken for constants, which cost a replay nothing."""
        if self._storage is None:
            self._look(is_static=self.level == 0)
        return self.view

    def alias(self, view: View) -> TracedTensor:
        return TracedTensor.of(view, self.storage)

    def buffer_if_looked_at(self) -> Buffer | None:
        return self._storage.buffer if self._storage else None

    def variable(self) -> str:
        if self._storage is not None:
            view = self.view
            self.name = self.name or graph().variable_for(view)
        return self.name

    def is_from_outside(self) -> bool:
        return self.level == 0 and self.real is not _ANY_TENSOR

    def own_attribute(self, name: str) -> Any:
        if self.is_from_outside() and not hasattr(self.kind, name):
            return super().own_attribute(name)
        return ABSENT

    def set_attribute(self, name: str, value: Any) -> None:
        refuse(f"it sets {name} of a tensor")

    def check_needs_no_gradient(self) -> None:
        may_need = torch.is_grad_enabled() and self.is_from_outside()
        if may_need and wrap(self.real.requires_grad, f"{self.name}.requires_grad"):
            refuse("it needs a gradient")

    def _look(self, is_static: bool) -> None:
        real, name, level = self.real, self.name, self.level
        self.check_needs_no_gradient()
        kind, *sizes = _native.sizes_of(real)
        if not kind or real.is_quantized:
            script().require(f"sizes_of({name})[0] == {kind}", level)
            refuse("a tensor is not an ordinary one on the CPU")
        buffer = Buffer(real.dtype, real, level, name, is_given=True, is_static=is_static)
        graph().given.append(buffer)
        buffer.is_shared, buffer.is_claimed = self.is_shared, True
        if is_static:
            buffer.layout = View(buffer, tuple(real.shape), real.stride())
        else:
            symbols = _symbols_for(name, kind, sizes, level)
            buffer.layout = View(buffer, symbols[: real.ndim], symbols[real.ndim :])
        self._storage, self._view = Storage(buffer), buffer.layout


class TracedQuantizedWeight(Traced):
    """Its own methods are traced. Of a tensor's, it has only those that tell its kind."""

    def attribute(self, name: str) -> Any:
        if name in ("shape", "ndim", "dtype", "requires_grad"):
            return wrap(getattr(self.real, name), f"{self.name}.{name}")
        if name in ("device", "is_cpu", "is_cuda"):
            return getattr(super().attribute("stored_values"), name)
        if hasattr(Tensor, name) and name != "__class__":
            refuse(f"it reads {name} of a quantized weight")
        return super().attribute(name)


def _symbols_for(tensor: str, kind: int, sizes: list[int], level: int) -> tuple[Extent, ...]:
    """For its shape and strides. Zero is a case of its own."""
    found = script().read(f"sizes_of({tensor})", level)
    script().require(f"{found}[0] == {kind} and len({found}) == {1 + len(sizes)}", level)
    named = {script().new_variable(): size for size in sizes}
    script().levels[level].append(f"[{', '.join(['_', *named])}] = {found}")
    signs = [name if size else f"not {name}" for name, size in named.items()]
    script().require(" and ".join(signs) or "True", level)
    return tuple(
        new_size(x, size, level, is_positive=True) if size else 0 for x, size in named.items()
    )


def view_of(x: Any) -> View:
    need(type(x) is TracedTensor)
    view: View = x.view
    return view


def static_guard(buffer: Buffer) -> str:
    return f"sizes_of({buffer.variable}) == {_native.sizes_of(buffer.example)}"


def _tensor_of(proxy: Any, attribute: str) -> TracedTensor:
    if not isinstance(tensor := traced_of(proxy), TracedTensor):
        refuse(f"it reads {attribute} of a {tensor.kind.__name__}")
    return tensor


def _property(name: str, read: Callable[..., Any]) -> None:
    @stands_for(getattr(Tensor, name))
    def rule(proxy: Any, *args: Any, **kwargs: Any) -> Any:
        return read(_tensor_of(proxy, name).view, *args, **kwargs)


def _size(view: View, dim: Any = None) -> Any:
    return Shape(map(simplified, view.shape)) if dim is None else simplified(view.shape[dim])


def _stride(view: View, dim: Any = None) -> Any:
    return view.strides if dim is None else view.strides[dim]


_PROPERTIES: dict[str, Callable[..., Any]] = {
    "shape": _size,
    "size": _size,
    "stride": _stride,
    "dtype": lambda view: view.dtype,
    "is_floating_point": lambda view: view.dtype.is_floating_point,
    "is_complex": lambda view: view.dtype.is_complex,
    "is_contiguous": lambda view: view.is_contiguous(),
    "device": lambda view: _CPU,
    "layout": lambda view: torch.strided,
    "is_cpu": lambda view: True,
    **dict.fromkeys(("ndim", "dim"), lambda view: view.rank),
    "numel": lambda view: math.prod(view.shape),
    **dict.fromkeys(("itemsize", "element_size"), lambda view: view.dtype.itemsize),
    **dict.fromkeys(("is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla"), lambda view: False),
    **dict.fromkeys(("is_nested", "is_sparse", "is_quantized"), lambda view: False),
}
for _name, _read in _PROPERTIES.items():
    _property(_name, _read)
for _name in "is_floating_point", "is_complex", "numel":
    stands_for(getattr(torch, _name))(operator.methodcaller(_name))


@stands_for(Tensor.requires_grad)
def _requires_grad(proxy: Any) -> Any:
    tensor = _tensor_of(proxy, "requires_grad")
    if tensor.is_from_outside():
        return wrap(tensor.real.requires_grad, f"{tensor.name}.requires_grad")
    if tensor.view.buffer.is_shared:
        refuse("it asks whether a view needs a gradient")
    return False
