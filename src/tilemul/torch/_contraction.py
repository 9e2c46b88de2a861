"""An einsum on its way through an operator, whose arguments can be only strings and numbers."""

from __future__ import annotations

import ast
import functools
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilemul import _path, _subscripts

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


class Route(NamedTuple):
    """How to compute, as against what."""

    optimize: Any = True
    memory_limit: int | str | None = None
    candidate: int | None = None


class Contraction(NamedTuple):
    subscripts: str
    operands: Sequence[Tensor]
    conj: Sequence[bool]
    dtype: torch.dtype
    route: Route
    equation: _subscripts.Equation
    shape: list[int]

    def new_result(self) -> Tensor:
        return self.operands[0].new_empty(self.shape, dtype=self.dtype)


def contraction(
    subscripts: str,
    operands: Sequence[Tensor],
    conj: Sequence[bool],
    dtype: torch.dtype,
    route: str,
) -> Contraction:
    """Parse and check an operator's arguments. Sizes may be symbolic."""
    equation = _subscripts.parse(subscripts, tuple(operand.ndim for operand in operands))
    sizes = _subscripts.label_sizes(equation, [operand.shape for operand in operands])
    shape = [sizes[label] for label in equation.output]
    return Contraction(subscripts, operands, conj, dtype, _route(route), equation, shape)


@functools.lru_cache(maxsize=256)
def _route(text: str) -> Route:
    return Route(*ast.literal_eval(text or "()"))


def route_text(
    subscripts: str, named: dict[str, Tensor], optimize: Any, memory_limit: Any, candidate: Any
) -> str:
    if optimize is True and memory_limit is None and candidate is None:
        return ""
    strategy = _path.strategy(optimize, memory_limit)
    how = strategy.how
    if callable(how):  # an optimizer cannot pass, but the path that it finds can
        shapes = [tensor.shape for tensor in named.values()]
        equation = _subscripts.parse(subscripts, tuple(map(len, shapes)))
        how = tuple(tuple(map(int, step)) for step in _path.find_path(equation, shapes, strategy))
    return f"{how!r}, {strategy.memory_limit!r}, {candidate}"


def split_arguments(arguments: Sequence[Any]) -> tuple[str, dict[str, Tensor]]:
    """The subscripts as a string, and the operands by name."""
    subscripts, operands = _subscripts.split_arguments(arguments)
    if not isinstance(subscripts, str):
        subscripts = spell(*subscripts)
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):  # as torch.einsum allows
        operands = operands[0]
    if not operands:
        raise ValueError("einsum needs at least one operand")
    return subscripts, {f"operand {i}": operand for i, operand in enumerate(operands)}


def spell(inputs: Sequence[Sequence[Any]], output: Sequence[Any] | None) -> str:
    """Integer labels as characters in the same order, on which an implicit output depends."""
    terms = [*inputs, output or ()]
    labels = sorted({label for term in terms for label in term if label is not ...})
    names: dict[Any, str] = {
        label: _LETTERS[label] if label < len(_LETTERS) else chr(0x10000 + rank)
        for rank, label in enumerate(labels)
    }
    *left, right = ["".join([names.get(label, "...") for label in term]) for term in terms]
    return ",".join(left) + ("" if output is None else "->" + right)
