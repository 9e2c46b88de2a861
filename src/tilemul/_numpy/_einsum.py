"""einsum and einsum_path."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilemul._einsum import _path, _steps
from tilemul._einsum._slicing import Slices, within_limit
from tilemul._numpy import _sparse_einsum
from tilemul._numpy._shortcut import with_shortcut
from tilemul._ops._calls import CACHE
from tilemul._ops._einsum import Einsum
from tilemul._rules import _subscripts
from tilemul._rules._geometry import Geometry, Strided
from tilemul._rules._operands import refuse_sparse
from tilemul._rules._options import conj_flags, result_order
from tilemul._sparse._matrix import BlockSparse

_UNOPTIMIZED = _path.strategy(False)
_LETTERS = {str(i): letter for i, letter in enumerate(_subscripts.LETTERS)}

_enter = CACHE.arrays


def spec_of(
    arguments: Sequence[Any],
    dtype: Any,
    casting: Any,
    order: Any,
    optimize: Any,
    conj: Any,
    memory_limit: Any,
) -> tuple[Einsum, Sequence[Any]]:
    """The spec and the operands of a call of `einsum`."""
    subscripts, operands = _subscripts.split_arguments(arguments)
    strategy, flags = _path.strategy(optimize, memory_limit), conj_flags(conj, len(operands))
    return Einsum(subscripts, dtype, casting, order, strategy, flags), operands


@with_shortcut(Einsum("", None, "safe", "K", None, None))
def einsum(
    *operands: Any,
    out: NDArray[Any] | BlockSparse | None = None,
    alpha: complex = 1,
    beta: complex = 0,
    dtype: DTypeLike | None = None,
    casting: str = "safe",
    order: str | None = "K",
    optimize: Any = True,
    conj: Sequence[bool] | None = None,
    memory_limit: int | str | None = None,
) -> Any:
    """Evaluate an Einstein summation, as in `numpy.einsum`, with optional scaling and accumulation.

    It computes `out = alpha * contraction + beta * out`. Operands are read in place at any strides,
    and are always contracted two at a time. The order is found once for each set of shapes.

    All of NumPy's grammar works: an implicit output, `...`, spaces, scalars, repeated labels, and
    the broadcasting of axes of size 1. A label is an ASCII letter, a digit or any non-ASCII
    character; in the interleaved form it is any non-negative integer. An implicit output is sorted
    by code point, or by value. If the output has no `...`, the axes that `...` stands for are
    summed, as in `torch.einsum`.

    With exactly two operands, either or both may be a `BlockSparse`. One of its labels must be
    summed, and the other must occur only in it and in the output.

    Args:
        *operands: The subscripts and then the arrays, as in `einsum("ij,jk->ik", a, b)`. Or arrays
            interleaved with lists of integers, as in `einsum(a, [0, 1], b, [1, 2], [0, 2])`.
        out: An array to write the result to, as in `matmul`.
        alpha: A factor on the contraction.
        beta: A factor on what `out` holds. With 0, `out` is never read.
        dtype: The type of the product. By default, the common type of the operands and `out`.
        casting: NumPy's casting rule, for the operands into `dtype` and for `dtype` into `out`.
        order: The memory layout of a new result: `"C"`, `"F"`, `"A"` or `"K"`. The last two give
            Fortran order if every operand has it, and C order otherwise. If all operands have both
            orders, as vectors do, `"K"` gives C order.
        optimize: How the order of contraction is chosen.

            - `True`: greedily. If that order needs over 30 million multiply-adds, opt_einsum's
              `"auto"` is tried too, and the cheaper is taken.
            - `False`: by opt_einsum's `"greedy"`. There is no single loop over all labels.
            - A name such as `"greedy"`, `"optimal"` or `"dp"`: by that strategy of opt_einsum.
            - A path such as `[(1, 2), (0, 1)]`, or one from `einsum_path`: that order.
            - An optimizer object of opt_einsum or cotengra: the path that
              `optimizer(inputs, output, sizes)` returns.
        conj: One bool for each operand. Those marked `True` are conjugated as they are read.
        memory_limit: The most elements that one intermediate result may have. To keep to it, the
            contraction takes another order, runs in slices along some labels, or both.

            - `None`: if an intermediate has over `2**24` elements, slices aim for `2**22`, as far
              as that adds at most 3% to the estimated work. An intermediate of over `2**40`
              elements is taken for a mistake, and fails to be allocated.
            - A number: this limit is kept at any cost in time. One below 4096 is kept only as far
              as about 64 slices reach.
            - `"max_input"`: the limit is the size of the largest operand or of the result.
            - `math.inf`: the contraction is never sliced.

    Returns:
        `out` if given, else a new array. A plain transpose or diagonal of one operand is a view.

    Raises:
        ValueError: If the subscripts do not fit the operands, or if `memory_limit` would take more
            than `2**30` slices. Any bad argument raises before `out` is written.

    Examples:
        >>> a = np.array([[1, 2], [3, 4]])
        >>> tm.einsum("ij,jk,kl->il", a, a, a).tolist()
        [[37, 54], [81, 118]]
        >>> tm.einsum(a, [0, 1], a, [1, 0], []).tolist()  # the trace of a @ a
        29
        >>> z = np.array([3 + 4j])
        >>> complex(tm.einsum("i,i->", z, z, conj=[True, False]))
        (25+0j)
    """
    # Two operands take up to five arguments, with their labels and those of the output.
    if len(operands) <= 5 and any(isinstance(x, BlockSparse) for x in operands):
        spec, arrays = spec_of(operands, dtype, casting, order, optimize, conj, memory_limit)
        return _sparse_einsum.contract(spec, arrays, out, alpha, beta)
    is_usual = type(optimize) is bool and conj is None and memory_limit is None
    if is_usual and operands and type(operands[0]) is str:
        strategy = None if optimize else _UNOPTIMIZED
        usual = Einsum(operands[0], dtype, casting, order, strategy, None)
        return _enter(out, alpha, beta, usual, *operands[1:])
    spec, arrays = spec_of(operands, dtype, casting, order, optimize, conj, memory_limit)
    return _enter(out, alpha, beta, spec, *arrays)


def _geometry_for_a_report(operand: Any) -> Strided:
    """Anything with a shape will do, even one that `dense` would find too large to address."""
    refuse_sparse(operand)
    if isinstance(operand, np.ndarray):
        return operand
    shape = tuple(np.shape(operand))
    strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return Geometry(shape, strides, np.dtype("b"))


def einsum_path(
    *operands: Any, optimize: Any = "greedy", memory_limit: int | str | None = None
) -> tuple[list[Any], str]:
    """Find the order in which to contract an einsum, as in `numpy.einsum_path`.

    Args:
        *operands: The subscripts and the arrays, as in `einsum`. No data is read.
        optimize: How to choose the order, as in `einsum`. `True` gives the order that `einsum`
            takes by default.
        memory_limit: The most elements that one intermediate may have, as in `einsum`.

    Returns:
        path: A list that both `tilemul.einsum` and `numpy.einsum` accept as `optimize`.
        report: A text with the steps, their cost, the largest intermediate, and any slices.

    Examples:
        >>> a, v = np.ones((100, 100)), np.ones(100)
        >>> path, report = tm.einsum_path("ij,jk,k->i", a, a, v)
        >>> path
        ['einsum_path', (1, 2), (0, 1)]
        >>> tm.einsum("ij,jk,k->i", a, a, v, optimize=path).shape
        (100,)
    """
    subscripts, arrays = _subscripts.split_arguments(operands)
    geometries = [_geometry_for_a_report(array) for array in arrays]
    shapes = [geometry.shape for geometry in geometries]
    equation = _subscripts.parse(subscripts, tuple(map(len, shapes)))
    strategy = _path.strategy(optimize, memory_limit)
    sizes = _subscripts.label_sizes(equation, shapes)
    rank, order = len(equation.output), result_order("K", geometries, follows_operands=True)
    strides = [*(x.strides for x in geometries), range(1, rank + 1)[:: 1 if order == "F" else -1]]
    slices = within_limit(equation, shapes, lambda: strides, strategy)
    if slices and strategy.memory_limit is not None:  # they may take another order
        strategy = slices.strategy
    slices = slices or Slices(equation, sizes, {}, strategy)
    path = _path.find_path(equation, shapes, strategy)
    steps = _steps.lower(equation, shapes, strategy)
    if not isinstance(subscripts, str):  # NumPy's report spells the labels 0 to 51 as letters
        names = tuple(_LETTERS.get(name, name) for name in equation.names)
        slices = slices._replace(equation=equation._replace(names=names))
    labels = [tuple(set().union(*step.equation.inputs)) for step in steps]
    flops = sum(
        slices.repeats(x) * _steps.flops([step]) for x, step in zip(labels, steps, strict=True)
    )
    # As in NumPy, the result counts. It is never sliced.
    largest = max([math.prod(slices.shape), *(slices.elements(x.equation.output) for x in steps)])
    report = [
        f"  Complete contraction:  {slices.equation}",
        f"      Naive FLOP count:  {_scientific(len(shapes) * math.prod(sizes))}",
        f"  Optimized FLOP count:  {_scientific(flops)}",
        f"  Largest intermediate:  {_scientific(largest)} elements",
        *([f"               Runs in:  {slices}"] if slices.chunks else []),
        "scaling  step",
        *(
            f"{len(x):>7}  {step.equation._replace(names=slices.equation.names)}"
            for x, step in zip(labels, steps, strict=True)
        ),
    ]
    return ["einsum_path", *path], "\n".join(report)


def _scientific(count: int) -> str:
    from decimal import Decimal  # a network's naive count overflows a float

    return f"{Decimal(count):.3e}"
