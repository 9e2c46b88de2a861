"""The product of a layer whose weight is an ordinary floating-point tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tilemul.torch._autocast import autocast, is_autocasting
from tilemul.torch._dense import linear
from tilemul.torch._dispatch import compute
from tilemul.torch._library import is_exporting_to_onnx
from tilemul.torch._ops._linear import AFFINE
from tilemul.torch._weights import _amx

FLOATS = torch.float32, torch.bfloat16, torch.float16, torch.float64
PLAIN_TENSORS = Tensor, nn.Parameter


def are_plain_cpu_floats(x: Any, weight: Any) -> bool:
    if type(x) not in PLAIN_TENSORS or type(weight) not in PLAIN_TENSORS or is_exporting_to_onnx():
        return False
    is_usual = x.is_cpu and x.layout is weight.layout is torch.strided and not x.is_nested
    return is_usual and x.dtype in FLOATS and (x.dtype is weight.dtype or is_autocasting())


def float_linear(x: Any, weight: Any, bias: Any, is_transposed: bool) -> Any:
    """None if the product is PyTorch's to compute, or to refuse in its own words.

    Each layer's weight drives the interpreter out of the caches, so every line here counts.
    """
    if _amx.TYPES and _amx.is_faster(x):
        return None
    try:
        if weight.is_cpu and not is_autocasting():
            matrix = weight.T if is_transposed else weight
            tensors = (x, matrix) if bias is None else (x, matrix, bias)
            result: Any = compute(AFFINE, tensors, or_none=True)
            if result is not None:
                return result
        if are_plain_cpu_floats(x, weight):
            # Autocast keeps the cast of a weight, but not that of a view of it.
            return linear(x, autocast(weight).T if is_transposed else weight, bias)
    except (ValueError, TypeError):
        pass
    return None
