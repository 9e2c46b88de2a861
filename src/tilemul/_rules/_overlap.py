"""Whether writing one array can change another. In doubt, the answer is yes."""

from __future__ import annotations

from bisect import bisect_left
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilemul import _native
from tilemul._rules._geometry import Strided

_Tag = TypeVar("_Tag")

_MAX_WORK = 10_000  # the exact question is NP-complete


def overlap(a: NDArray[Any], b: NDArray[Any]) -> bool:
    return bool(np.may_share_memory(np.asarray(a), np.asarray(b), _MAX_WORK))  # type: ignore[arg-type, unused-ignore]


def overlaps_itself(array: Strided) -> bool:
    """Whether two indices may name one element, so that threads would race for it."""
    return _native.overlaps_itself(array.shape, array.strides, array.dtype.itemsize)


class OverlapFinder(Generic[_Tag]):
    """A growing set of arrays, sorted by address, so that a new one meets only its neighbours."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._entries: list[tuple[int, NDArray[Any], _Tag]] = []  # the end, the array, its tag
        self._longest = 0

    def add(self, array: NDArray[Any], tag: _Tag) -> list[_Tag]:
        """Returns the tags of the earlier arrays that this one overlaps."""
        if array.size == 0:
            return []
        reaches = [stride * (n - 1) for stride, n in zip(array.strides, array.shape, strict=True)]
        start = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
        end = start + sum(map(abs, reaches)) + array.itemsize
        near = slice(*(bisect_left(self._starts, x) for x in (start - self._longest, end)))
        found = [
            other_tag
            for other_end, other, other_tag in self._entries[near]
            if other_end > start and overlap(array, other)
        ]
        at = bisect_left(self._starts, start)
        self._starts.insert(at, start)
        self._entries.insert(at, (end, array, tag))
        self._longest = max(self._longest, end - start)
        return found
