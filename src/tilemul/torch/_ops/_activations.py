"""The activations of `linear` in PyTorch's terms, and their derivatives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilemul import _native

_aten = torch.ops.aten

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": lambda x: nn.functional.gelu(x, approximate="tanh"),
    "silu": nn.functional.silu,
}


def chain(activation: str, factor: Tensor, x: Tensor) -> Tensor:
    """The factor, a gradient or a tangent, times the activation's derivative at x."""
    result: Tensor
    if activation == "relu":
        result = _aten.threshold_backward.default(factor, x, 0)
    elif activation != "silu":
        result = _aten.gelu_backward.default(
            factor, x, approximate="none" if activation == "gelu" else "tanh"
        )
    elif torch.is_grad_enabled() or _native.is_watched():
        gate = torch.sigmoid(x)  # PyTorch's own kernel has no derivatives
        result = factor * gate * (1 + x * (1 - gate))
    else:
        result = _aten.silu_backward.default(factor, x)
    return result


class Activated(torch.autograd.Function):
    """Records an activation that the product's last pass has already applied."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str, result: list[Tensor]) -> Tensor:
        ctx.activation = activation
        # A relu's result tells as much, and the next layer keeps that anyway.
        ctx.save_for_backward(result[0] if activation == "relu" else x)
        return result.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return chain(ctx.activation, grad, ctx.saved_tensors[0]), None, None
