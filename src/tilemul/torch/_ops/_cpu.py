"""The CPU back end. Tensors enter the native cache as they are; on a miss it asks `describe_*`."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import tilemul as tm
from tilemul import _native
from tilemul._planning import _forms as _planning
from tilemul._planning import _groups, _tune
from tilemul._planning._calls import CACHE, Runner
from tilemul._planning._candidates import PlannedEinsum
from tilemul._planning._einsum import Einsum, Options
from tilemul._rules import _forms
from tilemul._rules._geometry import Geometry, dense
from tilemul._sparse import _norms, _products
from tilemul._sparse._layout import Layout
from tilemul.torch._ops import _checks, _contraction
from tilemul.torch._ops._contraction import Contraction
from tilemul.torch._ops._index import Pattern


def _openmp_entry() -> int:
    """The address of GOMP_parallel in the runtime that PyTorch loaded, or 0."""
    if not torch.backends.openmp.is_available():
        return 0
    try:
        # A search from PyTorch's own library finds its runtime, not another package's copy.
        entry = ctypes.CDLL(torch._C.__file__, os.RTLD_NOLOAD).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


_native.introduce_torch(torch, getattr(Tensor, "__dlpack_c_exchange_api__", None), _openmp_entry())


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
    """Products of bools, which the NumPy front has."""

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


def _checked(
    given: Contraction, out: Tensor | None, operands: Sequence[Tensor]
) -> tuple[Contraction, Einsum]:
    dtype = _checks.result_dtype(_checks.numbered(operands), given.dtype, out, given.casting)
    order = _checks.result_order(given.order, operands, follows_operands=True)
    if out is not None:
        _checks.check_out("einsum", out, given.shape(operands))
    options = Options(
        given.subscripts, numpy_dtype(dtype), "unsafe", order, given.strategy, given.conj
    )
    einsum = Einsum(options, _optional(out), [_geometry(operand) for operand in operands])
    return given._replace(dtype=dtype, order=order), einsum


def describe_einsum(given: Sequence[Any], out: Tensor | None, *operands: Tensor) -> Runner:
    contraction, checked = _checked(Contraction(*given[1:]), out, operands)
    if checked.needs_numpy:
        return _without_kernels(contraction)
    if checked.slices:
        return functools.partial(_contraction.in_slices, einsum, contraction, checked.slices)
    if contraction.candidate is not None:
        return PlannedEinsum(checked, contraction.candidate).call()
    return checked.for_any_size(stretches_out=False)


def einsum(
    contraction: Contraction, operands: Sequence[Tensor], out: Tensor | None, alpha: Any, beta: Any
) -> Tensor:
    result: Tensor = CACHE.tensors(out, alpha, beta, (describe_einsum, *contraction), *operands)
    return result


def plan(
    contraction: Contraction,
    operands: Sequence[Tensor],
    out: Tensor | None,
    tuning: tuple[float, bool] | None,
) -> PlannedEinsum:
    def make() -> PlannedEinsum:
        planned = PlannedEinsum(_checked(contraction, out, operands)[1], contraction.candidate)
        if tuning is not None:
            _tune.tune(planned, False, *tuning)
        return planned

    return _native.on_torch_threads(make)


def describe_matmul(given: Sequence[Any], out: Tensor | None, a: Tensor, b: Tensor) -> Runner:
    _, dtype, casting, order = given
    form = _forms.matmul(tuple(a.shape), tuple(b.shape))
    dtype = _checks.result_dtype({"a": a, "b": b}, dtype, out, casting)
    contraction = _contraction.of_matmul(a, b, dtype, order := _checks.result_order(order, (a, b)))
    if out is not None:
        _checks.check_out("matmul", out, contraction.shape((a, b)))
    if dtype == torch.bool:
        return _without_kernels(contraction)
    operands = _geometry(a), _geometry(b)
    step = _planning.plan(form, operands, _optional(out), numpy_dtype(dtype), order)
    return _planning.for_any_size(form, step, stretches_out=False)


def matmul(
    a: Tensor, b: Tensor, dtype: torch.dtype, order: str, out: Tensor | None, alpha: Any, beta: Any
) -> Tensor:
    options = describe_matmul, dtype, "unsafe", order
    result: Tensor = CACHE.tensors(out, alpha, beta, options, a, b)
    return result


def describe_linear(
    given: Sequence[Any], _: None, x: Tensor, weight: Tensor, *others: Tensor
) -> Runner:
    """The others are any bias, and then, if it `keeps_input`, the tensor for that."""
    _, activation, keeps_input = given
    bias = others[0] if len(others) > keeps_input else None
    form = _checks.check_linear(x, weight, bias, activation)
    if not x.is_floating_point():
        return lambda out, alpha, beta, x, weight, bias=None: _contraction.linear_in_passes(
            einsum, x, weight, bias, None
        )
    operands = tuple(_geometry(tensor) for tensor in (x, weight, bias) if tensor is not None)
    step = _planning.plan(form, operands, None, operands[0].dtype, "C", activation, keeps_input)
    return _planning.for_any_size(form, step, stretches_out=False)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    operands = (x, weight) if bias is None else (x, weight, bias)
    result: Tensor = CACHE.tensors(None, 1, 0, (describe_linear, activation, False), *operands)
    return result


def describe_apply(given: Any, _: None, values: Tensor, x: Tensor, *others: Tensor) -> Runner:
    """The others are any gate and any bias."""
    _, index, axis, transpose, gated = given
    gate, bias = (*others, None)[:2] if gated else (None, *others, None)[:2]
    sides = index.shape[::-1] if transpose else index.shape
    axis = _checks.check_applied(x, values, gate, index.values_shape, sides, axis)
    if bias is not None and not _suits_last_pass(bias, x.dtype, sides[1]):
        unbiased = _native.CallCache(1 << 16).tensors
        return lambda out, alpha, beta, *tensors: unbiased(
            out, alpha, beta, given, *tensors[:-1]
        ).add_(tensors[-1])
    options = None, index, not transpose, False, axis, (numpy_dtype(x.dtype), "same_kind", "C")
    return _products.describe(
        options, None, _geometry(values), _geometry(x), _optional(gate), _optional(bias)
    )


def _suits_last_pass(bias: Tensor, dtype: torch.dtype, features: int) -> bool:
    are_real = dtype.is_floating_point and bias.is_floating_point()
    sums_alike = _checks.real_dtype(bias.dtype) == _checks.real_dtype(dtype)
    return are_real and sums_alike and bias.shape == (features,)


def apply(
    pattern: Pattern,
    axis: int,
    transpose: bool,
    x: Tensor,
    values: Tensor,
    gate: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    layout, others = pattern.layout, [tensor for tensor in (gate, bias) if tensor is not None]
    options = describe_apply, layout._index, axis, transpose, gate is not None
    result: Tensor = layout._calls.tensors(None, 1, 0, options, values, x, *others)
    return result


def sampled_arguments(
    layout: Layout, a: Sequence[Tensor], b: Sequence[Tensor], gate: Tensor | None, dtype: Any
) -> tuple[Any, ...]:
    """The options and the operands."""
    matrices = [matrix for pair in zip(a, b, strict=True) for matrix in pair]
    options = _describe_sampled, layout._index, dtype
    return options, *matrices, *(() if gate is None else (gate,))


def _describe_sampled(given: Any, out: Tensor | None, *operands: Tensor) -> Runner:
    _, index, dtype = given
    matrices = operands[: len(operands) // 2 * 2]
    dtype = dtype if out is None else out.dtype
    widest = functools.reduce(torch.promote_types, [matrix.dtype for matrix in matrices], dtype)
    values = _optional(out) or dense(index.values_shape, numpy_dtype(dtype), range(3))
    options = None, index, numpy_dtype(widest)
    return _products.describe_sampled(options, values, *map(_geometry, operands))


def sampled(
    pattern: Pattern,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    gate: Tensor | None,
    out: Tensor,
    alpha: Any,
    beta: Any,
) -> None:
    layout = pattern.layout
    layout._calls.tensors(out, alpha, beta, *sampled_arguments(layout, a, b, gate, out.dtype))


def describe_grouped(given: Any, _: None, a: Tensor, b: Tensor, offsets: Tensor) -> Runner:
    _checks.check_grouped(a, b, offsets)
    return _groups.describe(given, None, _geometry(a), _geometry(b), _geometry(offsets))


def _describe_norms(given: Any, _: None, x: Tensor) -> Runner:
    return _norms.describe(given, None, _geometry(x))


def block_norms(x: Tensor, block: int, norm: str) -> Tensor:
    """The norm of each block of rows of a matrix, for each column."""
    x = x.abs() if x.is_complex() else x if x.is_floating_point() else x.float()
    options = _describe_norms, block, norm
    if x.stride(0) == 1:
        return CACHE.tensors(None, 1, 0, options, x.T[..., None])[..., 0].T  # type: ignore[no-any-return]
    is_readable = x.stride(1) == 1 and x.shape[1] > 1
    return CACHE.tensors(None, 1, 0, options, (x if is_readable else x.contiguous())[None])[0]  # type: ignore[no-any-return]
