"""Keeps an einsum's intermediates within `memory_limit` by contracting it slice by slice."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tilemul._einsum import _path, _steps
from tilemul._rules._subscripts import Equation, Subscripts, label_sizes

Chunks = dict[int, int]  # label -> how much of it one slice takes

# Each slice costs a Python call, and a small one needs less memory than a thread's scratch.
_SMALL_SLICE = 4096
_MANY_SLICES = 64


class Slices(NamedTuple):
    """A front makes zeros of the result's shape, and adds the einsum of each slice to its part."""

    equation: Equation
    sizes: Sequence[int]
    chunks: Chunks
    strategy: _path.Strategy  # for each slice

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes[label] for label in self.equation.output)

    @property
    def subscripts(self) -> Subscripts:
        return self.equation.inputs, self.equation.output

    def parts(self, total: Any, operands: Sequence[Any]) -> Iterator[list[Any]]:
        """For each slice, its views of the total and of the operands, be they arrays or tensors."""
        terms = (self.equation.output, *self.equation.inputs)
        starts = (range(0, self.sizes[label], step) for label, step in self.chunks.items())
        for corner in itertools.product(*starts):
            cuts = {
                label: slice(start, start + step)
                for (label, step), start in zip(self.chunks.items(), corner, strict=True)
            }
            yield [_part(*pair, cuts) for pair in zip((total, *operands), terms, strict=True)]


def _part(array: Any, labels: Sequence[int], cuts: dict[int, slice]) -> Any:
    axes = zip(labels, array.shape, strict=True)
    return array[(*(cuts[x] if x in cuts and size > 1 else slice(None) for x, size in axes), ...)]


def within_limit(
    equation: Equation, shapes: Sequence[Sequence[int]], strategy: _path.Strategy
) -> Slices | None:
    """None if the whole fits."""
    if strategy.memory_limit is None:
        return None
    sizes, output = label_sizes(equation, shapes), equation.output
    limit = _path.element_limit(strategy, sizes, equation) or 1
    steps = _steps.lower(equation, shapes, strategy)
    intermediates = [step.equation.output for step in steps[:-1]]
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
    cut = {label: chunk for label, chunk in enumerate(chunks) if chunk < sizes[label]}
    if not cut:
        return None
    return Slices(equation, sizes, cut, _path.Strategy(_steps.path_of(steps, len(shapes)), None))
