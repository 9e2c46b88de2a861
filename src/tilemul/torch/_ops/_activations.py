"""The activations that a linear layer fuses, in PyTorch's terms, and their derivatives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from tilemul import _native
from tilemul._ops._calls import CACHE
from tilemul.torch import _checks
from tilemul.torch._dispatch import Call, Operator, Tensors, compute, record

_aten = torch.ops.aten

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu,
    "gelu": nn.functional.gelu,
    "gelu_tanh": lambda x: nn.functional.gelu(x, approximate="tanh"),
    "silu": nn.functional.silu,
}


class Fusing(Operator, Protocol):
    """An operator with an activation as its last post-op."""

    @property
    def activation(self) -> str | None: ...

    def affine(self) -> Operator:
        """The same without the activation."""

    def keeping_input(self) -> Operator:
        """The same, but it also writes the activation's input to one more tensor."""


def _chain_rule(activation: str, factor: Tensor, x: Tensor) -> Tensor:
    """The factor, a gradient or a tangent, times the activation's derivative at x."""
    result: Tensor
    if activation == "relu":
        result = _aten.threshold_backward.default(factor, x, 0)
    elif activation != "silu":
        result = _aten.gelu_backward.default(
            factor, x, approximate="none" if activation == "gelu" else "tanh"
        )
    elif torch.is_grad_enabled() or _native.is_watched():
        gate = torch.sigmoid(x)  # `silu_backward` has no derivatives of its own
        result = factor * gate * (1 + x * (1 - gate))
    else:
        result = _aten.silu_backward.default(factor, x)
    return result


def activated_tangent(operator: Fusing, tensors: Tensors, tangent: Tensor | None) -> Tensor | None:
    """From the tangent of the activation's input."""
    if tangent is None or operator.activation is None:
        return tangent
    inputs = compute(operator.affine(), tensors)
    return _chain_rule(operator.activation, tangent.expand_as(inputs), inputs)


def unfused(call: Call) -> Tensor | None:
    """For `define`'s `decomposed`: the activation's gradient needs its input, so that is computed
    first. A compiler can still fuse the activation with what follows."""
    operator = cast(Fusing, call.operator)
    is_known = operator.activation in ACTIVATIONS  # or else the kernel refuses it
    if not (operator.activation and is_known and _checks.needs_gradient(call.tensors)):
        return None
    affine = operator.affine()
    return ACTIVATIONS[operator.activation](affine.dispatch(call._replace(operator=affine)))


def record_activated(operator: Fusing, tensors: Tensors, inputs: Tensor) -> Any:
    """One pass writes the activation's result, and its input to a new tensor that is laid out like
    that. Each gets a node."""
    results = []

    def run(*tensors: Tensor) -> Tensor:
        results.append(CACHE.tensors(None, 1, 0, operator.keeping_input(), *tensors, inputs))
        return inputs

    recorded = record(operator.affine(), tensors, 1, run)
    return Activated.apply(recorded, operator.activation, results)  # type: ignore[no-untyped-call]


class Activated(torch.autograd.Function):
    """Records an activation that the product has already applied, as a post-op.

    Its result comes in a list, or autograd would take it for an input.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str, result: list[Tensor]) -> Tensor:
        ctx.activation = activation
        # A relu's result tells as much as its input, and the next layer saves that anyway.
        ctx.save_for_backward(result[0] if activation == "relu" else x)
        return result.pop()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _chain_rule(ctx.activation, grad, ctx.saved_tensors[0]), None, None
