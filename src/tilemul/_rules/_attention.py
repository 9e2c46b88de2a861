"""Attention's options, and the broadcasting of its operands. The core checks their shapes."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

_WIDEST_WINDOW = 2**62


def checked_options(causal: Any, window: Any, scale: Any) -> tuple[bool, int | None, float | None]:
    if not isinstance(causal, (int, np.bool_)):
        raise TypeError(f"causal must be a bool, not {type(causal).__name__}")
    if window is not None:
        if isinstance(window, bool) or not isinstance(window, (int, numbers.Integral)):
            raise TypeError(f"window must be an integer or None, not {type(window).__name__}")
        if window < 1:
            raise ValueError(f"window must be at least 1, not {window}")
        window = min(window if isinstance(window, int) else operator.index(window), _WIDEST_WINDOW)
    if scale is not None and not isinstance(scale, (float, numbers.Real)):
        raise TypeError(f"scale must be a real number or None, not {type(scale).__name__}")
    return bool(causal), window, None if scale is None else float(scale)


def check_key_mask(dtype: object, is_bool: bool) -> None:
    if not is_bool:
        raise TypeError(
            f"key_mask must hold bools, true for real keys, not {dtype}: "
            "an additive bias is not supported"
        )


def broadcast(q: Any, k: Any, v: Any, key_mask: Any, expand: Callable[..., Any]) -> tuple[Any, ...]:
    """The operands, with batch and head axes of size 1 stretched by `expand(operand, shape)`.

    Shapes that do not fit are returned as they are, so that the core's error names the caller's.
    """
    operands, of_q, of_k, of_v = (q, k, v, key_mask), q.shape, k.shape, v.shape
    if not len(of_q) == len(of_k) == len(of_v) == 4:
        return operands
    batch, of_mask = of_q[0], (of_k[0], 0) if key_mask is None else key_mask.shape
    if len(of_mask) != 2:
        return operands
    heads_fit = of_k[1] == of_v[1] and (of_q[1] != 1 or of_k[1] == 1)
    if heads_fit and batch == of_k[0] == of_v[0] == of_mask[0]:
        return operands

    batches = batch, of_k[0], of_v[0], of_mask[0]
    for size in batches:
        batch = size if batch == 1 else batch
    key_heads = of_v[1] if of_k[1] == 1 else of_k[1]
    heads = key_heads if of_q[1] == 1 else of_q[1]
    if any(size != 1 and size != batch for size in batches) or of_v[1] not in (1, key_heads):
        return operands
    return (
        expand(q, (batch, heads, *of_q[2:])),
        expand(k, (batch, key_heads, *of_k[2:])),
        expand(v, (batch, key_heads, *of_v[2:])),
        None if key_mask is None else expand(key_mask, (batch, of_mask[1])),
    )
