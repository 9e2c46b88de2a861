"""Plans a traced program for the sizes of one call. A recipe's code calls these functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilemul import _native
from tilemul._ops._calls import Runner
from tilemul._ops._gemm import Gemm
from tilemul._rules._convolution import Sliding
from tilemul._rules._geometry import Geometry
from tilemul._rules._labels import AxisLabels
from tilemul._tuning import _store

MISS: Any = object()  # a replay's result if a guard fails
EAGER: Any = object()  # and if the call is the module's own to compute

Array = tuple[Any, ...]  # the fields of a Geometry


def gemm(out: Array, *operands: Array, labels: AxisLabels, activation: str | None) -> _native.Call:
    result, *inputs = map(Geometry._make, (out, *operands))
    step = Gemm(labels, result.dtype, "C", activation).step(result, *inputs)
    is_layer = len(inputs[1].shape) == 2
    return (is_layer and step.problem and step.problem.plan_streaming()) or step.call


def quantized(
    out: Array,
    x: Array,
    *others: Array,
    format: str,
    shape: tuple[int, int],
    bits: int,
    activation: str | None,
) -> _native.Call:
    rows = Geometry._make(x)
    return _native.plan_quantized(
        Geometry._make(out),
        rows.shape[0],
        rows.strides[0],
        shape,
        format,
        has_bias=len(others) > 2,
        is_transposed=False,
        activation=_native.Activation[activation or "none"],
        keeps_input=False,
        input_bits=bits,
    )


def convolution(
    out: Array,
    x: Array,
    weight: Array,
    *others: Array,
    sliding: Sliding,
    border: str,
    activation: str | None,
    has_scale: bool = False,
    has_residual: bool = False,
) -> _native.Call:
    """`others` are any scale, bias and residual."""
    y, bias = Geometry._make(out), others[has_scale : len(others) - has_residual]
    return _native.plan_convolution(
        *(Geometry._make(x), Geometry._make(weight), y, y.dtype),
        *(sliding.stride, sliding.before, sliding.dilation, sliding.groups),
        border=_native.Border[border],
        has_scale=has_scale,
        bias=Geometry._make(bias[0]) if bias else None,
        has_residual=has_residual,
        activation=_native.Activation[activation or "none"],
    )


def pooling(
    out: Array, x: Array, *, taps: tuple[int, ...] | None, sliding: Sliding, is_max: bool
) -> _native.Call:
    """Without `taps`, the window is the whole of each channel."""
    y, images = Geometry._make(out), Geometry._make(x)
    window = images.shape[1], 1, *(taps or images.shape[2:])
    return _native.plan_convolution(
        *(images, Geometry(window, (0,) * len(window), y.dtype), y, y.dtype),
        *(sliding.stride, sliding.before, sliding.dilation, images.shape[1]),
        fill=-math.inf if is_max else 0,
        has_weights=False,
        takes_maximum=is_max,
    )


def attention(out: Array, *operands: Array, causal: bool, scale: float | None) -> _native.Call:
    result, q, k, v, *mask = map(Geometry._make, (out, *operands))
    return _native.plan_attention_step(q, k, v, mask[0] if mask else None, result, causal, scale)


def products(
    planners: Sequence[Callable[..., _native.Call]], *arrays: Sequence[Array]
) -> _native.Call:
    calls = [plan(*each) for plan, each in zip(planners, arrays, strict=True)]
    return calls[0] if len(calls) == 1 else _native.joint(calls)


def remembering(plan: Callable[..., _native.Call]) -> Callable[..., _native.Call]:
    """When only a cache has grown, all steps but attention keep their plans."""
    return functools.lru_cache(maxsize=2)(lambda _circumstances, *sizes: plan(*sizes))


class Recipe:
    """`make(circumstances, *sizes)` returns the program."""

    def __init__(
        self, make: Callable[..., _native.Call], fixed: dict[int, tuple[Any, ...]]
    ) -> None:
        self._make = make
        self._fixed = fixed  # the type, shape and strides of the operands that have no guards

    def plan(self, sizes: Sequence[int], tensors: Sequence[Tensor]) -> Runner:
        for i, expected in self._fixed.items():
            x = tensors[i]
            if not x.is_cpu or (x.dtype, x.shape, x.stride()) != expected:
                return lambda *_: MISS
        return self._make((torch.get_num_threads(), str(_store.in_use())), *sizes)


class Sized(tuple[Any, ...]):
    """A spec for the call cache: a recipe, and the sizes that it needs."""

    __slots__ = ()

    def plan(self, out: None, *tensors: Tensor) -> Runner:
        recipe: Recipe = self[0]
        return recipe.plan(self[1:], tensors)
