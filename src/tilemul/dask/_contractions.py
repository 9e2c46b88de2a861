"""The public functions, which cut a contraction into stages of chunked products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from tilemul import _dense, _dtypes, _forms, _path, _subscripts
from tilemul._path import Contraction
from tilemul._subscripts import Equation, Labels
from tilemul.dask._chains import contract
from tilemul.dask._chunking import Chunks, common_chunks

Stage = tuple[Contraction, Equation, Chunks]

# In multiply-adds: handing an element from task to task, and scheduling a product.
_ELEMENT_COST = 50
_PRODUCT_COST = 10**7


def _as_dask(operands: Sequence[Any]) -> list[Any]:
    arrays = [da.asanyarray(x) for x in operands]  # type: ignore[no-untyped-call]
    for i, array in enumerate(arrays):
        if any(map(math.isnan, array.shape)):
            raise ValueError(f"operand {i} has unknown chunk sizes; call compute_chunk_sizes()")
        chunk = array._meta
        if not isinstance(chunk, np.ndarray | np.generic) or np.ma.isMaskedArray(chunk):
            raise TypeError(f"operand {i} has chunks of {type(chunk).__name__}, not NumPy arrays")
    return arrays


def _stages(
    equation: Equation, arrays: Sequence[Any], steps: Sequence[Contraction], itemsize: int
) -> list[Stage]:
    terms, cuts, stages = list(equation.inputs), [array.chunks for array in arrays], []
    for step in steps:
        inputs = tuple(terms[read] for read in step.reads)
        chunks = common_chunks([cuts[read] for read in step.reads], inputs, step.labels, itemsize)
        stages.append((step, equation._replace(inputs=inputs, output=step.labels), chunks))
        terms.append(step.labels)
        cuts.append(tuple(chunks[label] for label in step.labels))
    return stages


def _cost(stage: Stage) -> int:
    _, equation, chunks = stage
    terms = list(equation.inputs)

    def size(labels: Labels) -> int:
        return math.prod(max(chunks[label]) for label in set(labels))

    each = _PRODUCT_COST + _ELEMENT_COST * sum(map(size, (*terms, equation.output)))
    shapes = [[max(chunks[label]) for label in term] for term in terms]
    for reads, labels in _path.pairwise_steps(equation, shapes, _path.strategy(True)):
        each += size(terms[reads[0]] + terms[reads[-1]])
        terms.append(labels)
    return each * math.prod(map(len, chunks.values()))


def _evaluate(
    equation: Equation, arrays: list[Any], dtype: DTypeLike | None, casting: str, optimize: Any
) -> Any:
    shapes = [array.shape for array in arrays]
    sizes = _subscripts.label_sizes(equation, shapes)
    result_type = _dtypes.result_type(tuple(x.dtype for x in arrays), None, dtype, casting)
    accumulator = _dtypes.accumulator(result_type)
    strategy = _path.strategy(optimize)
    plans = [_path.pairwise_steps(equation, shapes, strategy)]
    if 0 in sizes:
        return da.zeros([sizes[label] for label in equation.output], dtype=result_type)

    if len(arrays) > 2 and strategy.how is True:
        # The path that suits one chunk of each operand sums the labels that are cut last.
        chunks = common_chunks([x.chunks for x in arrays], equation.inputs, (), 1)
        pieces = [
            [min(size, max(2, *chunks[label])) for size, label in zip(shape, term, strict=True)]
            for shape, term in zip(shapes, equation.inputs, strict=True)
        ]
        plans.append(_path.pairwise_steps(equation, pieces, strategy))
        # Or one stage, in which each task follows that whole path: more arithmetic, less traffic.
        plans.append((Contraction(tuple(range(len(arrays))), equation.output),))
    options = [_stages(equation, arrays, steps, accumulator.itemsize) for steps in plans]
    stages = min(options, key=lambda stages: sum(map(_cost, stages)))

    arrays = [x if np.can_cast(x.dtype, result_type) else x.astype(result_type) for x in arrays]
    for step, (inputs, output, _), chunks in stages:
        arrays.append(
            contract([arrays[i] for i in step.reads], inputs, output, chunks, accumulator)
        )
    return arrays[-1].astype(result_type)


def _evaluate_form(form: _forms.Form, arrays: list[Any], dtype: DTypeLike | None) -> Any:
    a, b, out = (tuple(label - min(form.a + form.b, default=0) for label in x) for x in form[:3])
    equation = _subscripts.parse(((a, b), out), (len(a), len(b)))
    return _evaluate(equation, arrays, dtype, "same_kind", True)


def einsum(
    *operands: Any, dtype: DTypeLike | None = None, casting: str = "safe", optimize: Any = True
) -> Any:
    """`tilemul.einsum` on Dask or NumPy arrays, as a lazy Dask array."""
    subscripts, given = _subscripts.split_arguments(operands)
    arrays = _as_dask(given)
    equation = _subscripts.parse(subscripts, tuple(array.ndim for array in arrays))
    return _evaluate(equation, arrays, dtype, casting, optimize)


def matmul(a: Any, b: Any, /, *, dtype: DTypeLike | None = None) -> Any:
    """`tilemul.matmul` on Dask or NumPy arrays, as a lazy Dask array."""
    a, b = arrays = _as_dask((a, b))
    return _evaluate_form(_forms.matmul(a, b, None, None), arrays, dtype)


def tensordot(a: Any, b: Any, axes: int | Sequence[Any] = 2) -> Any:
    """`tilemul.tensordot` on Dask or NumPy arrays, as a lazy Dask array."""
    a, b = arrays = _as_dask((a, b))
    return _evaluate_form(_forms.tensordot(a, b, None, _dense.summed_axes(axes)), arrays, None)
