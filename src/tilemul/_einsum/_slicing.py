"""Bounds an einsum's intermediates by contracting it slice by slice."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tilemul._einsum import _path, _steps
from tilemul._einsum._steps import Step
from tilemul._rules._subscripts import Equation, Labels, Subscripts, label_sizes

Chunks = dict[int, int]  # label -> how much of it one slice takes
Index = tuple[Any, ...]

# Without a `memory_limit`, an intermediate past the cap is sliced as far as the extra work allows.
DEFAULT_CAP = 1 << 24  # elements
_MOST_EXTRA_PERCENT = 3
_BELOW_THE_CAP = 4  # once there are slices, these are small enough for malloc to reuse their memory
_HOPELESS = 1 << 40  # elements: a mistake, which is better refused than run for days

# Each slice costs a Python call, and a small one needs less memory than a thread's scratch.
_SMALL_SLICE = 4096
_MANY_SLICES = 64

# In multiply-adds: moving an element from or to memory, and starting a step.
_ELEMENT_COST = 16
_STEP_COST = 30_000
_SHORTEST_RUN = 64  # elements; a slice of shorter runs fetches its neighbours' too


class Slices(NamedTuple):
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

    @property
    def copying(self) -> Subscripts:
        """Those of the step from the total to the result."""
        return (self.equation.output,), self.equation.output

    def repeats(self, labels: Labels = ()) -> int:
        """How often the slices do what has these labels; without any, their number."""
        return math.prod(-(-self.sizes[x] // n) for x, n in self.chunks.items() if x not in labels)

    def elements(self, labels: Labels) -> int:
        """In one slice."""
        return math.prod(self.chunks.get(label, self.sizes[label]) for label in labels)

    def __str__(self) -> str:
        names = self.equation.names
        cuts = ", ".join(f"{names[x]} {n} of {self.sizes[x]}" for x, n in self.chunks.items())
        return f"{self.repeats()} slices, with {cuts}"

    def _corners(self) -> Iterator[dict[int, int]]:
        starts = (range(0, self.sizes[label], step) for label, step in self.chunks.items())
        return (dict(zip(self.chunks, x, strict=True)) for x in itertools.product(*starts))

    def views(
        self, arrays: Sequence[Any], view: Callable[[Any, Index], Any], corner: dict[int, int]
    ) -> list[Any]:
        """One slice of the total and of each operand. The first has no `corner`."""
        cuts = {x: slice(corner.get(x, 0), corner.get(x, 0) + n) for x, n in self.chunks.items()}

        def index(labels: Labels, shape: Sequence[int]) -> Index:
            axes = zip(labels, shape, strict=True)
            return *(cuts[x] if x in cuts and size > 1 else slice(None) for x, size in axes), ...

        terms = zip(arrays, (self.equation.output, *self.equation.inputs), strict=True)
        return [view(array, index(labels, array.shape)) for array, labels in terms]

    def run(
        self,
        contract: Callable[[list[Any], Any, Any, Any, bool], Any],
        copy: Callable[[Any, Any, Any, Any], Any],
        operands: Sequence[Any],
        total: Any,
        update: tuple[Any, Any, Any],
        view: Callable[[Any, Index], Any] = operator.getitem,
    ) -> None:
        """Sum the slices in `total`, which may be the result itself, for any kind of array.

        `update` is the result, alpha and beta. `contract` takes a slice's operands, those three,
        and whether the slice has the full size. `copy` takes the total and those three.
        """
        is_direct = total is update[0]
        alpha, beta = update[1:] if is_direct else (1, 0)
        for corner in self._corners():
            part, *sliced = self.views((total, *operands), view, corner)
            adds = any(start and x not in self.equation.output for x, start in corner.items())
            is_full = all(start + self.chunks[x] <= self.sizes[x] for x, start in corner.items())
            contract(sliced, part, alpha, 1 if adds else beta, is_full)
        if not is_direct:
            copy(total, *update)


class _Cutter:
    """Halves labels, and keeps count of the work: each slice repeats whatever lacks its labels."""

    def __init__(self, equation: Equation, sizes: Sequence[int], steps: Sequence[Step]) -> None:
        self.sizes, self.chunks = sizes, list(sizes)
        self._terms: list[Labels] = [()]
        self._costs = [_STEP_COST * len(steps)]
        self._strided: list[int] = []  # the terms of the caller's arrays, taken to be in C order
        for step in steps:
            self._add(tuple(set().union(*step.equation.inputs)), 1)
            for read, labels in zip(step.reads, step.equation.inputs, strict=True):
                self._add(labels, _ELEMENT_COST, is_given=read < len(equation.inputs))
            self._add(step.equation.output, _ELEMENT_COST, is_given=step is steps[-1])
        self._having: list[list[int]] = [[] for _ in sizes]
        for number, term in enumerate(self._terms):
            for label in set(term):
                self._having[label].append(number)
        self.cost = sum(self._costs)

    def _add(self, labels: Labels, cost: int, is_given: bool = False) -> None:
        if is_given:
            self._strided.append(len(self._terms))
        self._terms.append(labels)
        self._costs.append(cost * self.elements(tuple(set(labels))))

    def elements(self, labels: Labels) -> int:
        return math.prod([self.chunks[label] for label in labels])

    def _halving(self, label: int) -> tuple[int, int, int, set[int]]:
        """Its new chunk, its pieces before and after, and the terms that are not repeated."""
        size, chunk = self.sizes[label], (self.chunks[label] + 1) // 2
        spared = set(self._having[label])
        for number in spared.intersection(self._strided):
            term = self._terms[number]
            if chunk * self.elements(term[term.index(label) + 1 :]) < _SHORTEST_RUN:
                spared.remove(number)
        return chunk, -(-size // self.chunks[label]), -(-size // chunk), spared

    def cost_of_halving(self, label: int) -> int:
        _, before, after, spared = self._halving(label)
        kept = sum(self._costs[number] for number in spared)
        return kept + (self.cost - kept) * after // before

    def halve(self, label: int) -> None:
        self.chunks[label], before, after, spared = self._halving(label)
        self._costs = [x if i in spared else x * after // before for i, x in enumerate(self._costs)]
        self.cost = sum(self._costs)


def within_limit(
    equation: Equation,
    shapes: Sequence[Sequence[int]],
    strategy: _path.Strategy,
    default_cap: int = DEFAULT_CAP,
) -> Slices | None:
    """None if the einsum runs whole."""
    if strategy.memory_limit == _path.NO_LIMIT or _steps.is_one_step(equation, strategy):
        return None
    return _sliced(equation, tuple(map(tuple, shapes)), strategy, default_cap)


@lru_cache(maxsize=256)
def _sliced(
    equation: Equation, shapes: Sequence[Sequence[int]], strategy: _path.Strategy, default_cap: int
) -> Slices | None:
    sizes = label_sizes(equation, shapes)
    limit = _path.element_limit(strategy, sizes, equation)
    cap = default_cap if limit is None else max(limit, 1)
    if math.prod(sizes) <= cap:
        return None
    steps = _steps.lower(equation, shapes, strategy)
    peak = max([math.prod(step.shape) for step in steps[:-1]], default=0)
    if peak <= cap or (limit is None and peak > _HOPELESS):
        return None

    goal = cap // _BELOW_THE_CAP if limit is None else cap
    large = [step.equation.output for step in steps[:-1] if math.prod(step.shape) > goal]
    cutter = _Cutter(equation, sizes, steps)
    affordable = cutter.cost + cutter.cost * _MOST_EXTRA_PERCENT // 100
    path = _path.Strategy(_steps.path_of(steps, len(shapes)), _path.NO_LIMIT)
    best = None
    while True:
        largest = max(large, key=cutter.elements)
        elements = cutter.elements(largest)
        cut = {label: chunk for label, chunk in enumerate(cutter.chunks) if chunk < sizes[label]}
        slices = Slices(equation, sizes, cut, path)
        # A cut that hardly lowers the peak is kept only if later ones do.
        if elements <= goal or 4 * elements <= 3 * peak:
            best, peak = slices, elements
        if elements <= goal or (elements <= _SMALL_SLICE and slices.repeats() >= _MANY_SLICES):
            return best
        cost, label = min((cutter.cost_of_halving(x), x) for x in largest if cutter.chunks[x] > 1)
        if limit is None and cost > affordable:
            return best
        cutter.halve(label)
