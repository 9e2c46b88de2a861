"""The GPU back end: guards in front of the launchers in this package."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tilemul import _native
from tilemul._einsum import _path, _slicing
from tilemul.torch._ops import _checks, _contraction
from tilemul.torch._ops._contraction import Contraction
from tilemul.torch._ops._index import Pattern
from tilemul.torch._triton import _device, _sparse
from tilemul.torch._triton._einsum import Description, Einsum
from tilemul.torch._triton._tables import Tables
from tilemul.torch._triton._walks import Footprint

_DEFAULT_CAP = 1 << 28  # elements; a smaller slice would not hide the launching of its kernels


def _end(tensor: Tensor) -> int:
    span = tensor.numel() if tensor.is_contiguous() else Footprint.of(tensor).span
    return tensor.data_ptr() + span * tensor.element_size()


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < _end(b) and b.data_ptr() < _end(a)


@contextlib.contextmanager
def _writing(out: Tensor, *inputs: Tensor | None) -> Iterator[Tensor]:
    """Check the types, and give `out`, or a stand-in for it if it overlaps an input."""
    _device.check(out, *inputs)
    if not out.is_contiguous() and _native.overlaps_itself(out.shape, out.stride(), 1):
        raise ValueError("the elements of out share memory")
    if any(tensor is not None and _overlap(tensor, out) for tensor in inputs):
        separate = out.clone()
        yield separate
        out.copy_(separate)
    else:
        yield out


def _steps(contraction: Contraction, operands: Sequence[Tensor], out: Tensor) -> Einsum:
    # A narrower `dtype` rounds the operands first, as on the CPU. A wider one needs no copy.
    dtype = contraction.dtype
    rounded = [x if dtype.itemsize > x.dtype.itemsize else x.to(dtype) for x in operands]
    strategy = contraction.strategy or _path.DEFAULT
    return Einsum(contraction.equation(operands), strategy, rounded, out, contraction.candidate)


def _slices(
    contraction: Contraction, operands: Sequence[Tensor], out: Tensor
) -> _slicing.Slices | None:
    def strides() -> list[tuple[int, ...]]:
        return [x.stride() for x in (*operands, out)]

    shapes = [operand.shape for operand in operands]
    equation, strategy = contraction.equation(operands), contraction.strategy or _path.DEFAULT
    return _slicing.within_limit(equation, shapes, strides, strategy, _DEFAULT_CAP)


def einsum(
    contraction: Contraction, operands: Sequence[Tensor], out: Tensor | None, alpha: Any, beta: Any
) -> Tensor:
    out = contraction.new_result(operands) if out is None else out
    _checks.check_factors(out.dtype, alpha, beta)
    with _writing(out, *operands) as target:
        if slices := _slices(contraction, operands, target):
            _contraction.in_slices(einsum, contraction, slices, target, alpha, beta, *operands)
        else:
            _steps(contraction, operands, target).run(alpha.real, beta.real)
    return out


def matmul(a: Tensor, b: Tensor, dtype: torch.dtype, order: str, *update: Any) -> Tensor:
    return einsum(_contraction.of_matmul(a, b, dtype, order), (a, b), *update)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return _contraction.linear_in_passes(einsum, x, weight, bias, activation)


def plan(
    contraction: Contraction,
    operands: Sequence[Tensor],
    out: Tensor | None,
    tuning: tuple[float, bool] | None,
) -> Description:
    target = contraction.new_result(operands) if out is None else out
    if out is not None and tuning is not None:  # which writes results
        target = out.new_empty_strided(out.shape, out.stride())
    _device.check(target, *operands)
    steps = _steps(contraction, operands, target)
    if tuning is not None:
        steps.tune(*tuning)
    return steps.describe()


def tables_of(pattern: Pattern) -> Tables:
    if pattern.tables is None:
        pattern.tables = Tables(pattern.layout, pattern.device)
    tables: Tables = pattern.tables
    return tables


def apply(
    pattern: Pattern,
    axis: int,
    transpose: bool,
    x: Tensor,
    values: Tensor,
    gate: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    _device.check(x, values, gate)
    features = pattern.layout.shape[not transpose]
    out = x.new_empty((*x.shape[:axis], features, *x.shape[axis + 1 :]))
    _sparse.apply(x, values, tables_of(pattern), axis, transpose, gate, out)
    return out if bias is None else out.add_(bias)


def sampled(
    pattern: Pattern,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    gate: Tensor | None,
    out: Tensor,
    alpha: complex,
    beta: complex,
) -> None:
    with _writing(out, *a, *b, gate) as target:
        pairs = list(zip(a, b, strict=True))
        _sparse.sampled(pairs, tables_of(pattern), gate, target, alpha.real, beta.real)


def block_norms(x: Tensor, block: int, norm: str) -> Tensor:
    _device.check(x)
    return _sparse.block_norms(x, block, norm)
