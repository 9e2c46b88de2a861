"""What the launchers know of the device, and the one place where kernels are launched."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import triton

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
OPTIONS = {"enable_fp_fusion": True}  # not the default in every Triton

# Triton reads TRITON_INTERPRET when a kernel is defined, so later changes to it mean nothing.
INTERPRETED = not isinstance(triton.language.sum, triton.JITFunction)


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
        if tensor.device.type == "cpu" and not INTERPRETED:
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


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Queue `kernel` on the current stream of `device`."""
    if programs >= 2**31:
        raise ValueError(f"the product needs {programs} tiles, more than one GPU launch can hold")
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel[(programs,)](*args, **options, **OPTIONS)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def power_of_two(extent: int, least: int, most: int) -> int:
    """The smallest power of two that covers `extent`, kept within bounds."""
    return max(least, min(most, 1 << max(extent - 1, 0).bit_length()))
