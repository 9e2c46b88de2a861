"""Conversion from and to PyTorch's BSR tensors."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemul._rules._blocks import as_shape
from tilemul._rules._types import is_bfloat16
from tilemul._sparse import _compressed
from tilemul._sparse._layout import Layout


def from_torch(tensor: Any) -> tuple[Layout, NDArray[Any]]:
    torch = importlib.import_module("torch")
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"expected a PyTorch tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.sparse_bsr:
        raise TypeError(
            f"expected the layout torch.sparse_bsr, not {tensor.layout}: "
            "to_sparse_bsr(block) converts a tensor"
        )
    if tensor.ndim != 2:
        raise ValueError(f"the matrix must be two-dimensional, not of shape {tuple(tensor.shape)}")
    tensor = tensor.detach()
    values = tensor.values()
    if values.dtype == torch.bfloat16:  # which NumPy lacks
        data = values.view(torch.int16).numpy(force=True)
        data = data.view(importlib.import_module("ml_dtypes").bfloat16)
    else:
        data = values.numpy(force=True)
    shape = as_shape(tensor.shape)
    grid = shape[0] // max(data.shape[1], 1), shape[1] // max(data.shape[2], 1)
    starts, cols = (x.numpy(force=True) for x in (tensor.crow_indices(), tensor.col_indices()))
    entries = _compressed.checked_entries(grid, starts, cols, len(data), "cols")
    return _compressed.from_blocks(entries, data, shape)


def to_torch(layout: Layout, values: NDArray[Any]) -> Any:
    torch = importlib.import_module("torch")
    starts, cols, data = _compressed.to_blocks(layout, values)
    if is_bfloat16(data.dtype):
        blocks = torch.from_numpy(data.view(np.int16)).view(torch.bfloat16)
    else:
        blocks = torch.from_numpy(data)
    indices = map(torch.from_numpy, (starts, cols))
    return torch.sparse_bsr_tensor(*indices, blocks, layout.shape, check_invariants=False)
