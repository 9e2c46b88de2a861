"""The rules of attention's options. Those of its shapes are the core's."""

from __future__ import annotations

import numbers
import operator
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
