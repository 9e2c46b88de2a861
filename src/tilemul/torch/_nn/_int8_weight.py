"""What a parent module finds when it reads an int8 layer's `.weight`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

REFUSAL = (
    "an int8 weight cannot be changed: call tilemul.torch.densify(model) first, "
    "or keep this layer's weight as it is with accelerate's filter"
)


class Int8Weight(Tensor):
    """It reads as the floating-point weight, which is made only for an operator that needs it.

    A write, to it or to a view of it, would be lost, and so is refused.
    """

    layer: Any  # None for a view
    make: Callable[[], Tensor]

    @staticmethod
    def __new__(
        cls: Any, make: Callable[[], Tensor], shape: Any, layer: Any = None, **like: Any
    ) -> Any:
        with torch.inference_mode(False):  # or it could have no views
            self = Tensor._make_wrapper_subclass(cls, shape, **like)
        self.make, self.layer, self._is_param = make, layer, layer is not None
        return self

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        layer = getattr(args[1], "layer", None) if len(args) > 1 else None
        if layer is not None and function is torch._C._nn.linear and not layer._is_transposed:
            return layer._linear(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        if layer is not None and function is torch.nn.functional.embedding:
            return layer._rows(args[0])
        if function in _SETTERS:
            raise RuntimeError(REFUSAL)
        if function in _READS_MEMORY:
            return function(args[0].make(), *args[1:], **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for position, argument in enumerate(operator._schema.arguments):
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            is_written = argument.alias_info is not None and argument.alias_info.is_write
            if is_written and any(isinstance(x, cls) for x in tree_leaves(given)):
                raise RuntimeError(REFUSAL)
        args, kwargs = tree_map_only(cls, lambda weight: weight.make(), (args, kwargs))
        result = operator(*args, **kwargs)
        return tree_map_only(Tensor, _read_only, result) if operator.is_view else result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"from int8: {self.make()!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.make().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.make().clone()


def _read_only(view: Tensor) -> Any:
    like = {"strides": view.stride(), "storage_offset": view.storage_offset()}
    return Int8Weight(lambda: view, view.shape, dtype=view.dtype, device=view.device, **like)


_SETTERS = (Tensor.data.__set__,)  # type: ignore[attr-defined]
_READS_MEMORY = Tensor.numpy, Tensor.tolist, Tensor.__array__
