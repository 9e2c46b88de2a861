"""einsum and einsum_path."""

from __future__ import annotations

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilemul import (
    _dtypes,
    _einsum_steps,
    _native,
    _numpy_route,
    _path,
    _slicing,
    _steps,
    _subscripts,
)
from tilemul._einsum_steps import Einsum
from tilemul._geometry import Strided

Runner = _native.Call | Callable[..., Any]

_UNOPTIMIZED = _path.strategy(False)
_LETTERS = {str(i): letter for i, letter in enumerate(sorted(string.ascii_letters))}


def _through_numpy(einsum: Einsum) -> Runner:
    einsum.sizes()
    steps, inputs = einsum.contractions(), einsum.equation.inputs
    dtype, conj, order = einsum.dtype, einsum.conj, einsum.order

    def product(*operands: NDArray[Any]) -> Any:
        arrays: dict[int, tuple[Any, Any]] = {}
        for i, operand in enumerate(operands):
            array = operand.astype(dtype, copy=False)
            if conj[i] and dtype.kind in "cO":
                array = np.conjugate(array, out=np.empty_like(array))
            arrays[i] = array, inputs[i]
        for number, (reads, labels) in enumerate(steps, len(operands)):
            a, b = arrays.pop(reads[0]), arrays.pop(reads[-1], (None, ()))
            result = _numpy_route.contract(*a, *b, labels)
            arrays[number] = result, labels
        if any(np.may_share_memory(result, operand) for operand in operands):
            result = result.copy()
        return np.asarray(result, order=order) if result.ndim else result[()]  # type: ignore[call-overload, unused-ignore]

    return _numpy_route.scaled(product, dtype)


def _as_view(einsum: Einsum, given: Sequence[Any]) -> Runner:
    (labels,), output = einsum.equation.inputs, einsum.equation.output
    copying = (*given[:3], "C", *given[4:])
    left, diagonals = list(labels), []
    for label in output:
        while left.count(label) > 1:
            first = left.index(label)
            diagonals.append((first, left.index(label, first + 1)))
            left = [x for i, x in enumerate(left) if i not in diagonals[-1]] + [label]
    axes = [left.index(label) for label in output]

    def view(out: None, alpha: Any, beta: Any, operand: NDArray[Any]) -> Any:
        if not _dtypes.is_unscaled(alpha, beta):
            return _calls(out, alpha, beta, copying, operand)
        result = operand
        for first, second in diagonals:
            result = result.diagonal(0, first, second)
            result.setflags(write=operand.flags.writeable)
        return result.transpose(axes) if axes else result[()]

    return view


def without_steps(einsum: Einsum, given: Sequence[Any]) -> Runner | None:
    """How to run an einsum that is not one fixed list of kernel calls."""
    if einsum.view() is not None:
        return _as_view(einsum, given)
    if chunks := _slicing.chunks_within_limit(einsum):
        return _slicing.sliced(einsum, chunks, _public_einsum)
    return _through_numpy(einsum) if einsum.needs_numpy else None


def describe(given: Sequence[Any], out: Strided | None, *operands: Strided) -> Runner:
    einsum = Einsum(given, out, operands)
    return without_steps(einsum, given) or _steps.as_call(einsum.steps(), len(operands))


_calls = _native.CallCache(describe)


def einsum(
    *operands: Any,
    out: NDArray[Any] | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    dtype: DTypeLike | None = None,
    casting: str = "safe",
    order: str | None = "K",
    optimize: Any = True,
    conj: Sequence[bool] | None = None,
    memory_limit: int | str | None = None,
) -> Any:
    """`numpy.einsum`, as `out = alpha * contraction + beta * out`.

    Labels are ASCII letters, any non-ASCII characters or, in the interleaved form, any
    non-negative integers. `order="K"` gives whichever dense layout is fastest to write.

    optimize: True, False, a strategy of opt_einsum, a path, or an optimizer object.
    conj: a bool for each operand; those with True are conjugated as they are read.
    memory_limit: the most elements that an intermediate may have.
    """
    subscripts: _subscripts.Subscripts
    arrays: Sequence[Any]
    if operands and type(operands[0]) is str:
        subscripts, arrays = operands[0], operands[1:]
    else:
        subscripts, arrays = _subscripts.split_arguments(operands)
    if type(optimize) is bool and conj is None and memory_limit is None:
        usual = subscripts, dtype, casting, order, None if optimize else _UNOPTIMIZED, None
        return _calls(out, alpha, beta, usual, *arrays)
    given = _einsum_steps.options(subscripts, dtype, casting, order, optimize, conj, memory_limit)
    return _calls(out, alpha, beta, given, *arrays)


_public_einsum = einsum


def einsum_path(
    *operands: Any, optimize: Any = "greedy", memory_limit: int | str | None = None
) -> tuple[list[Any], str]:
    """As `numpy.einsum_path`: a path that `optimize=` accepts, and a report on it."""
    subscripts, arrays = _subscripts.split_arguments(operands)
    shapes = [np.shape(array) for array in arrays]
    equation = _subscripts.parse(subscripts, tuple(map(len, shapes)))
    strategy = _path.strategy(optimize, memory_limit)
    sizes = _subscripts.label_sizes(equation, shapes)
    path = _path.find_path(equation, shapes, strategy)
    steps = _path.pairwise_steps(equation, shapes, strategy)
    if not isinstance(subscripts, str):
        equation = _in_letters(equation)

    terms, rows, flops, largest = list(equation.inputs), [], 0, 0
    for reads, labels in steps:
        step = equation._replace(inputs=tuple(terms[read] for read in reads), output=labels)
        involved = set().union(*step.inputs)
        flops += len(reads) * math.prod(sizes[label] for label in involved)
        largest = max(largest, math.prod(sizes[label] for label in labels))
        rows.append(f"{len(involved):>7}  {step}")
        terms.append(labels)
    naive = len(shapes) * math.prod(sizes)
    report = [
        f"  Complete contraction:  {equation}",
        f"      Naive FLOP count:  {_scientific(naive)}",
        f"  Optimized FLOP count:  {_scientific(flops)}",
        f"  Largest intermediate:  {_scientific(largest)} elements",
        "scaling  step",
        *rows,
    ]
    return ["einsum_path", *path], "\n".join(report)


def _in_letters(equation: _subscripts.Equation) -> _subscripts.Equation:
    """NumPy's report spells the integer labels 0 to 51 as A to Z and a to z."""
    return equation._replace(names=tuple(_LETTERS.get(name, name) for name in equation.names))


def _scientific(count: int) -> str:
    from decimal import Decimal  # a network's naive count overflows a float

    return f"{Decimal(count):.3e}"
