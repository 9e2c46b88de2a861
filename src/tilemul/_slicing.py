"""Keeps an einsum's intermediates within `memory_limit` by contracting it slice by slice."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilemul import _dtypes, _path
from tilemul._einsum_steps import Einsum

Chunks = dict[int, int]  # label -> how much of it one slice takes

# Each slice costs a Python call, and a small one needs less memory than a thread's scratch.
_SMALL_SLICE = 4096
_MANY_SLICES = 64


def chunks_within_limit(einsum: Einsum) -> Chunks:
    """Empty if the whole fits."""
    if einsum.strategy.memory_limit is None:
        return {}
    sizes, output = einsum.sizes(), einsum.equation.output
    limit = _path.element_limit(einsum.strategy, sizes, einsum.equation) or 1
    intermediates = [step.labels for step in einsum.contractions()[:-1]]
    chunks = list(sizes)
    while intermediates and 0 not in sizes:
        largest = max(intermediates, key=lambda labels: math.prod(chunks[x] for x in labels))
        elements = math.prod(chunks[label] for label in largest)
        slices = math.prod(sizes) // math.prod(chunks)
        if elements <= limit or (elements <= _SMALL_SLICE and slices >= _MANY_SLICES):
            break
        # Slicing a label that many intermediates have repeats the least work.
        label = max(
            (label for label in largest if chunks[label] > 1),
            key=lambda x: (sum(x in labels for labels in intermediates), x in output, chunks[x]),
        )
        chunks[label] = (chunks[label] + 1) // 2
    return {label: chunk for label, chunk in enumerate(chunks) if chunk < sizes[label]}


def sliced(einsum: Einsum, chunks: Chunks, contract: Callable[..., Any]) -> Callable[..., Any]:
    """A function of (out, alpha, beta, *operands). `contract` is tilemul.einsum."""
    sizes, equation, dtype, conj = einsum.sizes(), einsum.equation, einsum.dtype, einsum.conj
    order = "F" if einsum.order == "F" else "C"
    output, sum_type = equation.output, _dtypes.accumulator(dtype)
    path = _path.as_path(einsum.contractions(), len(equation.inputs))

    def part(array: NDArray[Any], labels: Sequence[int], starts: Chunks) -> NDArray[Any]:
        index = [
            slice(starts[x], starts[x] + chunks[x]) if x in chunks and size > 1 else slice(None)
            for x, size in zip(labels, array.shape, strict=True)
        ]
        return array[(*index, ...)]  # type: ignore[no-any-return, unused-ignore]

    def run(out: NDArray[Any] | None, alpha: Any, beta: Any, *operands: NDArray[Any]) -> Any:
        total = np.zeros([sizes[label] for label in output], sum_type)
        for corner in itertools.product(*(range(0, sizes[x], step) for x, step in chunks.items())):
            starts = dict(zip(chunks, corner, strict=True))
            arguments: list[Any] = []
            for operand, labels in zip(operands, equation.inputs, strict=True):
                arguments += [part(operand, labels, starts), labels]
            contract(
                *arguments,
                output,
                out=part(total, output, starts),
                beta=1,
                dtype=sum_type,
                casting="unsafe",
                optimize=path,
                conj=conj,
            )
        options = {"alpha": alpha, "beta": beta, "dtype": dtype, "order": order}
        return contract(total, output, output, out=out, casting="unsafe", **options)

    return run
