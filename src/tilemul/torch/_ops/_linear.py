"""The linear operator: a product with a bias and an activation as its post-ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilemul._native import fast_constructor
from tilemul._ops._calls import Runner
from tilemul._rules import _labels
from tilemul.torch import _checks
from tilemul.torch._backends._interface import Contraction
from tilemul.torch._backends._selection import backend_for
from tilemul.torch._dispatch import Call, Saved, Tensors, define, record
from tilemul.torch._ops import _einsum
from tilemul.torch._ops._activations import (
    ACTIVATIONS,
    activated_tangent,
    record_activated,
    unfused,
)
from tilemul.torch._ops._derivatives import product_rule, sum_of


@fast_constructor
class Linear(NamedTuple):
    """Its tensors are x, the weight, and the bias if there is one."""

    activation: str | None
    keeps_input: bool = False

    def affine(self) -> Linear:
        return AFFINE

    def keeping_input(self) -> Linear:
        return Linear(self.activation, True)

    def check(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> None:
        named = {"x": x, "weight": weight, "bias": bias}
        _checks.check_tensors(named)
        dtype = _checks.common_dtype(named)
        bias_shape = None if bias is None else tuple(bias.shape)
        _labels.linear(tuple(x.shape), tuple(weight.shape), bias_shape, self.activation)
        if self.activation is not None and not dtype.is_floating_point:
            raise TypeError(f"an activation needs real floating-point tensors, not {dtype}")

    def plan(self, out: None, *tensors: Tensor) -> Runner:
        self.check(*tensors[: len(tensors) - self.keeps_input])
        if not tensors[0].is_floating_point():
            return _without_post_ops
        return backend_for(tensors[0].device).linear(None, *tensors, **self._asdict())

    def dispatch(self, call: Call) -> Tensor:
        self.check(*call.tensors)
        return _linear(*(*call.tensors, None)[:3], self.activation)

    def new_result(self, tensors: Tensors) -> Tensor:
        x, weight = tensors[:2]
        result: Tensor = x.new_empty(x.shape[:-1] + weight.shape[:-1])
        return result

    def flops(self, tensors: Tensors) -> int:
        return 2 * int(math.prod(tensors[0].shape[:-1]) * tensors[1].numel())

    def record(self, tensors: Tensors) -> Any:
        if self.activation is None:
            return record(self, tensors)
        return record_activated(self, tensors, self.new_result(tensors))

    def saved_for(self, wanted: Sequence[bool], tensors: Tensors) -> Tensors:
        return tensors[0] if wanted[1] else None, tensors[1] if wanted[0] else None

    def gradients(self, saved: Saved, grad: Tensor) -> Tensors:
        assert self.activation is None, "an activation has a node of its own"
        gradients = _einsum.factor_gradients(_labels.linear_labels, saved, grad)
        if len(saved.wanted) > 2:
            gradients.append(grad.sum_to_size(saved.shapes[2]) if saved.wanted[2] else None)
        return gradients

    def tangent(self, call: Call, tangents: Tensors) -> Tensor | None:
        tangent = sum_of([product_rule(AFFINE, call.tensors[:2], tangents[:2]), *tangents[2:]])
        return activated_tangent(self, call.tensors, tangent)


AFFINE = Linear(None)


def _as_einsum(x_rank: int, weight_rank: int, x: Tensor) -> Contraction:
    return Contraction(_labels.linear_labels(x_rank, weight_rank).subscripts(), None, x.dtype)


def _without_post_ops(_: None, alpha: Any, beta: Any, x: Tensor, weight: Tensor, *bias: Any) -> Any:
    """Only real floating-point products have post-ops."""
    result = _einsum.contract(_as_einsum(x.ndim, weight.ndim, x), (x, weight), None, 1, 0)
    return result.add_(*bias) if bias else result


def _batched(operator: Any, size: int, dims: _einsum.Dims, *arguments: Any) -> Tensor:
    x, weight, bias, activation = arguments
    x_dim, weight_dim, bias_dim, _ = dims
    if weight_dim is None and bias_dim is None:
        return _linear(x.movedim(x_dim, 0), weight, bias, activation)
    if x_dim is None and weight_dim is None:
        result = _linear(x, weight, None, None)[None]
    else:
        x_rank, weight_rank = _einsum.unbatched_ranks((x, weight), dims[:2])
        result = _einsum.with_batch(_as_einsum(x_rank, weight_rank, x), (x, weight), dims[:2], 1)
    if bias is not None and bias_dim is not None:
        bias = bias.movedim(bias_dim, 0)[(slice(None), *[None] * (result.ndim - bias.ndim))]
    return ACTIVATIONS[activation](result if bias is None else result + bias)


@define(
    "linear(Tensor x, Tensor weight, Tensor? bias, str? activation) -> Tensor",
    batched=_batched,
    decomposed=unfused,
)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Call:
    tensors = (x, weight) if bias is None else (x, weight, bias)
    return Call(Linear(activation, False), tensors, None, 1, 0)
