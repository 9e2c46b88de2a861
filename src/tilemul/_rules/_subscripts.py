"""NumPy's einsum grammar."""

from __future__ import annotations

import operator
import string
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

MAX_OPERANDS = 10_000
MAX_RANK = 64
_MAX_LENGTH = 1_000_000
LETTERS = string.ascii_uppercase + string.ascii_lowercase  # NumPy's names for labels 0 to 51

Labels = tuple[int, ...]
# A string, or the interleaved form's sublists: those of the inputs, and the output's or None.
Subscripts = str | tuple[tuple[tuple[Any, ...], ...], tuple[Any, ...] | None]


class Equation(NamedTuple):
    """Labels are numbered from 0, and ellipses are spelled out."""

    inputs: tuple[Labels, ...]
    output: Labels
    names: tuple[str, ...]  # by label, for people

    def spell(self, labels: Labels) -> str:
        names = [self.names[label] for label in labels]
        return "".join(names) if all(len(name) == 1 for name in names) else f"[{' '.join(names)}]"

    def __str__(self) -> str:
        return f"{','.join(map(self.spell, self.inputs))}->{self.spell(self.output)}"


def _owner(number: int | None) -> str:
    return "the output" if number is None else f"operand {number}"


def _sublist(items: Any, number: int | None) -> tuple[Any, ...]:
    try:
        return tuple([item if item is ... else operator.index(item) for item in items])
    except TypeError:
        message = f"the labels of {_owner(number)} must be a list of integers and Ellipsis"
        raise TypeError(message) from None


def split_arguments(arguments: Sequence[Any]) -> tuple[Subscripts, Sequence[Any]]:
    """The subscripts, in a form that can be hashed, and the operands."""
    if arguments and isinstance(arguments[0], (str, bytes)):
        text = arguments[0]
        return text if isinstance(text, str) else text.decode("latin-1"), arguments[1:]
    if len(arguments) < 2:
        raise ValueError("einsum needs subscripts and operands, or operands each with its labels")
    count = len(arguments) // 2
    inputs = tuple(map(_sublist, arguments[1::2], range(count)))
    output = _sublist(arguments[-1], None) if len(arguments) % 2 else None
    return (inputs, output), arguments[: 2 * count : 2]


def as_text(subscripts: Subscripts) -> str:
    """Integer labels become characters in the same order, on which an implicit output depends."""
    if isinstance(subscripts, str):
        return subscripts
    inputs, output = subscripts
    terms = [*inputs, output or ()]
    labels = sorted({label for term in terms for label in term if label is not ...})
    if labels and labels[0] < 0:
        raise ValueError(f"label {labels[0]} is negative")
    names: dict[Any, str] = {
        label: LETTERS[label] if label < len(LETTERS) else chr(0x10000 + rank)
        for rank, label in enumerate(labels)
    }
    *left, right = ["".join([names.get(label, "...") for label in term]) for term in terms]
    return ",".join(left) + ("" if output is None else "->" + right)


def _term(text: str, number: int | None) -> tuple[Any, ...]:
    if text.isalnum():
        return tuple(text)
    owner = _owner(number)
    before, dots, after = text.partition("...")
    for character in before + after:
        if character == ".":
            raise ValueError(f"the subscripts of {owner} hold a '.' that is not part of one '...'")
        if character.isascii() and not character.isalnum() and character != " ":
            raise ValueError(f"invalid label {character!r} in the subscripts of {owner}")
    return (*before.replace(" ", ""), *([...] if dots else []), *after.replace(" ", ""))


def _terms(subscripts: Subscripts) -> tuple[Sequence[tuple[Any, ...]], tuple[Any, ...] | None]:
    if not isinstance(subscripts, str):
        for number, term in (*enumerate(subscripts[0]), (None, subscripts[1] or ())):
            for label in term:
                if label is not ... and label < 0:
                    raise ValueError(f"label {label} of {_owner(number)} is negative")
        return subscripts
    if len(subscripts) > _MAX_LENGTH:
        raise ValueError(f"the subscripts are longer than {_MAX_LENGTH} characters")
    left, arrow, right = subscripts.partition("->")
    inputs = [_term(text, i) for i, text in enumerate(left.split(","))]
    return inputs, _term(right, None) if arrow else None


def _expand(term: tuple[Any, ...], unnamed: int) -> tuple[Any, ...]:
    """The axes under an ellipsis become tuples that count from the right, as in broadcasting."""
    at = term.index(...)
    return (*term[:at], *((place,) for place in range(-unnamed, 0)), *term[at + 1 :])


def _name(label: Any) -> str:
    return f"...[{label[0]}]" if isinstance(label, tuple) else str(label)


@lru_cache(maxsize=512)
def parse(subscripts: Subscripts, ranks: tuple[int, ...]) -> Equation:
    if len(ranks) > MAX_OPERANDS:
        raise ValueError(f"einsum takes at most {MAX_OPERANDS} operands, not {len(ranks)}")
    terms, output = _terms(subscripts)
    if len(terms) != len(ranks):
        raise ValueError(f"the subscripts name {len(terms)} operands, but {len(ranks)} were given")
    inputs, broadcast_rank = [], 0
    counts: dict[Any, int] = {}
    for i, (term, rank) in enumerate(zip(terms, ranks, strict=True)):
        ellipses = term.count(...)
        unnamed = rank - len(term) + ellipses
        if ellipses > 1:
            raise ValueError(f"the labels of operand {i} hold more than one ellipsis")
        if unnamed < 0 or (unnamed and not ellipses):
            labels = " ".join("..." if x is ... else str(x) for x in term[: MAX_RANK + 2])
            raise ValueError(f"operand {i} has {rank} axes, which its labels ({labels}) do not fit")
        if ellipses:
            term, broadcast_rank = _expand(term, unnamed), max(broadcast_rank, unnamed)
        inputs.append(term)
        for label in term:
            counts[label] = counts.get(label, 0) + 1

    if output is None:
        single = (x for x, count in counts.items() if count == 1 and not isinstance(x, tuple))
        output = (..., *sorted(single))
    if output.count(...) > 1:
        raise ValueError("the labels of the output hold more than one ellipsis")
    if ... in output:
        output = _expand(output, broadcast_rank)
    if len(output) > MAX_RANK:
        raise ValueError(f"the output has {len(output)} axes; at most {MAX_RANK} are possible")
    for label in output:
        if label not in counts:
            raise ValueError(f"label '{label}' of the output is in no operand")
        if output.count(label) > 1:
            raise ValueError(f"label '{label}' is in the output more than once")

    number = {label: i for i, label in enumerate(counts)}.__getitem__
    return Equation(
        tuple([tuple(map(number, term)) for term in inputs]),
        tuple(map(number, output)),
        tuple(map(_name if broadcast_rank else str, counts)),
    )


def label_sizes(
    equation: Equation, shapes: Sequence[Sequence[Any]], out_shape: Sequence[Any] | None = None
) -> list[Any]:
    """The size of each label. Sizes are only compared, so they may be symbolic."""
    sizes: list[Any] = [1] * len(equation.names)
    owners = [0] * len(sizes)
    for i, (labels, shape) in enumerate(zip(equation.inputs, shapes, strict=True)):
        for axis, label in enumerate(labels):
            size, first = shape[axis], labels.index(label)
            if first != axis and size != shape[first]:
                raise ValueError(
                    f"label '{equation.names[label]}' takes a diagonal of operand {i}, "
                    f"whose axes {first} and {axis} have sizes {shape[first]} and {size}"
                )
            if sizes[label] == 1:
                sizes[label], owners[label] = size, i
            elif size != 1 and size != sizes[label]:
                raise ValueError(
                    f"label '{equation.names[label]}' has size {size} in operand {i} "
                    f"(axis {axis}), but size {sizes[label]} in operand {owners[label]}"
                )
    if out_shape is not None:
        if len(out_shape) != len(equation.output):
            raise ValueError(
                f"out has {len(out_shape)} axes, but the result has {len(equation.output)}"
            )
        for axis, label in enumerate(equation.output):
            if sizes[label] != 1 and out_shape[axis] != sizes[label]:
                raise ValueError(
                    f"label '{equation.names[label]}' has size {out_shape[axis]} in out "
                    f"(axis {axis}), but size {sizes[label]} in operand {owners[label]}"
                )
    return sizes
