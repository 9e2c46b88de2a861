"""How each label of a contraction is cut into chunks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import dask
from dask.utils import parse_bytes

from tilemul._subscripts import Labels

Cuts = tuple[int, ...]  # the sizes of the chunks along one axis
Chunks = dict[int, Cuts]  # by label


def common_chunks(
    cuts: Sequence[Sequence[Cuts]], terms: Sequence[Labels], output: Labels, itemsize: int
) -> Chunks:
    """Cut a label wherever an operand does, and further if the result's chunks would be huge."""
    ends = {label: {0} for label in output}  # one of size 1 may be in no operand
    for axes, term in zip(cuts, terms, strict=True):
        for axis, label in zip(axes, term, strict=True):
            ends.setdefault(label, {0}).update(itertools.accumulate(axis) if sum(axis) > 1 else ())
    chunks = {
        label: tuple(stop - start for start, stop in itertools.pairwise(sorted(found))) or (1,)
        for label, found in ends.items()
    }
    usual = parse_bytes(dask.config.get("array.chunk-size")) // itemsize
    largest = max(usual, *(math.prod(map(max, axes)) for axes in cuts))
    while math.prod(max(chunks[label]) for label in output) > largest:
        label = max(output, key=lambda label: max(chunks[label]))
        halves = ((size - size // 2, size // 2) for size in chunks[label])
        chunks[label] = tuple(filter(None, itertools.chain(*halves)))
    return chunks


def aligned(array: Any, term: Labels, chunks: Chunks) -> Any:
    """The array, cut as its labels are; a broadcast axis stays whole."""
    sizes = zip(array.shape, term, strict=True)
    return array.rechunk(tuple(chunks[label] if size > 1 else (1,) for size, label in sizes))
