"""`matmul` and `einsum` on tensors: argument rules in front of the operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilemul.torch import _checks, _einsum_ops
from tilemul.torch._contraction import route_text, split_arguments


class Request(NamedTuple):
    """The leading arguments of the einsum operators."""

    subscripts: str
    operands: list[Tensor]
    conj: list[bool]
    dtype: torch.dtype
    route: str


def matmul(
    a: Tensor,
    b: Tensor,
    /,
    out: Tensor | None = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    dtype: torch.dtype | None = None,
    casting: str = "same_kind",
    order: str = "K",
) -> Tensor:
    """`alpha * (a @ b) + beta * out`, shaped as `torch.matmul`. Differentiable without `out`."""
    _checks.check_tensors({"a": a, "b": b})
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"matmul takes no scalars, but {_shapes(a, b)}")
    if a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"the inner sizes differ: {_shapes(a, b)}")
    for axis in range(-min(a.ndim, b.ndim), -2):
        left, right = a.shape[axis], b.shape[axis]
        if left != right and left != 1 and right != 1:
            raise ValueError(f"the stacks do not broadcast: {_shapes(a, b)}")
    rows, cols = "i" if a.ndim > 1 else "", "k" if b.ndim > 1 else ""
    subscripts = f"...{rows}j,...j{cols}->...{rows}{cols}"
    request = request_of(subscripts, {"a": a, "b": b}, out, dtype, casting, None, "")
    return run(request, out, alpha, beta, order)


def _shapes(a: Tensor, b: Tensor) -> str:
    return f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}"


def einsum(
    *operands: Any,
    out: Tensor | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    dtype: torch.dtype | None = None,
    casting: str = "safe",
    order: str = "K",
    optimize: Any = True,
    conj: Sequence[bool] | None = None,
    memory_limit: int | None = None,
) -> Tensor:
    """`tilemul.einsum` on tensors. Differentiable without `out`."""
    subscripts, named = split_arguments(operands)
    _checks.check_tensors(named)
    route = route_text(subscripts, named, optimize, memory_limit, None)
    request = request_of(subscripts, named, out, dtype, casting, conj, route)
    return run(request, out, alpha, beta, order)


def request_of(
    subscripts: str,
    named: dict[str, Tensor],
    out: Tensor | None,
    dtype: torch.dtype | None,
    casting: str,
    conj: Sequence[bool] | None,
    route: str,
) -> Request:
    if out is not None:
        _checks.check_tensors({**named, "out": out})
    elif dtype is None:
        named = {name: _checks.autocast(tensor) for name, tensor in named.items()}
    dtype = _checks.result_dtype(named, dtype, out, casting)
    flags = [False] * len(named) if conj is None else [bool(flag) for flag in conj]
    if len(flags) != len(named):
        raise ValueError(f"conj has {len(flags)} entries but there are {len(named)} operands")
    operands = list(named.values())
    for i, operand in enumerate(operands):
        # PyTorch would copy a lazy conjugate before the operator sees it.
        if operand.is_complex() and not torch.compiler.is_compiling() and operand.is_conj():
            operands[i], flags[i] = operand.conj(), not flags[i]
    return Request(subscripts, operands, flags, dtype, route)


def run(request: Request, out: Tensor | None, alpha: complex, beta: complex, order: str) -> Tensor:
    if order not in ("K", "C", "F", "A"):
        raise ValueError(f"order must be 'K', 'C', 'F' or 'A', not {order!r}")
    alpha, beta = _checks.check_update(out, alpha, beta, request.operands)
    if out is not None:
        _einsum_ops.einsum_out(*request, target := _checks.plain(out), alpha, beta)
        return out if target is out else out.copy_(target)
    result: Tensor = _einsum_ops.einsum(*request, alpha)
    if order == "F" or (order == "A" and all(_flip(t).is_contiguous() for t in request.operands)):
        return _flip(_flip(result).contiguous())
    return result


def _flip(tensor: Tensor) -> Tensor:
    return tensor.permute(tuple(range(tensor.ndim - 1, -1, -1)))
