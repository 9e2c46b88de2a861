"""Which kernels serve a device. `_cpu` and `_triton._backend` have the same functions."""

from __future__ import annotations

import os
from typing import Any

import torch

from tilemul.torch._ops import _cpu


def backend_for(device: torch.device) -> Any:
    choice = os.environ.get("TILEMUL_TORCH_BACKEND") or "auto"
    if choice not in ("auto", "triton"):
        raise ValueError(f"TILEMUL_TORCH_BACKEND must be 'auto' or 'triton', not {choice!r}")
    if device.type not in ("cpu", "cuda"):
        raise NotImplementedError(f"tilemul runs on cpu and cuda tensors, not on {device}")
    if device.type == "cpu" and choice == "auto":
        return _cpu
    try:
        from tilemul.torch._triton import _backend
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise ImportError("tilemul's GPU kernels need Triton: install the 'gpu' extra") from error
    return _backend
