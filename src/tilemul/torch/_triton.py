"""The GPU back end: guards in front of the launchers of `tilemul._gpu`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tilemul import _path
from tilemul._geometry import Geometry
from tilemul._gpu import _device, _sparse
from tilemul._gpu._einsum import Einsum
from tilemul._gpu._walks import Footprint
from tilemul._overlap import overlaps_itself
from tilemul.torch._contraction import Contraction
from tilemul.torch._index import Pattern

_BYTE = np.dtype("u1")  # since the strides count elements


def _end(tensor: Tensor) -> int:
    span = tensor.numel() if tensor.is_contiguous() else Footprint.of(tensor).span
    return tensor.data_ptr() + span * tensor.element_size()


def _overlap(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() < _end(b) and b.data_ptr() < _end(a)


@contextlib.contextmanager
def _writing(out: Tensor, *inputs: Tensor | None) -> Iterator[Tensor]:
    """Check the types, and give `out`, or a stand-in for it if it overlaps an input."""
    _device.check(out, *inputs)
    if not out.is_contiguous() and overlaps_itself(Geometry(out.shape, out.stride(), _BYTE)):
        raise ValueError("the elements of out share memory")
    if any(tensor is not None and _overlap(tensor, out) for tensor in inputs):
        separate = out.clone()
        yield separate
        out.copy_(separate)
    else:
        yield out


def _steps(call: Contraction, out: Tensor) -> Einsum:
    # A narrower `dtype` rounds the operands first, as on the CPU. A wider one needs no copy.
    operands = [
        t if call.dtype.itemsize > t.dtype.itemsize else t.to(call.dtype) for t in call.operands
    ]
    strategy = _path.strategy(call.route.optimize, call.route.memory_limit)
    return Einsum(call.equation, strategy, operands, out, call.route.candidate)


def einsum(call: Contraction, out: Tensor, alpha: complex, beta: complex) -> None:
    with _writing(out, *call.operands) as target:
        _steps(call, target).run(alpha.real, beta.real)


def plan(call: Contraction, out: Tensor, tuning: dict[str, Any] | None) -> object:
    _device.check(out, *call.operands)
    steps = _steps(call, out)
    if tuning is not None:
        steps.tune(**tuning)
    return steps.describe()


def apply(
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    axis: int,
    transpose: bool,
    gate: Tensor | None,
    out: Tensor,
) -> None:
    _device.check(x, values, gate)
    _sparse.apply(x, values, pattern.tables, axis, transpose, gate, out)


def sampled(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    pattern: Pattern,
    gate: Tensor | None,
    out: Tensor,
    alpha: complex,
    beta: complex,
) -> None:
    with _writing(out, *a, *b, gate) as target:
        pairs = list(zip(a, b, strict=True))
        _sparse.sampled(pairs, pattern.tables, gate, target, alpha.real, beta.real)


def block_scores(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    block: Sequence[int],
    norm: str,
    out: Tensor,
    alpha: float,
    beta: float,
) -> None:
    _device.check(out, *a, *b)  # overlap is harmless: the norms are taken before out is written
    _sparse.block_scores(list(zip(a, b, strict=True)), block, norm, out, alpha, beta)
