"""Runs any operator on tensors that hold no floating-point numbers, but can make and take them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

READS_MEMORY = Tensor.numpy, Tensor.tolist, Tensor.__array__


class ReadsAsFloats(Tensor):
    def floats(self) -> Tensor:
        raise NotImplementedError

    def write(self, floats: Tensor) -> None:
        """Takes over a result of `floats` that has been changed."""
        raise NotImplementedError

    def version(self) -> Any:
        """It changes with every write."""
        raise NotImplementedError


def read_memory(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A write to NumPy's view of the numbers would be lost, and so is refused."""
    result = function(args[0].floats(), *args[1:], **kwargs)
    if isinstance(result, np.ndarray) and not result.flags.owndata:
        result.flags.writeable = False
    return result


def on_floats(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For `__torch_dispatch__`."""
    made: dict[int, Tensor] = {}

    def floats_of(tensor: ReadsAsFloats) -> Tensor:
        if id(tensor) not in made:
            made[id(tensor)] = tensor.floats()
        return made[id(tensor)]

    plain_args, plain_kwargs = tree_map_only(ReadsAsFloats, floats_of, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    if operator.is_view:
        first = args[0]
        if type(made[id(first)]) is not Tensor:  # it is being traced
            return result
        whole = first.whole if isinstance(first, _View) else _Whole(first, made[id(first)])
        return tree_map_only(Tensor, lambda view: _View(whole, view), result)
    written = {}
    for position, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            for tensor in tree_leaves(given):
                if isinstance(tensor, ReadsAsFloats):
                    if made[id(tensor)].shape != tensor.shape:
                        raise RuntimeError(f"{operator} cannot reshape a quantized weight in place")
                    tensor.write(made[id(tensor)])
                    written[id(made[id(tensor)])] = tensor
    return tree_map_only(Tensor, lambda x: written.get(id(x), x), result)


class _Whole:
    """The numbers that some views of a tensor have in common."""

    def __init__(self, owner: ReadsAsFloats, floats: Tensor) -> None:
        self.owner, self.floats, self._version = owner, floats, owner.version()

    def refresh(self) -> None:
        if isinstance(self.owner, ReadsAsFloats) and self.owner.version() != self._version:
            self.floats.data.copy_(self.owner.floats())
            self._version = self.owner.version()

    def write_back(self) -> None:
        self._version = None  # the owner rounds what it takes, or refuses it
        if not isinstance(self.owner, ReadsAsFloats):
            raise RuntimeError("this is a view of a quantized weight that has been replaced since")
        self.owner.write(self.floats)


class _View(ReadsAsFloats):
    whole: _Whole
    _view: Tensor

    @staticmethod
    def __new__(cls: Any, whole: _Whole, view: Tensor) -> Any:
        like: Any = {"strides": view.stride(), "storage_offset": view.storage_offset()}
        with torch.inference_mode(False):  # or it could have no views
            self: Any = Tensor._make_wrapper_subclass(
                cls, view.shape, dtype=view.dtype, device=view.device, **like
            )
        self.whole, self._view = whole, view
        return self

    def floats(self) -> Tensor:
        self.whole.refresh()
        return self._view

    def write(self, floats: Tensor) -> None:
        self.whole.write_back()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in READS_MEMORY:
            return read_memory(function, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return on_floats(operator, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"dequantized: {self.floats()!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.floats().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.floats().clone()
