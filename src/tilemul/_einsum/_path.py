"""The order in which an einsum's operands are contracted, from their shapes alone."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tilemul._einsum._tree import Path, Tree, TreeBuilder, as_path, search
from tilemul._rules._subscripts import Equation, label_sizes

_WORTH_A_SEARCH = 3e7  # multiply-adds; below this, a search costs more than it saves
_FEW_OPERANDS = 8  # for these, looking at every pair is quicker than setting up a search
_MOST_OPERANDS_TO_BRANCH = 32  # within a limit, the time of "greedy" grows faster than their cube


class Strategy(NamedTuple):
    """The `optimize` and `memory_limit` options, checked and hashable."""

    how: Any  # True, False, a name, a Path, or an optimizer
    memory_limit: int | str | None  # None is the default cap


DEFAULT = Strategy(True, None)
NO_LIMIT = 2**63 - 1


def _limit(memory_limit: Any) -> int | str | None:
    if memory_limit is None or memory_limit == "max_input":
        return None if memory_limit is None else "max_input"
    if not isinstance(memory_limit, numbers.Real):
        raise TypeError(f"memory_limit must be a number of elements, not {memory_limit!r}")
    elements = float(memory_limit)
    if elements == -1 or elements >= NO_LIMIT:
        return NO_LIMIT
    if not elements >= 0:
        raise ValueError(f"memory_limit cannot be {memory_limit!r} elements")
    return int(elements)


def strategy(optimize: Any, memory_limit: Any = None) -> Strategy:
    if isinstance(optimize, (np.ndarray, np.generic)):
        optimize = optimize.tolist()
    if isinstance(optimize, (list, tuple)):
        if len(optimize) == 2 and isinstance(optimize[0], str) and optimize[0] != "einsum_path":
            return Strategy(optimize[0], _limit(optimize[1]))
        steps = optimize[1:] if optimize and optimize[0] == "einsum_path" else optimize
        try:
            optimize = tuple(tuple(map(operator.index, step)) for step in steps)
        except TypeError:
            raise TypeError(f"a path is a list of tuples of positions, not {steps!r}") from None
    elif optimize is None or optimize in (True, False):
        optimize = bool(optimize)
    elif not isinstance(optimize, str) and not callable(optimize):
        raise TypeError(f"optimize={optimize!r} is not a bool, a name, a path or an optimizer")
    if callable(optimize) and type(optimize).__hash__ is None:
        optimize = optimize.__call__  # a bound method hashes by its object's identity
    return Strategy(optimize, _limit(memory_limit))


def element_limit(chosen: Strategy, sizes: Sequence[int], equation: Equation) -> int | None:
    """The caller's limit on the elements of an intermediate, if there is one."""
    if not isinstance(chosen.memory_limit, str):
        return None if chosen.memory_limit == NO_LIMIT else chosen.memory_limit
    terms = (*equation.inputs, equation.output)
    return max(1, *(math.prod(sizes[label] for label in term) for term in terms))


@lru_cache(maxsize=256)
def _planned(
    equation: Equation, shapes: tuple[tuple[int, ...], ...], chosen: Strategy
) -> tuple[Path, Tree]:
    everything = (tuple(range(len(shapes))),)

    def build(how: Any, limit: int | None) -> tuple[Path, TreeBuilder]:
        builder = TreeBuilder(equation, shapes)
        if isinstance(how, tuple):
            path = how or (everything if len(shapes) == 1 else ())
        elif how is False or (how is True and len(shapes) <= 2):
            path = everything
        elif how is True and len(shapes) <= _FEW_OPERANDS and limit is None:
            return builder.greedily(), builder
        else:
            how = "greedy" if how is True else how
            path = search(how, builder.terms, equation.output, builder.sizes, limit)
        builder.follow(path, list(range(len(shapes))))
        return path, builder

    def best(limit: int | None) -> tuple[Path, TreeBuilder]:
        found = build(chosen.how, limit)
        # opt_einsum's greedy search looks only at sizes, and so may run A @ B @ v from the left.
        if chosen.how == "greedy" and 2 < len(shapes) <= _FEW_OPERANDS and limit is None:
            return min(found, build(True, None), key=lambda built: built[1].work)
        if chosen.how is True and len(shapes) > 2 and found[1].work > _WORTH_A_SEARCH:
            return min(found, build("auto", limit), key=lambda built: built[1].work)
        return found

    limit = element_limit(chosen, label_sizes(equation, shapes), equation)
    # A search within a limit is far slower, so it is made only if the limit binds.
    path, builder = best(limit if callable(chosen.how) else None)
    is_named = chosen.how is True or isinstance(chosen.how, str)
    is_affordable = len(shapes) <= _MOST_OPERANDS_TO_BRANCH or chosen.how == "dp"
    if is_named and is_affordable and limit is not None and builder.largest_intermediate() > limit:
        path, builder = min(
            (path, builder), best(limit), key=lambda built: built[1].largest_intermediate()
        )
    return path, builder.steps()


def find_path(equation: Equation, shapes: Sequence[Sequence[int]], chosen: Strategy) -> Path:
    return _planned(equation, tuple(map(tuple, shapes)), chosen)[0]


def find_tree(equation: Equation, shapes: Sequence[Sequence[int]], chosen: Strategy) -> Tree:
    """The last step gives the output. The others' results have no axis of size 1."""
    return _planned(equation, tuple(map(tuple, shapes)), chosen)[1]


def gradient_path(path: Path, operands: int, position: int) -> Path:
    """The path for one operand's gradient: the same tree, rooted at that operand.

    Its einsum takes the result's gradient and then the other operands. Each intermediate has the
    labels of one that `path` makes, so it is no larger.
    """
    steps: list[tuple[int, ...]] = []
    siblings: list[list[int]] = []  # of the nodes above the operand, from the bottom up
    alive: list[int | None] = [i + (i < position) for i in range(operands)]
    alive[position] = None
    for step in path:
        taken = [alive.pop(place) for place in sorted(step, reverse=True)]
        others = [node for node in taken if node is not None]
        if len(others) < len(taken):
            siblings.append(others)
            alive.append(None)
        else:
            alive.append(operands + len(steps))
            steps.append(tuple(others))
    gradient = 0
    for others in reversed(siblings):
        if others:
            steps.append((gradient, *others))
            gradient = operands + len(steps) - 1
    return as_path(steps, operands)
