"""einsum and einsum_path."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilemul._einsum import _path, _steps
from tilemul._einsum._slicing import Slices
from tilemul._numpy import _without_kernels
from tilemul._numpy._shortcut import with_shortcut
from tilemul._planning._calls import CACHE, Runner
from tilemul._planning._einsum import Einsum, Options
from tilemul._rules import _subscripts, _types
from tilemul._rules._geometry import Strided
from tilemul._rules._options import conj_flags

_UNOPTIMIZED = _path.strategy(False)
_LETTERS = {str(i): letter for i, letter in enumerate(_subscripts.LETTERS)}

_enter = CACHE.arrays


def _through_numpy(einsum: Einsum) -> Runner:
    steps, inputs = einsum.steps, einsum.equation.inputs
    dtype, conj, order = einsum.dtype, einsum.conj, einsum.order

    def product(*operands: NDArray[Any]) -> Any:
        arrays: dict[int, tuple[Any, Any]] = {}
        for i, operand in enumerate(operands):
            array = operand.astype(dtype, copy=False)
            if conj[i] and dtype.kind in "cO":
                array = np.conjugate(array, out=np.empty_like(array))
            arrays[i] = array, inputs[i]
        for number, (reads, (_, labels, _), *_) in enumerate(steps, len(operands)):
            a, b = arrays.pop(reads[0]), arrays.pop(reads[-1], (None, ()))
            result = _without_kernels.contract(*a, *b, labels)
            arrays[number] = result, labels
        if any(np.may_share_memory(result, operand) for operand in operands):
            result = result.copy()
        return np.asarray(result, order=order) if result.ndim else result[()]  # type: ignore[call-overload, unused-ignore]

    return _without_kernels.scaled(product, dtype)


def _as_view(einsum: Einsum) -> Runner:
    (labels,), output = einsum.equation.inputs, einsum.equation.output
    copying = _describe, *einsum.given._replace(order=einsum.order)
    left, diagonals = list(labels), []
    for label in output:
        while left.count(label) > 1:
            first = left.index(label)
            diagonals.append((first, left.index(label, first + 1)))
            left = [x for i, x in enumerate(left) if i not in diagonals[-1]] + [label]
    axes = [left.index(label) for label in output]

    def view(out: None, alpha: Any, beta: Any, operand: NDArray[Any]) -> Any:
        if not _types.is_unscaled(alpha, beta):
            return _enter(out, alpha, beta, copying, operand)
        result = operand
        for first, second in diagonals:
            result = result.diagonal(0, first, second)
            result.setflags(write=operand.flags.writeable)
        return result.transpose(axes) if axes else result[()]

    return view


def _in_slices(einsum: Einsum, slices: Slices) -> Runner:
    sum_type, output = _types.accumulator(einsum.dtype), einsum.equation.output
    adding = _describe, slices.subscripts, sum_type, "unsafe", "C", slices.strategy, einsum.conj
    finishing = _describe, ((output,), output), einsum.dtype, "unsafe", einsum.order, None, None

    def run(out: NDArray[Any] | None, alpha: Any, beta: Any, *operands: NDArray[Any]) -> Any:
        total = np.zeros(slices.shape, sum_type)
        for part, *sliced in slices.parts(total, operands):
            _enter(part, 1, 1, adding, *sliced)
        return _enter(out, alpha, beta, finishing, total)

    return run


def without_steps(einsum: Einsum) -> Runner:
    """How to run an einsum that is not native."""
    if einsum.view() is not None:
        return _as_view(einsum)
    return _in_slices(einsum, einsum.slices) if einsum.slices else _through_numpy(einsum)


def _describe(given: Sequence[Any], out: Strided | None, *operands: Strided) -> Runner:
    einsum = Einsum(Options(*given[1:]), out, operands)
    return einsum.for_any_size(True) if einsum.is_native() else without_steps(einsum)


def options_of(
    arguments: Sequence[Any],
    dtype: Any,
    casting: Any,
    order: Any,
    optimize: Any,
    conj: Any,
    memory_limit: Any,
) -> tuple[Options, Sequence[Any]]:
    """And the operands."""
    subscripts, operands = _subscripts.split_arguments(arguments)
    strategy, flags = _path.strategy(optimize, memory_limit), conj_flags(conj, len(operands))
    return Options(subscripts, dtype, casting, order, strategy, flags), operands


@with_shortcut((_describe, str, None, "safe", "K", None, None), dtype=2, casting=3, order=4)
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
    non-negative integers. `order="K"` is C order, or Fortran order if every operand has it.

    optimize: True, False, a strategy of opt_einsum, a path, or an optimizer object.
    conj: a bool for each operand; those with True are conjugated as they are read.
    memory_limit: the most elements that an intermediate may have.
    """
    is_usual = type(optimize) is bool and conj is None and memory_limit is None
    if is_usual and operands and type(operands[0]) is str:
        strategy = None if optimize else _UNOPTIMIZED
        usual = _describe, operands[0], dtype, casting, order, strategy, None
        return _enter(out, alpha, beta, usual, *operands[1:])
    given, arrays = options_of(operands, dtype, casting, order, optimize, conj, memory_limit)
    return _enter(out, alpha, beta, (_describe, *given), *arrays)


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
    if not isinstance(subscripts, str):
        equation = _in_letters(equation)
    steps = _steps.lower(equation, shapes, strategy)
    flops, largest = _steps.flops(steps), max(math.prod(step.shape) for step in steps)
    rows = [f"{len(set().union(*step.equation.inputs)):>7}  {step.equation}" for step in steps]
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
