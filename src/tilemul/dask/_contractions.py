"""The public functions, which cut a contraction into stages of chunked products."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array
from numpy.typing import DTypeLike

from tilemul._einsum import _path, _steps
from tilemul._einsum._steps import Step
from tilemul._rules import _labels, _options, _subscripts, _types
from tilemul._rules._operands import plain_array, refuse_losses
from tilemul._rules._subscripts import Equation, Labels
from tilemul.dask._chains import contract
from tilemul.dask._chunking import Chunks, common_chunks

Stage = tuple[Step, Chunks]

# In multiply-adds: handing an element from task to task, and scheduling a product.
_ELEMENT_COST = 50
_PRODUCT_COST = 10**7


def _as_dask(operands: Sequence[Any]) -> list[Any]:
    if not issubclass(da.Array, Array):
        raise NotImplementedError(
            "tilemul.dask cannot build Dask's experimental array expressions: "
            "turn array.query-planning off before dask.array is imported"
        )
    for operand in operands:
        # Dask stacks a list itself, lazily, and keeps the masks for the check below.
        if not isinstance(operand, list | tuple) or not any(isinstance(x, Array) for x in operand):
            refuse_losses(operand._meta if isinstance(operand, Array) else operand)
    operands = [plain_array(x) if isinstance(x, np.ndarray) else x for x in operands]
    arrays = [da.asanyarray(x) for x in operands]  # type: ignore[no-untyped-call]
    for i, array in enumerate(arrays):
        if any(map(math.isnan, array.shape)):
            raise ValueError(f"operand {i} has unknown chunk sizes; call compute_chunk_sizes()")
        chunk = array._meta
        if not isinstance(chunk, np.ndarray | np.generic) or np.ma.isMaskedArray(chunk):
            raise TypeError(f"operand {i} has chunks of {type(chunk).__name__}, not NumPy arrays")
    return arrays


def _stages(arrays: Sequence[Any], steps: Sequence[Step], itemsize: int) -> list[Stage]:
    cuts, stages = [array.chunks for array in arrays], []
    for step in steps:
        inputs, output, _ = step.equation
        chunks = common_chunks([cuts[read] for read in step.reads], inputs, output, itemsize)
        stages.append((step, chunks))
        cuts.append(tuple(chunks[label] for label in output))
    return stages


def _cost(stage: Stage) -> int:
    equation, chunks = stage[0].equation, stage[1]
    terms = equation.inputs

    def size(labels: Labels) -> int:
        return math.prod(max(chunks[label]) for label in set(labels))

    each = _PRODUCT_COST + _ELEMENT_COST * sum(map(size, (*terms, equation.output)))
    shapes = [[max(chunks[label]) for label in term] for term in terms]
    each += sum(step.terms for step in _steps.lower(equation, shapes, _path.DEFAULT))
    return each * math.prod(map(len, chunks.values()))


def _evaluate(
    equation: Equation, arrays: list[Any], dtype: DTypeLike | None, casting: str, optimize: Any
) -> Any:
    shapes = [array.shape for array in arrays]
    sizes = _subscripts.label_sizes(equation, shapes)
    result_type = _types.result_type(tuple(x.dtype for x in arrays), None, dtype, casting)
    accumulator = _types.accumulator(result_type)
    strategy = _path.strategy(optimize)
    plans = [_steps.lower(equation, shapes, strategy)]
    if 0 in sizes:
        return da.zeros([sizes[label] for label in equation.output], dtype=result_type)

    if len(arrays) > 2 and strategy.how is True:
        # The path that suits one chunk of each operand sums the labels that are cut last.
        chunks = common_chunks([x.chunks for x in arrays], equation.inputs, (), 1)
        pieces = [
            [min(size, max(2, *chunks[label])) for size, label in zip(shape, term, strict=True)]
            for shape, term in zip(shapes, equation.inputs, strict=True)
        ]
        plans.append(_steps.lower(equation, pieces, strategy))
        # Or one stage, in which each task follows that whole path: more arithmetic, less traffic.
        whole = ((tuple(range(len(arrays))), equation.output),)
        plans.append(_steps.steps_of(equation, sizes, whole))
    options = [_stages(arrays, steps, accumulator.itemsize) for steps in plans]
    stages = min(options, key=lambda stages: sum(map(_cost, stages)))

    arrays = [x if np.can_cast(x.dtype, result_type) else x.astype(result_type) for x in arrays]
    for step, chunks in stages:
        inputs, output, _ = step.equation
        operands = [arrays[i] for i in step.reads]
        arrays.append(contract(operands, inputs, output, chunks, accumulator))
    return arrays[-1].astype(result_type)


def _evaluate_labels(labels: _labels.AxisLabels, arrays: list[Any], dtype: DTypeLike | None) -> Any:
    equation = _subscripts.parse(labels.subscripts(), (len(labels.a), len(labels.b)))
    return _evaluate(equation, arrays, dtype, "same_kind", True)


def einsum(
    *operands: Any,
    dtype: DTypeLike | None = None,
    casting: str = "safe",
    optimize: Any = True,
    order: str | None = "K",
    split_every: int | dict[int, int] | None = None,
) -> Any:
    """Evaluate an Einstein summation on Dask arrays, with tilemul's kernels in each task.

    The operands need not agree on their chunks.

    Args:
        *operands: The subscripts and the arrays, as in `tilemul.einsum`. Each array is a Dask
            array with NumPy chunks of known sizes, or a NumPy array.
        dtype: The type of the product. By default, the common type of the operands.
        casting: NumPy's casting rule, for the operands into `dtype`.
        optimize: How to choose the order of contraction, as in `tilemul.einsum`.
        order: Accepted as in `dask.array.einsum`, and ignored: a Dask array has no memory layout.
        split_every: Accepted as in `dask.array.einsum`, and ignored: no task here adds more than
            two partial sums.

    Returns:
        A lazy Dask array.

    Raises:
        ValueError: If the sizes of an operand's chunks are unknown. Call its
            `compute_chunk_sizes()` first.
        TypeError: If an operand has a mask or a unit, or its chunks are not NumPy arrays.

    Examples:
        >>> import dask.array as da
        >>> import tilemul.dask
        >>> x = da.ones((100, 2), chunks=(25, 2))
        >>> tilemul.dask.einsum("ni,nj->ij", x, x).compute().tolist()
        [[100.0, 100.0], [100.0, 100.0]]
    """
    _options.checked_order(order)
    if split_every is not None and not isinstance(split_every, (numbers.Integral, dict)):
        raise ValueError(f"split_every must be an integer or a dict, not {split_every!r}")
    subscripts, given = _subscripts.split_arguments(operands)
    arrays = _as_dask(given)
    equation = _subscripts.parse(subscripts, tuple(array.ndim for array in arrays))
    return _evaluate(equation, arrays, dtype, casting, optimize)


def matmul(a: Any, b: Any, /, *, dtype: DTypeLike | None = None) -> Any:
    """The matrix product `a @ b` of Dask arrays, with tilemul's kernels in each task.

    Args:
        a: A vector, a matrix or a stack of matrices, as a Dask array or a NumPy array.
        b: The right operand, of any of the same kinds. Stacks broadcast against each other.
        dtype: The type of the product. By default, the common type of the operands.

    Returns:
        A lazy Dask array.

    Examples:
        >>> import dask.array as da
        >>> import tilemul.dask
        >>> a = da.ones((2, 100), chunks=(2, 25))
        >>> tilemul.dask.matmul(a, np.ones(100)).compute().tolist()
        [100.0, 100.0]
    """
    a, b = arrays = _as_dask((a, b))
    return _evaluate_labels(_labels.matmul(a.shape, b.shape), arrays, dtype)


def tensordot(a: Any, b: Any, axes: int | Sequence[Any] = 2) -> Any:
    """Sum the products of two Dask arrays over the given axes, with tilemul's kernels in each task.

    Args:
        a: A Dask array or a NumPy array.
        b: The second array, of either kind.
        axes: A number `n`, to pair the last `n` axes of `a` with the first `n` of `b`. Or two
            lists, of the axes of `a` and of those of `b` that they are paired with.

    Returns:
        A lazy Dask array with the remaining axes of `a`, followed by those of `b`.

    Examples:
        >>> import dask.array as da
        >>> import tilemul.dask
        >>> a, b = da.ones((3, 4, 5), chunks=2), da.ones((4, 5, 2), chunks=3)
        >>> tilemul.dask.tensordot(a, b).compute().shape
        (3, 2)
    """
    a, b = arrays = _as_dask((a, b))
    labels = _labels.tensordot(a.shape, b.shape, None, axes)
    return _evaluate_labels(labels, arrays, None)
