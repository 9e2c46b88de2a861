"""Argument rules that the tensor functions share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def check_tensors(named: Mapping[str, Tensor | None]) -> None:
    """All are ordinary tensors, and on one device."""
    first, device = next(iter(named)), None
    for name, tensor in named.items():
        if tensor is None and name in ("out", "gate"):
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be an ordinary strided tensor, not sparse or nested")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{first} is on {device} but {name} is on {tensor.device}")


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as `torch.autocast` would hand it to a product."""
    kind = tensor.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):  # noqa: SIM102
        if tensor.is_floating_point() and tensor.dtype != torch.float64:
            return tensor.to(torch.get_autocast_dtype(kind))
    return tensor


def common_dtype(named: Mapping[str, Tensor], advice: str = "") -> torch.dtype:
    first = next(iter(named))
    dtype = named[first].dtype
    for name, tensor in named.items():
        if tensor.dtype != dtype:
            raise TypeError(f"{first} is {dtype} but {name} is {tensor.dtype}{advice}")
    return dtype


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _check_cast(what: str, source: torch.dtype, target: torch.dtype, casting: str) -> None:
    if casting in ("no", "equiv"):
        allowed = source == target
    elif casting == "safe":
        allowed = torch.promote_types(source, target) == target
    elif casting == "same_kind":
        allowed = _kind(source) <= _kind(target)  # torch.can_cast would break a compiled graph
    elif casting == "unsafe":
        allowed = True
    else:
        raise ValueError(
            f"casting must be 'no', 'equiv', 'safe', 'same_kind' or 'unsafe', not {casting!r}"
        )
    if not allowed:
        raise TypeError(f"cannot cast {what} from {source} to {target} with casting={casting!r}")


def result_dtype(
    named: Mapping[str, Tensor], dtype: torch.dtype | None, out: Tensor | None, casting: str
) -> torch.dtype:
    if dtype is None:
        dtype = common_dtype(named, ": pass dtype= to mix them")
    elif not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    for name, tensor in named.items():
        _check_cast(name, tensor.dtype, dtype, casting)
    if out is not None:
        _check_cast("the result", dtype, out.dtype, casting)
    return dtype


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _number(name: str, scale: Any) -> Any:
    """As one of Python's own numbers, the only ones that an operator takes."""
    if isinstance(scale, (int, float, complex)):
        return scale
    if isinstance(scale, np.number):
        return scale.item()
    raise TypeError(f"{name} must be a number, not {type(scale).__name__}")


def check_update(
    out: Tensor | None, alpha: complex, beta: complex, inputs: Iterable[Tensor | None]
) -> tuple[Any, Any]:
    """The rules of out = alpha * product + beta * out that need no shapes. Returns the scales."""
    alpha, beta = _number("alpha", alpha), _number("beta", beta)
    if out is None and beta != 0:
        raise ValueError("beta needs an out to scale")
    if out is not None and needs_gradient((out, *inputs)):
        raise RuntimeError(
            "a product with out= is not differentiable, but an argument requires a gradient: "
            "leave out= off, or use torch.no_grad()"
        )
    return alpha, beta


def check_out(out: Tensor, shape: Sequence[int], alpha: complex, beta: complex) -> None:
    if tuple(out.shape) != tuple(shape):
        raise ValueError(f"the result has shape {tuple(shape)} but out has {tuple(out.shape)}")
    if out.numel() and any(
        n > 1 and step == 0 for n, step in zip(shape, out.stride(), strict=True)
    ):
        raise ValueError("out is an expanded tensor, whose elements share memory")
    for name, scale in (("alpha", alpha), ("beta", beta)):
        if isinstance(scale, complex) and scale.imag and not out.is_complex():
            raise TypeError(f"{name} is {scale}, which a result of {out.dtype} cannot hold")


def plain(out: Tensor) -> Tensor:
    """`out`, or a copy of a lazy conjugate or negation, which no operator can write."""
    return out if torch.compiler.is_compiling() else out.resolve_conj().resolve_neg()


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of gates and scores that go with `dtype`."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32
