"""The convolution's operators. Of the input, the weight and the output's gradient, each is a
product of the other two, and so the derivatives of each are the others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilemul._native import fast_constructor
from tilemul._ops._calls import Runner
from tilemul._rules import _labels
from tilemul._rules._convolution import Sizes, Sliding, axes_of_format, output_shape
from tilemul.torch import _checks
from tilemul.torch._backends import cpu
from tilemul.torch._backends._selection import is_for_gpu
from tilemul.torch._dispatch import Call, Saved, Tensors, compute, define, record
from tilemul.torch._ops._activations import (
    ACTIVATIONS,
    activated_tangent,
    record_activated,
    unfused,
)
from tilemul.torch._ops._derivatives import product_rule, sum_of

_FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
_OPTIONS = "int[] stride, int[] before, int[] after, int[] dilation, int groups, bool channels_last"


def _check(named: dict[str, Tensor | None]) -> None:
    _checks.check_tensors(named)
    if (dtype := _checks.common_dtype(named)) not in _FLOATS:
        raise TypeError(f"conv takes real floating-point tensors, not {dtype}")


def _check_is_on_cpu(x: Tensor) -> None:
    if not x.is_cpu or is_for_gpu(x.device):
        raise NotImplementedError(f"conv has kernels only for the CPU, but x is on {x.device}")


def _new(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    axes = axes_of_format(len(shape), channels_last)
    return torch.empty_permuted(shape, axes, dtype=like.dtype, device=like.device)


@fast_constructor
class Conv(NamedTuple):
    """Its tensors are x, the weight, and the bias if there is one."""

    sliding: Sliding
    channels_last: bool  # the format of the result, and of the gradients
    activation: str | None
    keeps_input: bool
    border: str  # any but "constant" only for a shortcut that needs no gradient

    def affine(self) -> Conv:
        return Conv(self.sliding, self.channels_last, None, False, self.border)

    def keeping_input(self) -> Conv:
        return Conv(self.sliding, self.channels_last, self.activation, True, self.border)

    def checked_shape(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Sizes:
        _check({"x": x, "weight": weight, "bias": bias})
        _labels.check_activation(self.activation)
        return output_shape(
            x.shape, weight.shape, None if bias is None else bias.shape, self.sliding
        )

    def plan(self, out: None, *tensors: Tensor) -> Runner:
        x, weight, *bias = tensors[: len(tensors) - self.keeps_input]
        shape = self.checked_shape(x, weight, *bias)
        _check_is_on_cpu(x)
        return cpu.convolution(
            {"x": x, "w": weight},
            ("y", shape, self.channels_last),
            self.sliding,
            *bias,
            activation=self.activation,
            keeps_input=self.keeps_input,
            border=self.border,
        )

    def dispatch(self, call: Call) -> Tensor:
        self.checked_shape(*call.tensors)
        return _conv(*(*call.tensors, None)[:3], self.activation, *self.sliding, self.channels_last)

    def new_result(self, tensors: Tensors) -> Tensor:
        return _new(tensors[0], self.checked_shape(*tensors), self.channels_last)

    def flops(self, tensors: Tensors) -> int:
        return 2 * int(math.prod(self.checked_shape(*tensors)) * math.prod(tensors[1].shape[1:]))

    def record(self, tensors: Tensors) -> Any:
        if self.activation is None:
            return record(self, tensors)
        return record_activated(self, tensors, self.new_result(tensors))

    def saved_for(self, wanted: Sequence[bool], tensors: Tensors) -> Tensors:
        return tensors[0] if wanted[1] else None, tensors[1] if wanted[0] else None

    def gradients(self, saved: Saved, grad: Tensor) -> Tensors:
        assert self.activation is None, "an activation has a node of its own"
        (x, weight), wanted = saved.tensors, saved.wanted
        options = self.sliding, self.channels_last
        gradients = [
            _gradient(*options, "x", saved.shapes[0], grad, weight) if wanted[0] else None,
            _gradient(*options, "w", saved.shapes[1], x, grad) if wanted[1] else None,
        ]
        if len(wanted) > 2:
            gradients.append(grad.sum([0, *range(2, grad.ndim)]) if wanted[2] else None)
        return gradients

    def tangent(self, call: Call, tangents: Tensors) -> Tensor | None:
        terms = [product_rule(self.affine(), call.tensors[:2], tangents[:2])]
        terms += [_by_channel(x, call.tensors[0].ndim) for x in tangents[2:] if x is not None]
        return activated_tangent(self, call.tensors, sum_of(terms))


def _by_channel(bias: Tensor, rank: int) -> Tensor:
    return bias[(..., *[None] * (rank - 2))]


@fast_constructor
class ConvGradient(NamedTuple):
    """Of "x", from the output's gradient and the weight; or of "w", from x and that gradient."""

    sliding: Sliding
    channels_last: bool
    of: str
    sizes: Sizes  # of the result, after its first two axes

    def checked_shape(self, first: Tensor, second: Tensor) -> Sizes:
        grad, other = (first, second) if self.of == "x" else (second, first)
        _check({"the gradient": grad, "weight" if self.of == "x" else "x": other})
        if self.of not in ("x", "w") or not grad.ndim == other.ndim == len(self.sizes) + 2:
            raise ValueError(f"a convolution has no gradient of {self.of} of sizes {self.sizes}")
        if self.of == "x":
            shape = grad.shape[0], other.shape[1] * self.sliding.groups, *self.sizes
            expected = output_shape(shape, other.shape, None, self.sliding)
        else:
            shape = grad.shape[1], other.shape[1] // self.sliding.groups, *self.sizes
            expected = output_shape(other.shape, shape, None, self.sliding)
        if tuple(grad.shape) != expected:
            raise ValueError(f"the gradient has shape {tuple(grad.shape)}, but not {expected}")
        return shape

    def plan(self, out: None, first: Tensor, second: Tensor) -> Runner:
        result = self.of, self.checked_shape(first, second), self.channels_last
        _check_is_on_cpu(first)
        operands = {"y": first, "w": second} if self.of == "x" else {"x": first, "y": second}
        return cpu.convolution(operands, result, self.sliding)

    def dispatch(self, call: Call) -> Tensor:
        return _conv_gradient(*call.tensors, self.of, self.sizes, *self.sliding, self.channels_last)

    def new_result(self, tensors: Tensors) -> Tensor:
        return _new(tensors[0], self.checked_shape(*tensors), self.channels_last)

    def flops(self, tensors: Tensors) -> int:
        grad = tensors[self.of == "w"]
        weight = tensors[1].shape if self.of == "x" else self.checked_shape(*tensors)
        return 2 * int(grad.numel() * math.prod(weight[1:]))

    def saved_for(self, wanted: Sequence[bool], tensors: Tensors) -> Tensors:
        return tensors[0] if wanted[1] else None, tensors[1] if wanted[0] else None

    def gradients(self, saved: Saved, grad: Tensor) -> Tensors:
        (first, second), (of_first, of_second) = saved.tensors, saved.wanted
        options = self.sliding, self.channels_last
        forward = Conv(*options, None, False, "constant")
        if self.of == "x":
            return (
                compute(forward, (grad, second)) if of_first else None,
                _gradient(*options, "w", saved.shapes[1], grad, first) if of_second else None,
            )
        return (
            _gradient(*options, "x", saved.shapes[0], second, grad) if of_first else None,
            compute(forward, (first, grad)) if of_second else None,
        )

    def tangent(self, call: Call, tangents: Tensors) -> Tensor | None:
        return product_rule(self, call.tensors, tangents)


def _gradient(
    sliding: Sliding, channels_last: bool, of: str, shape: Sequence[int], *tensors: Tensor
) -> Tensor:
    return compute(ConvGradient(sliding, channels_last, of, tuple(shape[2:])), tensors)


def _with_batch(
    operator: Conv | ConvGradient, size: int, tensors: Tensors, dims: Sequence[int | None]
) -> Tensor:
    """One product for a whole `vmap`. Its batch joins that of the images if the weight is the same
    for all, and else becomes so many times the groups."""
    of = operator.of if isinstance(operator, ConvGradient) else "y"
    if of != "w" and dims[1] is None:
        images = tensors[0].movedim(dims[0], 0)
        result = compute(operator, (images.flatten(0, 1), tensors[1]))
        return torch.unflatten(result, 0, images.shape[:2])
    if size == 0:
        entries = [x if dim is None else x.sum(dim) for x, dim in zip(tensors, dims, strict=True)]
        return compute(operator, entries)[None][:0]

    def joined(x: Tensor, dim: int | None, axis: int) -> Tensor:
        stack = x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)
        return stack.movedim(0, axis).flatten(axis, axis + 1)

    sliding = operator.sliding._replace(groups=operator.sliding.groups * size)
    factors = joined(tensors[0], dims[0], 1), joined(tensors[1], dims[1], int(of == "w"))
    result, axis = compute(operator._replace(sliding=sliding), factors), int(of != "w")
    return torch.unflatten(result, axis, (size, result.shape[axis] // size)).movedim(axis, 0)


def _conv_call(x: Tensor, weight: Tensor, bias: Any, activation: Any, *options: Any) -> Call:
    operator = Conv(_sliding(*options[:5]), options[5], activation, False, "constant")
    return Call(operator, (x, weight) if bias is None else (x, weight, bias), None, 1, 0)


def _gradient_call(first: Tensor, second: Tensor, of: str, sizes: Any, *options: Any) -> Call:
    operator = ConvGradient(_sliding(*options[:5]), options[5], of, tuple(sizes))
    return Call(operator, (first, second), None, 1, 0)


def _sliding(stride: Any, before: Any, after: Any, dilation: Any, groups: int) -> Sliding:
    return Sliding(tuple(stride), tuple(before), tuple(after), tuple(dilation), groups)


def _batched_conv(_: Any, size: int, dims: Any, *arguments: Any) -> Tensor:
    call = _conv_call(*arguments)
    operator, (x, weight, *bias) = call.operator, call.tensors
    assert isinstance(operator, Conv)
    if dims[0] is None and dims[1] is None:
        result = compute(operator.affine(), (x, weight))[None]
    else:
        result = _with_batch(operator.affine(), size, (x, weight), dims[:2])
    if bias:
        stacked = bias[0] if dims[2] is None else bias[0].movedim(dims[2], 0)[:, None]
        result = result + _by_channel(stacked, result.ndim - 1)
    return ACTIVATIONS[operator.activation](result)


def _batched_gradient(_: Any, size: int, dims: Any, *arguments: Any) -> Tensor:
    call = _gradient_call(*arguments)
    assert isinstance(call.operator, ConvGradient)
    return _with_batch(call.operator, size, call.tensors, dims[:2])


_conv = define(
    f"conv(Tensor x, Tensor weight, Tensor? bias, str? activation, {_OPTIONS}) -> Tensor",
    batched=_batched_conv,
    decomposed=unfused,
)(_conv_call)
_conv_gradient = define(
    f"conv_gradient(Tensor first, Tensor second, str of, SymInt[] sizes, {_OPTIONS}) -> Tensor",
    batched=_batched_gradient,
)(_gradient_call)
