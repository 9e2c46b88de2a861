"""How each label of a contraction is cut into chunks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import dask
from dask.utils import parse_bytes

from tilemul._rules._subscripts import Labels

Cuts = tuple[int, ...]  # the sizes of the chunks along one axis
Chunks = dict[int, Cuts]  # by label

# Chains run side by side. The count is fixed, so that the bits do not depend on the cluster.
WANTED_CHAINS = 8
LEAST_TASK_BYTES = 8 << 20  # less is not worth a visit to the scheduler


def common_chunks(
    cuts: Sequence[Sequence[Cuts]], terms: Sequence[Labels], output: Labels, itemsize: int
) -> Chunks:
    """Cut a label wherever an operand does, and further if the result's chunks are too large."""
    ends = {label: {0} for label in output}  # one of size 1 may be in no operand
    for axes, term in zip(cuts, terms, strict=True):
        for axis, label in zip(axes, term, strict=True):
            ends.setdefault(label, {0}).update(itertools.accumulate(axis) if sum(axis) > 1 else ())
    chunks = {
        label: tuple(stop - start for start, stop in itertools.pairwise(sorted(found))) or (1,)
        for label, found in ends.items()
    }
    sizes = [math.prod(map(max, axes)) for axes in cuts]
    limit = parse_bytes(dask.config.get("array.chunk-size")) // itemsize
    is_sum_cut = any(len(chunks[label]) > 1 for label in chunks.keys() - output)
    if is_sum_cut and math.prod(len(chunks[label]) for label in output) < WANTED_CHAINS:
        # Chains that each carried a sum as large as the operands would gain nothing side by side.
        total = sum(math.prod(map(sum, axes)) for axes in cuts)
        limit = min(limit, max(total // WANTED_CHAINS, LEAST_TASK_BYTES // itemsize))
    # Cutting a label of the largest operand sends each piece of it to one task, not to all.
    favoured = terms[sizes.index(max(sizes))]
    while math.prod(max(chunks[label]) for label in output) > max(limit, *sizes):
        label = max(output, key=lambda x: (max(chunks[x]), x in favoured))
        halves = ((size - size // 2, size // 2) for size in chunks[label])
        chunks[label] = tuple(filter(None, itertools.chain(*halves)))
    return chunks


def aligned(array: Any, term: Labels, chunks: Chunks) -> Any:
    """The array, cut as its labels are; a broadcast axis stays whole."""
    sizes = zip(array.shape, term, strict=True)
    return array.rechunk(tuple(chunks[label] if size > 1 else (1,) for size, label in sizes))
