"""What the launchers know of the device, and the one place where kernels are launched."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
import triton

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_OPTIONS = {"enable_fp_fusion": True}  # not the default in every Triton

# Triton reads TRITON_INTERPRET when a kernel is defined, so later changes to it mean nothing.
INTERPRETED = not isinstance(triton.language.sum, triton.JITFunction)
if (
    INTERPRETED
    and triton.__version__.startswith("3.6")
    and np.lib.NumpyVersion(np.__version__) >= "2.4.0"
):
    raise ImportError(
        "the interpreter of Triton 3.6 fails with NumPy 2.4: install Triton 3.7 or later"
    )


class Chip(NamedTuple):
    name: str
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one program may use


H100 = Chip("H100", 90, 132, 227 * 1024)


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


def check(*tensors: torch.Tensor | None) -> None:
    """Refuse tensors that the kernels cannot serve."""
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.dtype not in DTYPES:
            raise TypeError(
                f"tilemul's GPU kernels take float16, bfloat16 and float32, not {tensor.dtype}"
            )
        if tensor.is_cpu and not INTERPRETED:
            raise RuntimeError(
                "TILEMUL_TORCH_BACKEND=triton runs CPU tensors only in Triton's interpreter: "
                "set TRITON_INTERPRET=1 before Triton is imported"
            )


def dot_mode(a: torch.dtype, b: torch.dtype) -> str:
    """How tiles are multiplied: as they are ("half"), or as float32 ("tf32" or "ieee")."""
    if a == b != torch.float32:
        # The interpreter's tl.dot misreads bfloat16; in float32 the products are the same.
        return "ieee" if INTERPRETED and a == torch.bfloat16 else "half"
    flags = torch.backends.cuda.matmul
    # From PyTorch 2.9, reading allow_tf32 raises once the newer flag has been set.
    allowed = (
        flags.fp32_precision == "tf32" if hasattr(flags, "fp32_precision") else flags.allow_tf32
    )
    return "tf32" if allowed else "ieee"


class Launch:
    """A kernel with all its arguments but the leading ones: the tensors and the scales."""

    def __init__(self, kernel: Any, programs: int, device: torch.device, **fixed: Any) -> None:
        if programs >= 2**31:
            raise ValueError(f"the product needs {programs} tiles, too many for one GPU launch")
        self.kernel, self.grid = kernel, (programs, 1, 1)
        self.fixed: dict[str, Any] = fixed | _OPTIONS
        self._device = device.index if device.type == "cuda" else -1
        self._trailing = [fixed[name] for name in kernel.arg_names if name in fixed]
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *leading: Any) -> None:
        """Queue the kernel on the device's current stream."""
        # Triton takes longer to look up a kernel by its arguments than a small one takes to run.
        variant = tuple(map(_variant, leading))
        with torch.cuda.device(self._device):
            if variant in self._compiled:
                self._compiled[variant](*leading, *self._trailing)
                return
            compiled = self.kernel[self.grid](*leading, **self.fixed)
            if not torch.version.hip:  # AMD's variants depend on more
                self._compiled[variant] = (self.kernel if INTERPRETED else compiled)[self.grid]


def _variant(argument: Any) -> Any:
    """All that Triton compiles into a kernel of a tensor, a descriptor, a float or None."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return type(argument)


def bind_context(device: torch.device) -> None:
    """The driver encodes a tensor descriptor only on a thread that has a CUDA context.

    Autograd's thread may have none yet. Any runtime call binds one, and a graph allows this one.
    """
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.is_current_stream_capturing()


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def power_of_two(extent: int, least: int, most: int) -> int:
    """The smallest power of two that covers `extent`, kept within bounds."""
    return max(least, min(most, 1 << max(extent - 1, 0).bit_length()))
