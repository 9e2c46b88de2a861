"""What the launchers know of the device, and the one place where kernels are launched."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
import torch
import triton
from torch import Tensor
from triton.runtime.errors import OutOfResources, PTXASError
from triton.tools.tensor_descriptor import TensorDescriptor

from tilemul._ops._calls import Runner
from tilemul.torch import _checks
from tilemul.torch._backends.triton import _ptxas
from tilemul.torch._backends.triton._chips import H100, Chip

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
# A kernel lacks memory or registers, or is not safe to assemble. Nothing has then been queued.
CANNOT_LAUNCH = OutOfResources, PTXASError
_OPTIONS = {"enable_fp_fusion": True}  # not the default in every Triton
_AnyTile = TypeVar("_AnyTile", bound=Hashable)
_Planner = TypeVar("_Planner", bound=Callable[..., Runner])
_REAL = int, float
_FLAGS = torch.backends.cuda.matmul
_HAS_NEWER_FLAG = hasattr(_FLAGS, "fp32_precision")

# Triton reads TRITON_INTERPRET when a kernel is defined, so later changes to it mean nothing.
INTERPRETED = not isinstance(triton.language.sum, triton.JITFunction)
_HAS_NUMPY_2_4 = np.lib.NumpyVersion(np.__version__) >= "2.4.0"
if INTERPRETED and triton.__version__.startswith("3.6") and _HAS_NUMPY_2_4:
    raise ImportError(
        "the interpreter of Triton 3.6 fails with NumPy 2.4: install Triton 3.7 or later"
    )


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return H100._replace(name="Triton interpreter")
    properties = torch.cuda.get_device_properties(device)
    return Chip(
        properties.name,
        properties.major * 10 + properties.minor,
        properties.multi_processor_count,
        getattr(properties, "shared_memory_per_block_optin", 64 * 1024),
    )


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"tilemul's GPU kernels take float16, bfloat16 and float32, not {dtype}")


def check(*tensors: Tensor | None) -> None:
    """Refuse tensors that the kernels cannot serve."""
    for tensor in tensors:
        if tensor is None:
            continue
        check_dtype(tensor.dtype)
        if tensor.is_cpu and not INTERPRETED:
            raise RuntimeError(
                "TILEMUL_TORCH_BACKEND=triton runs CPU tensors only in Triton's interpreter: "
                "set TRITON_INTERPRET=1 before Triton is imported"
            )


def allows_tf32() -> bool:
    # From PyTorch 2.9, reading allow_tf32 raises once the newer flag has been set.
    return bool(_FLAGS.fp32_precision == "tf32" if _HAS_NEWER_FLAG else _FLAGS.allow_tf32)


def for_each_precision(plan: _Planner) -> _Planner:
    """Decorates a function of the back end, to plan again when PyTorch's flag for TF32 changes.

    The call cache does not know that flag, so each call that depends on it reads it.
    """

    def planner(out: Tensor | None, *tensors: Tensor, **options: Any) -> Runner:
        runners: dict[bool, Any] = {allows_tf32(): (first := plan(out, *tensors, **options))}
        floats = {x.dtype for x in tensors if x.is_floating_point()}
        if floats in ({torch.float16}, {torch.bfloat16}):
            return first

        def run(out: Tensor | None, alpha: Any, beta: Any, *tensors: Tensor) -> Any:
            if (allowed := allows_tf32()) not in runners:
                runners[allowed] = plan(out, *tensors, **options)
            return runners[allowed](out, alpha, beta, *tensors)

        return run

    return cast(_Planner, planner)


def factors(out: Tensor | None, alpha: Any, beta: Any) -> tuple[float, float | None]:
    """alpha and beta as the kernels take them: real, and None for a beta of 0."""
    if type(alpha) not in _REAL or type(beta) not in _REAL or (beta and out is None):
        alpha, beta = _checks.check_update(out, alpha, beta, ())
        _checks.check_factors(torch.float32, alpha, beta)
    return float(alpha.real), float(beta.real) or None


def dot_mode(a: torch.dtype, b: torch.dtype) -> str:
    """How tiles are multiplied: as they are ("half"), or as float32 ("tf32" or "ieee")."""
    if a == b != torch.float32:
        # The interpreter's tl.dot misreads bfloat16; in float32 the products are the same.
        return "ieee" if INTERPRETED and a == torch.bfloat16 else "half"
    return "tf32" if allows_tf32() else "ieee"


class Launch:
    """A kernel with all its arguments but the leading ones: the tensors and the factors."""

    def __init__(self, kernel: Any, programs: int, device: torch.device, **fixed: Any) -> None:
        if programs >= 2**31:
            raise ValueError(f"the product needs {programs} tiles, too many for one GPU launch")
        self.kernel, self.grid = kernel, (programs, 1, 1)
        self.fixed: dict[str, Any] = fixed | _OPTIONS
        self._device = device.index if device.type == "cuda" else None
        self._has_descriptors = fixed.get("DESCRIPTORS") and self._device is not None
        self._trailing = [fixed.get(name, default) for name, default in _parameters(kernel)]
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *leading: Any) -> None:
        """Queue the kernel on the device's current stream."""
        if self._device is not None and self._device != torch.cuda.current_device():
            with torch.cuda.device(self._device):
                return self(*leading)
        if self._has_descriptors:
            # The driver encodes them only on a thread that has a context, and autograd's may have
            # none yet. Any runtime call binds one, and a graph allows this one.
            torch.cuda.is_current_stream_capturing()
        # Triton takes longer to look up a kernel by its arguments than a small one takes to run.
        variant = tuple(
            [(x.dtype, x.data_ptr() % 16) if isinstance(x, Tensor) else type(x) for x in leading]
        )
        if compiled := self._compiled.get(variant):
            compiled(*leading, *self._trailing[len(leading) :])
        elif self.grid[0]:
            try:
                if not INTERPRETED:
                    _ptxas.check(
                        self.kernel.warmup(*leading, grid=self.grid, **self.fixed).asm["ptx"]
                    )
                compiled = self.kernel[self.grid](*leading, **self.fixed)
            except CANNOT_LAUNCH as error:
                # A copy has no traceback, which would keep the tensors.
                self._compiled[variant] = functools.partial(_raise_copy, copy.copy(error))
                raise
            self._compiled[variant] = (self.kernel if INTERPRETED else compiled)[self.grid]


def _raise_copy(error: Exception, *_: Any) -> NoReturn:
    raise copy.copy(error)


def first_that_launches(
    plan: Callable[[_AnyTile], Callable[..., None]], tiles: Sequence[_AnyTile]
) -> Callable[..., None]:
    """Runs the plan of the first tile that the chip has room for, which only the compiler knows.

    That also depends on `beta` and on addresses. So each call starts from the first tile, and its
    bits do not depend on earlier calls. Only a plan's last launch may write a user's `out`.
    """
    first, planned = plan(tiles[0]), functools.cache(plan)

    def run(*arguments: Any) -> None:
        try:
            return first(*arguments)
        except CANNOT_LAUNCH:
            for tile in tiles[1:]:
                with contextlib.suppress(*CANNOT_LAUNCH):
                    return planned(tile)(*arguments)
            raise

    return run


@functools.cache
def _parameters(kernel: Any) -> list[tuple[str, Any]]:
    return [(x.name, x.default) for x in inspect.signature(kernel.fn).parameters.values()]


def descriptor_maker(
    dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], tile: Sequence[int]
) -> Callable[[Tensor], Any]:
    """Makes TMA descriptors for aligned tensors, without Triton's checks of each."""
    empty = torch.empty(0, dtype=dtype, device="cpu")
    fields = vars(TensorDescriptor(empty, list(shape), list(strides), list(tile)))

    def descriptor_of(tensor: Tensor) -> Any:
        descriptor = object.__new__(TensorDescriptor)
        vars(descriptor).update(fields, base=tensor)
        return descriptor

    return descriptor_of
