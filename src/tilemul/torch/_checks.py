"""The rules that only tensors have. As in PyTorch, types never mix unless `dtype` says so."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tilemul._ops import _block_sparse
from tilemul._rules import _geometry, _options
from tilemul._rules._geometry import Geometry
from tilemul._rules._operands import refuse_sparse

# Most calls still work on 2.8. On 2.6, an exported sparse layer can be silently wrong.
if torch.__version__ < "2.8":
    raise ImportError(f"tilemul.torch needs PyTorch 2.10 or later, not {torch.__version__}")

_OPTIONAL = ("out", "gate", "bias", "key_mask")


def check_tensors(named: Mapping[str, Tensor | None]) -> None:
    """All are ordinary tensors, and on one device."""
    first, device = next(iter(named)), None
    for name, tensor in named.items():
        if tensor is None and name in _OPTIONAL:
            continue
        if not isinstance(tensor, Tensor):
            refuse_sparse(tensor)
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be an ordinary strided tensor, not sparse or nested")
        if device is None:
            device = tensor.device
        elif tensor.device != device:
            raise ValueError(f"{first} is on {device} but {name} is on {tensor.device}")


def numbered(operands: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"operand {i}": operand for i, operand in enumerate(operands)}


def common_dtype(named: Mapping[str, Tensor | None], advice: str = "") -> torch.dtype:
    (first, dtype), *others = [(name, x.dtype) for name, x in named.items() if x is not None]
    for name, other in others:
        if other != dtype:
            raise TypeError(f"{first} is {dtype} but {name} is {other}{advice}")
    return dtype


def kind_of(dtype: torch.dtype) -> int:
    """In the order of casting: 0 for bools, 1 for integers, 2 for floats and 3 for complex."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _check_cast(what: str, source: torch.dtype, target: torch.dtype, casting: str) -> None:
    if casting == "safe":
        allowed = torch.promote_types(source, target) == target
    elif casting == "same_kind":
        allowed = kind_of(source) <= kind_of(target)  # torch.can_cast breaks a compiled graph
    else:
        allowed = casting == "unsafe" or source == target
    if not allowed:
        raise TypeError(f"cannot cast {what} from {source} to {target} with casting={casting!r}")


def result_dtype(
    named: Mapping[str, Tensor], dtype: torch.dtype | None, out: Tensor | None, casting: str
) -> torch.dtype:
    _options.check_casting(casting)
    if dtype is None:
        dtype = common_dtype(named, ": pass dtype= to mix them")
    elif not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    for name, tensor in named.items():
        _check_cast(name, tensor.dtype, dtype, casting)
    if out is not None:
        _check_cast("the result", dtype, out.dtype, casting)
    return dtype


def result_order(order: Any, operands: Sequence[Tensor], follows_operands: bool = False) -> str:
    one_byte: Any = torch.uint8  # a Geometry's strides count bytes, and a tensor's count elements
    geometries = [Geometry(tuple(x.shape), x.stride(), one_byte) for x in operands]
    return _options.result_order(order, geometries, follows_operands)


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def refuse_derivative() -> None:
    raise RuntimeError(
        "a product with out= is not differentiable, but an argument requires a gradient or has a "
        "tangent: leave out= off, or detach the arguments"
    )


def check_update(
    out: Tensor | None, alpha: Any, beta: Any, inputs: Iterable[Tensor | None]
) -> tuple[Any, Any]:
    """The rules of out = alpha * product + beta * out that need no shapes. Returns the factors."""
    alpha, beta = _options.as_number("alpha", alpha), _options.as_number("beta", beta)
    _options.check_beta(beta, out)
    if out is not None and needs_gradient((out, *inputs)):
        refuse_derivative()
    return alpha, beta


def check_out(name: str, out: Tensor, shape: Sequence[int]) -> None:
    _geometry.check_out(name, tuple(out.shape), tuple(shape))
    steps = zip(shape, out.stride(), strict=True)
    if out.numel() and any(extent > 1 and step == 0 for extent, step in steps):
        raise ValueError("out is an expanded tensor, whose elements share memory")


def check_factors(dtype: torch.dtype, alpha: complex, beta: complex = 0) -> None:
    for name, factor in (("alpha", alpha), ("beta", beta)):
        if isinstance(factor, complex) and factor.imag and not dtype.is_complex:
            raise TypeError(f"{name}={factor!r} does not fit a product of type {dtype}")


def writable(out: Any) -> Any:
    """`out`, or a copy if it is a lazy conjugate or negation, which no operator can write."""
    if not isinstance(out, Tensor) or torch.compiler.is_compiling():
        return out
    return out.resolve_conj().resolve_neg()


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of gates and scores that go with `dtype`."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def check_gate(gate: Tensor | None, nblocks: int) -> None:
    if gate is not None:
        _block_sparse.check_gate(tuple(gate.shape), gate.dtype, not gate.is_complex(), nblocks)
