"""Choosing the blocks to keep, by Frobenius norm."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ELEMENTS_AT_ONCE = 1 << 18


def _norms(blocks: NDArray[Any]) -> NDArray[np.float64]:
    """The norm over the last two axes, in slices so that the widened copy stays small."""
    norms = np.empty(blocks.shape[:-2])
    wide = np.complex128 if blocks.dtype.kind == "c" else np.float64
    step = max(1, _ELEMENTS_AT_ONCE // max(1, math.prod(blocks.shape[1:])))
    for start in range(0, len(blocks), step):
        sizes = np.abs(blocks[start : start + step].astype(wide))
        # Scaled by the largest entry, squares neither overflow nor vanish.
        largest = sizes.max(axis=(-2, -1))
        with np.errstate(all="ignore"):
            sizes /= np.where(largest > 0, largest, 1)[..., None, None]
            norms[start : start + step] = largest * np.sqrt(np.square(sizes).sum(axis=(-2, -1)))
    return norms


def strongest(blocks: NDArray[Any], count: int) -> NDArray[np.intp]:
    """The flat numbers, increasing, of the `count` blocks of largest norm.

    Ties go to the earlier block. A block with NaN ranks first, so that pruning hides no fault.
    """
    norms = np.nan_to_num(_norms(blocks).ravel(), nan=np.inf, posinf=np.inf)
    return np.sort(np.argsort(-norms, kind="stable")[:count])
