"""The CPU back end: the NumPy interface, on views of the tensors."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import tilemul as tm
from tilemul import _native
from tilemul._sparse import _products
from tilemul.torch._contraction import Contraction
from tilemul.torch._index import Pattern

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@functools.cache
def _openmp_entry() -> int:
    """The address of GOMP_parallel in the runtime that PyTorch loaded, or 0."""
    if "parallel backend: OpenMP" not in torch.__config__.parallel_info():
        return 0
    try:
        # A search from PyTorch's own library finds its runtime, not another package's copy.
        entry = ctypes.CDLL(torch._C.__file__, os.RTLD_NOLOAD).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


def _on_torch_threads(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """PyTorch's workers spin after each of its calls; beside ours they would halve our speed."""

    @functools.wraps(function)
    def borrowing(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        outer_limit = _native.borrow_openmp(_openmp_entry(), torch.get_num_threads())
        try:
            return function(*args, **kwargs)
        finally:
            _native.borrow_openmp(0, outer_limit)

    return borrowing


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    scalar = getattr(importlib.import_module("ml_dtypes") if name == "bfloat16" else np, name, None)
    if scalar is None:
        raise TypeError(f"tilemul has no kernels for {dtype}")
    result: np.dtype[Any] = np.dtype(scalar)
    return result


def _view(tensor: Tensor) -> NDArray[Any]:
    """Not `Tensor.numpy()`, which lacks bfloat16 and for ever forbids resizing the storage."""
    dtype = _numpy_dtype(tensor.dtype)
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    if not tensor.untyped_storage().nbytes():
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed")
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * dtype.itemsize for stride in tensor.stride()),
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor)).view(dtype)


def _gate_view(gate: Tensor | None) -> NDArray[Any] | None:
    return None if gate is None else _view(gate)


def _options(
    call: Contraction, out: Tensor, alpha: complex = 1, beta: complex = 0
) -> dict[str, Any]:
    return {
        "out": _view(out),
        "alpha": alpha,
        "beta": beta,
        "dtype": _numpy_dtype(call.dtype),
        "casting": "unsafe",  # already checked, by PyTorch's rules
        "optimize": call.route.optimize,
        "memory_limit": call.route.memory_limit,
        "conj": call.conj,
    }


@_on_torch_threads
def einsum(call: Contraction, out: Tensor, alpha: complex, beta: complex) -> None:
    arrays, options = [_view(t) for t in call.operands], _options(call, out, alpha, beta)
    if call.route.candidate is None:
        tm.einsum(call.subscripts, *arrays, **options)
    else:
        forced = tm.plan(call.subscripts, *arrays, candidate=call.route.candidate, **options)
        forced(*arrays, out=options["out"])


@_on_torch_threads
def plan(call: Contraction, out: Tensor, tuning: dict[str, Any] | None) -> Any:
    arrays, options = [_view(t) for t in call.operands], _options(call, out)
    if tuning is not None:
        return tm.tune(call.subscripts, *arrays, **options, **tuning)
    return tm.plan(call.subscripts, *arrays, candidate=call.route.candidate, **options)


@_on_torch_threads
def apply(
    x: Tensor,
    values: Tensor,
    pattern: Pattern,
    axis: int,
    transpose: bool,
    gate: Tensor | None,
    out: Tensor,
) -> None:
    w = tm.BlockSparse(pattern.layout, _view(values))
    _products.apply(w.T if transpose else w, _view(x), axis, _gate_view(gate), out=_view(out))


@_on_torch_threads
def sampled(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    pattern: Pattern,
    gate: Tensor | None,
    out: Tensor,
    alpha: complex,
    beta: complex,
) -> None:
    widest = functools.reduce(torch.promote_types, (t.dtype for t in (*a, *b, out)))
    tm.sampled_matmul(
        [_view(t) for t in a],
        [_view(t) for t in b],
        pattern.layout,
        tm.BlockSparse(pattern.layout, _view(out)),
        alpha=alpha,
        beta=beta,
        gate=_gate_view(gate),
        dtype=_numpy_dtype(widest),
    )


@_on_torch_threads
def block_scores(
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    block: Sequence[int],
    norm: str,
    out: Tensor,
    alpha: float,
    beta: float,
) -> None:
    tm.block_scores(
        [_view(t) for t in a], [_view(t) for t in b], block, norm, _view(out), alpha, beta
    )
