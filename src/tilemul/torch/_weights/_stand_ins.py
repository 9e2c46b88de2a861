"""What a parent module finds when it reads `.weight` of a layer that has no dense matrix."""

from __future__ import annotations

from typing import Any

import torch

from tilemul.torch._ops._activations import ACTIVATIONS

_NOT_DENSE = (
    "a BlockSparseLinear has no dense weight: use its values or to_dense(), "
    "or keep this layer dense with sparsify's filter"
)
_PYTORCHS_LINEAR = torch._C._nn.linear  # `F.linear`, unless a program has replaced that


def by_name(args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a linear product, or the first two of `F.embedding`."""
    return dict(zip(("input", "weight", "bias", "activation"), args, strict=False)) | kwargs


class StandIn:
    """A linear product with it, PyTorch's or ours, runs on its own kernels.

    As an object with `__torch_function__`, it also turns off the fused path of
    `nn.TransformerEncoder`. Its hooks are class methods, since Dynamo takes any other method of a
    tensor for an operator.
    """

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is _PYTORCHS_LINEAR or function is torch.ops.tilemul.linear.default:
            named = by_name(args, kwargs)
            if isinstance(named["weight"], cls):
                others = named["input"], named.get("bias"), named.get("activation")
                if (result := cls._linear(named["weight"], *others)) is not None:
                    return result
        return cls._other_function(function, args, kwargs)

    @classmethod
    def _linear(cls, weight: Any, x: Any, bias: Any, activation: str | None) -> Any:
        """None leaves the call to `_other_function`."""
        raise NotImplementedError

    @classmethod
    def _other_function(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class SparseStandIn(StandIn):
    """It has a weight's shape, dtype and device. Any other use is an error, not a dense copy."""

    __slots__ = ("layer",)

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.layer._shape)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "is_cuda", "is_meta", "requires_grad"):
            return getattr(self.layer.values, name)
        raise AttributeError(f"cannot read weight.{name}; {_NOT_DENSE}")

    @classmethod
    def _linear(cls, weight: Any, x: Any, bias: Any, activation: str | None) -> Any:
        return ACTIVATIONS[activation](weight.layer._linear(x, bias))

    @classmethod
    def _other_function(cls, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise RuntimeError(f"cannot run {function.__name__} on this weight; {_NOT_DENSE}")
