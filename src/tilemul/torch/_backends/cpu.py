"""The CPU back end. It hands shapes, strides and types to the planners of `tilemul._ops`."""

from __future__ import annotations

import functools
import importlib
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import tilemul as tm
from tilemul import _native
from tilemul._einsum._slicing import Slices
from tilemul._ops import _grouped, _tune
from tilemul._ops._attention import Attention, AttentionGradients
from tilemul._ops._block_norms import BlockNorms
from tilemul._ops._block_sparse import Sddmm, Spmm
from tilemul._ops._calls import CACHE, Runner
from tilemul._ops._candidates import PlannedEinsum
from tilemul._ops._einsum import CheckedEinsum, Einsum
from tilemul._ops._gemm import Gemm
from tilemul._rules import _labels
from tilemul._rules._convolution import Sliding, axes_of_format
from tilemul._rules._geometry import Geometry, Shape, dense
from tilemul.torch._backends._interface import (
    AttentionOptions,
    Contraction,
    Out,
    Quantized,
    Sparsity,
    SpmmOptions,
    Tuning,
)

_CONVOLUTION_RESULTS = {
    "y": _native.ConvolutionResult.output,
    "x": _native.ConvolutionResult.input_gradient,
    "w": _native.ConvolutionResult.weight_gradient,
}

_native.introduce_torch(
    torch,
    getattr(Tensor, "__dlpack_c_exchange_api__", None),
    os.fsencode(torch._C.__file__ or ""),
)


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    scalar = getattr(importlib.import_module("ml_dtypes") if name == "bfloat16" else np, name, None)
    if scalar is None and name != "bool":
        raise TypeError(f"tilemul has no kernels for {dtype}")
    result: np.dtype[Any] = np.dtype(scalar or bool)
    return result


def _geometry(tensor: Tensor) -> Geometry:
    dtype = numpy_dtype(tensor.dtype)
    strides = tuple([stride * dtype.itemsize for stride in tensor.stride()])
    return Geometry(tuple(tensor.shape), strides, dtype)


def _optional(tensor: Tensor | None) -> Geometry | None:
    return None if tensor is None else _geometry(tensor)


def _without_kernels(contraction: Contraction) -> Runner:
    """Products of bools, which only the NumPy front end has."""

    def run(out: Tensor | None, alpha: Any, beta: Any, *operands: Tensor) -> Tensor:
        result = contraction.new_result(operands) if out is None else out
        staged, equation = result.clone(), contraction.equation(operands)
        arguments: list[Any] = []
        for operand, labels in zip(operands, equation.inputs, strict=True):
            arguments += [operand.detach().to(torch.bool, copy=True).numpy(), labels]
        options: Any = {"alpha": alpha, "beta": beta, "dtype": bool, "casting": "unsafe"}
        tm.einsum(*arguments, equation.output, out=staged.numpy(), **options)
        return result.copy_(staged)

    return run


def _einsum(contraction: Contraction, out: Out, operands: Sequence[Tensor]) -> CheckedEinsum:
    subscripts, conj, dtype, _, order, strategy, _ = contraction
    options = Einsum(subscripts, numpy_dtype(dtype), "unsafe", order, strategy, conj)
    return CheckedEinsum(options, _optional(out), [_geometry(operand) for operand in operands])


def einsum(out: Out, *operands: Tensor, contraction: Contraction) -> Runner | Slices:
    checked = _einsum(contraction, out, operands)
    if checked.needs_numpy:
        return _without_kernels(contraction)
    if checked.slices:
        return checked.slices
    if contraction.candidate is not None:
        return PlannedEinsum(checked, contraction.candidate).call()
    return checked.for_any_size(stretches_out=False)


def report_einsum(
    out: Out, *operands: Tensor, contraction: Contraction, tuning: Tuning | None
) -> PlannedEinsum:
    def make() -> PlannedEinsum:
        planned = PlannedEinsum(_einsum(contraction, out, operands), contraction.candidate)
        if tuning is not None:
            _tune.tune(planned, False, tuning.budget, tuning.progress)
        return planned

    return _native.on_torch_threads(make)


def matmul(out: Out, *operands: Tensor, contraction: Contraction) -> Runner:
    if contraction.dtype == torch.bool:
        return _without_kernels(contraction)
    labels = _labels.matmul_labels(operands[0].ndim, operands[1].ndim)
    gemm = Gemm(labels, numpy_dtype(contraction.dtype), contraction.order or "C")
    return gemm.plan(_optional(out), *map(_geometry, operands))


def linear(out: None, *tensors: Tensor, activation: str | None, keeps_input: bool) -> Runner:
    operands = [*map(_geometry, tensors[: len(tensors) - keeps_input])]
    labels = _labels.linear_labels(*[len(x.shape) for x in operands])
    return Gemm(labels, operands[0].dtype, "C", activation, keeps_input).plan(None, *operands)


def convolution(
    operands: dict[str, Tensor],
    result: tuple[str, Shape, bool],
    sliding: Sliding,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    keeps_input: bool = False,
    border: str = "constant",
) -> Runner:
    """Two of "x", "w" and "y" are the operands. `result` names the third, and has its shape and
    whether its channels come last."""
    arrays = {name: _geometry(tensor) for name, tensor in operands.items()}
    (name, shape, channels_last), dtype = result, next(iter(arrays.values())).dtype
    arrays[name] = dense(shape, dtype, axes_of_format(len(shape), channels_last))
    return _native.plan_convolution(
        *(arrays["x"], arrays["w"], arrays["y"], dtype),
        *(sliding.stride, sliding.before, sliding.dilation, sliding.groups),
        result=_CONVOLUTION_RESULTS[name],
        border=_native.Border[border],
        bias=_optional(bias),
        activation=_native.Activation[activation or "none"],
        keeps_input=keeps_input,
    )


def _row_stride(x: Tensor) -> int | None:
    """None unless its rows are contiguous and evenly spaced."""
    if x.shape[-1] > 1 and x.stride(-1) != 1:
        return None
    try:
        return x.view(-1, x.shape[-1]).stride(0)
    except RuntimeError:
        return None


def quantized_linear(out: None, *tensors: Tensor, spec: Quantized, shape: Shape) -> Runner:
    x, values, scales, *bias = tensors[: len(tensors) - spec.keeps_input]
    stride = _row_stride(x)
    if stride is None or not all(tensor.is_contiguous() for tensor in (values, scales, *bias)):
        return lambda out, alpha, beta, *tensors: CACHE.tensors(
            None, 1, 0, spec, *[tensor.contiguous() for tensor in tensors]
        )
    return _native.plan_quantized(
        dense(shape, numpy_dtype(x.dtype), range(len(shape))),
        math.prod(shape[:-1]),
        stride * x.itemsize,
        spec.shape,
        spec.format,
        has_bias=bool(bias),
        is_transposed=spec.is_transposed,
        activation=_native.Activation[spec.activation or "none"],
        keeps_input=spec.keeps_input,
        input_bits=spec.input_bits,
    )


def grouped(out: None, a: Tensor, b: Tensor, offsets: Tensor) -> Runner:
    return _grouped.GroupedGemm(None).plan(None, *map(_geometry, (a, b, offsets)))


def attention(
    out: None, *operands: Tensor, options: AttentionOptions, keeps_statistics: bool
) -> Runner:
    causal, window, scale, layouts, _ = options
    spec = Attention(layouts, causal, window, scale, keeps_statistics)
    return spec.plan(None, *map(_geometry, operands))


def attention_gradients(out: None, *tensors: Tensor, options: AttentionOptions) -> Runner:
    spec = AttentionGradients(options.layouts, options.causal, options.window, options.scale)
    return spec.plan(None, *map(_geometry, tensors))


def spmm(out: None, *tensors: Tensor, options: SpmmOptions) -> Runner:
    (_, index), axis, transpose, is_gated = options
    assert index is not None
    values, x, *others = map(_geometry, tensors)
    gate = others.pop(0) if is_gated else None
    spec = Spmm(index, not transpose, False, axis, x.dtype, "same_kind", "C", None)
    return spec.plan(None, values, x, gate, others[0] if others else None)


def sddmm(out: Out, *tensors: Tensor, sparsity: Sparsity, dtype: torch.dtype) -> Runner:
    assert sparsity.block_index is not None
    matrices = tensors[: len(tensors) // 2 * 2]
    widest = functools.reduce(torch.promote_types, [matrix.dtype for matrix in matrices], dtype)
    values = _optional(out) or dense(sparsity.sizes.values, numpy_dtype(dtype), range(3))
    return Sddmm(sparsity.block_index, numpy_dtype(widest)).plan(values, *map(_geometry, tensors))


class _NormsOfTensor(NamedTuple):
    norms: BlockNorms

    def plan(self, out: None, x: Tensor) -> Runner:
        return self.norms.plan(None, _geometry(x))


def block_norms(x: Tensor, block: int, norm: str) -> Runner:
    spec = _NormsOfTensor(BlockNorms(block, norm))

    def run(out: None, alpha: Any, beta: Any, x: Tensor) -> Any:
        # The kernels take real numbers, along the middle of three axes, one of them contiguous.
        x = x.abs() if x.is_complex() else x if x.is_floating_point() else x.float()
        if x.stride(0) == 1:
            return CACHE.tensors(None, 1, 0, spec, x.T[..., None])[..., 0].T
        is_readable = x.stride(1) == 1 and x.shape[1] > 1
        return CACHE.tensors(None, 1, 0, spec, (x if is_readable else x.contiguous())[None])[0]

    return run
