"""Products recorded once and replayed in one native call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilemul import _native
from tilemul._einsum._slicing import Slices
from tilemul._numpy._dense import only_out
from tilemul._numpy._einsum import spec_of
from tilemul._numpy._recording import Buffer, RecordedStep, Recording, Temporary
from tilemul._ops._block_sparse import Spmm
from tilemul._ops._calls import PlannedStep, check_factors
from tilemul._ops._einsum import CheckedEinsum
from tilemul._ops._matmul import Matmul
from tilemul._rules import _labels, _types
from tilemul._rules._geometry import Geometry, Strided, dense, geometry_of, memory_order
from tilemul._rules._operands import plain_array, refuse_losses
from tilemul._rules._options import check_beta
from tilemul._sparse._matrix import BlockSparse

_NO_KERNEL = "a graph cannot hold bool, object or long double products"


class _Values:
    """A sparse matrix's values, for which its owner may assign another array between runs."""

    def __init__(self, matrix: BlockSparse, recording: Recording) -> None:
        self.shared, self.array = matrix._shared, matrix.values
        self.bound = recording.bind(self.array, may_change=True)
        # The steps that read them, each with the spec and the `out` to plan it anew from.
        self.readers: list[tuple[RecordedStep, Spmm, Strided | None]] = []

    def follow_assignment(self, recording: Recording) -> None:
        array = self.shared[0]
        if array is self.array:
            return
        is_alike, calls = geometry_of(array) == geometry_of(self.bound), []
        for step, spec, out in self.readers:
            if Buffer("", array).overlaps(step.writes._buffer):
                raise ValueError("the new values overlap the out of their step: record it anew")
            calls.append(step.call if is_alike else spec.plan(out, array, step.reads[1]))
            if calls[-1].dtype != step.call.dtype:
                raise TypeError(
                    f"values of type {array.dtype} change the type of a temporary from "
                    f"{step.call.dtype} to {calls[-1].dtype}: record the graph anew"
                )
        for (step, *_), call in zip(self.readers, calls, strict=True):
            step.call = call
        self.array = array
        recording.rebind(self.bound, array)


class Graph:
    """A sequence of products that is recorded once and then replayed in one native call.

    Record steps with `matmul` and `einsum`, and compute them with `run`. Arrays and block-sparse
    matrices are bound by reference, so each run reads what they hold at that time. The results
    equal those of the same calls made one by one, bit for bit. Printing a graph shows its steps,
    their dependencies and its peak memory.

    A graph cannot hold products of bool, object or long double arrays.

    Examples:
        >>> x, w, y = np.ones((1, 2)), 2 * np.eye(2), np.empty((1, 2))
        >>> graph = tm.Graph()
        >>> hidden = graph.matmul(x, w)
        >>> _ = graph.matmul(hidden, w, out=y)
        >>> graph.run()
        >>> y.tolist()
        [[4.0, 4.0]]
    """

    def __init__(self) -> None:
        self._recording = Recording()
        self._values: dict[int, _Values] = {}  # by id(matrix._shared), which its views share
        self._subclassed: dict[int, NDArray[Any]] = {}  # checked on each run, for a new mask

    def matmul(
        self,
        a: Any,
        b: Any,
        /,
        out: Any = None,
        *,
        alpha: complex = 1,
        beta: complex = 0,
        dtype: DTypeLike | None = None,
        casting: str = "same_kind",
        order: str | None = "K",
    ) -> Any:
        """Record the step `out = alpha * (a @ b) + beta * out`. Nothing is computed until `run`.

        Args:
            a: An array, a temporary of this graph, or a `BlockSparse`.
            b: The right operand, of any of the same kinds. Only one of the two may be sparse.
            out: An array or a temporary to write to. Only results that are written to an array can
                be read after `run`.
            alpha: A factor on the product.
            beta: A factor on what `out` holds.
            dtype: The type of the product, as in `tilemul.matmul`.
            casting: NumPy's casting rule, as in `tilemul.matmul`.
            order: The memory layout of a new temporary, as in `tilemul.matmul`.

        Returns:
            `out` if given, and otherwise a `Temporary` for later steps to use.

        Examples:
            >>> a, total = np.eye(2), np.zeros((2, 2))
            >>> graph = tm.Graph()
            >>> graph.matmul(a, a, out=total, beta=1) is total
            True
            >>> graph.run()
            >>> graph.run()
            >>> total.tolist()
            [[2.0, 0.0], [0.0, 2.0]]
        """
        out = only_out(out)
        if isinstance(a, BlockSparse) or isinstance(b, BlockSparse):
            return self._sparse_matmul(a, b, out, alpha, beta, (dtype, casting, order))
        operands = [self._bind(a), self._bind(b)]
        target = self._target(out, operands)
        spec = Matmul(_labels.matmul, None, dtype, casting, order)
        gemm, needs_numpy = spec.checked(target, *operands)
        if needs_numpy:
            raise TypeError(_NO_KERNEL)
        step = gemm.step(target, *operands)
        check_factors(step, alpha, beta)
        with self._writing(out, target, step.call, beta) as result:
            self._recording.add("matmul", [step], operands, result, alpha, beta)
        return result if out is None else out

    def einsum(
        self,
        *operands: Any,
        out: Any = None,
        alpha: complex = 1,
        beta: complex = 0,
        dtype: DTypeLike | None = None,
        casting: str = "safe",
        order: str | None = "K",
        optimize: Any = True,
        conj: Sequence[bool] | None = None,
        memory_limit: int | str | None = None,
    ) -> Any:
        """Record a call of `tilemul.einsum`. Nothing is computed until `run`.

        Args:
            *operands: The subscripts, and then arrays or temporaries of this graph. The interleaved
                form works too. Record a product with a `BlockSparse` by `matmul` instead.
            out: An array or a temporary to write to. Only results that are written to an array can
                be read after `run`.
            alpha: A factor on the contraction.
            beta: A factor on what `out` holds.
            dtype: The type of the product, as in `tilemul.einsum`.
            casting: NumPy's casting rule, as in `tilemul.einsum`.
            order: The memory layout of a new temporary, as in `tilemul.einsum`.
            optimize: How to choose the order of contraction, as in `tilemul.einsum`.
            conj: Which operands to conjugate, as in `tilemul.einsum`.
            memory_limit: The most elements of one intermediate, as in `tilemul.einsum`.

        Returns:
            `out` if given, and otherwise a `Temporary` for later steps to use.

        Examples:
            >>> x, squares = np.array([[3.0, 4.0], [1.0, 0.0]]), np.empty(2)
            >>> graph = tm.Graph()
            >>> _ = graph.einsum("ij,ij->i", x, x, out=squares)
            >>> graph.run()
            >>> squares.tolist()
            [25.0, 1.0]
        """
        spec, arrays = spec_of(operands, dtype, casting, order, optimize, conj, memory_limit)
        bound = [self._bind(array) for array in arrays]
        einsum = CheckedEinsum(spec, None if out is None else self._bind_out(out), bound)
        if einsum.needs_numpy:
            raise TypeError(_NO_KERNEL)
        if (view := einsum.view()) is not None:
            if view.shape and _types.is_unscaled(alpha, beta):
                return bound[0]._view(view)
            spec = spec._replace(order=einsum.order)
        target = self._target(out, bound)
        einsum = CheckedEinsum(spec, target, bound)
        name = f"einsum {einsum.equation}"
        if einsum.slices:
            _types.scalar_parts("alpha", alpha, einsum.dtype)
            _types.scalar_parts("beta", beta, einsum.dtype)
            with self._writing(out, target, einsum.result(), beta) as result:
                self._add_slices(name, einsum, einsum.slices, bound, (result, alpha, beta))
        else:
            steps = einsum.plan_steps()
            check_factors(steps[-1], alpha, beta)
            with self._writing(out, target, steps[-1].call, beta) as result:
                self._recording.add(name, steps, bound, result, alpha, beta)
        return result if out is None else out

    def run(self) -> None:
        """Compute all recorded steps, on the present contents of their arrays.

        A step waits for the earlier steps that write what it reads, or that use what it writes.
        Overlapping views count as the same memory. Small independent steps run side by side, with
        up to 256 uses of one array at a time, and a large step gets all the threads.

        An assignment to the `values` of a recorded `BlockSparse` is seen too.

        Raises:
            ValueError: If such newly assigned values overlap the `out` of their step.
            TypeError: If their type would change that of a temporary.

        Examples:
            >>> x, y = np.zeros(2), np.empty(2)
            >>> graph = tm.Graph()
            >>> _ = graph.matmul(3 * np.eye(2), x, out=y)
            >>> x[...] = 1, 2  # write into x: binding the name to a new array would not be seen
            >>> graph.run()
            >>> y.tolist()
            [3.0, 6.0]
        """
        for array in self._subclassed.values():
            refuse_losses(array)
        for values in self._values.values():
            values.follow_assignment(self._recording)
        program, arrays, *_ = self._recording.compiled()
        _native.run_program(program, arrays)

    def _bind(self, operand: Any) -> Temporary:
        if not isinstance(operand, Temporary):
            array = plain_array(operand)
            if array is not operand and isinstance(operand, np.ndarray):
                self._subclassed[id(operand)] = operand
            return self._recording.bind(array)
        if not self._recording.owns(operand):
            raise ValueError("this temporary belongs to another graph")
        return operand

    def _bind_out(self, out: Any) -> Temporary:
        if not isinstance(out, (np.ndarray, Temporary)):
            raise TypeError(f"out must be a NumPy array or a temporary, not {type(out).__name__}")
        bound = self._bind(out)
        array: NDArray[Any] | None = out if isinstance(out, np.ndarray) else bound._buffer.array
        if array is not None and not array.flags.writeable:
            raise ValueError("out is read-only")
        return bound

    def _target(self, out: Any, operands: list[Temporary]) -> Strided | None:
        """What to plan for: `out`, or a detour's geometry if it overlaps an operand or itself."""
        if out is None:
            return None
        bound = self._bind_out(out)
        races = _native.overlaps_itself(bound.shape, bound.strides, bound.dtype.itemsize)
        if races or any(bound._buffer.overlaps(x._buffer) for x in operands):
            return dense(bound.shape, bound.dtype, memory_order(bound))
        return bound

    @contextmanager
    def _writing(
        self, out: Any, target: Strided | None, planned: Strided, beta: complex
    ) -> Iterator[Temporary]:
        """Yields what the steps must write. Enter it last, so that a refused call leaves none."""
        check_beta(beta, out)
        result = target if isinstance(target, Temporary) else self._recording.new_temporary(planned)
        is_detour = isinstance(target, Geometry)
        if is_detour and beta != 0:
            self._recording.copy(self._bind(out), result)
        yield result
        if is_detour:
            self._recording.copy(result, self._bind(out))

    def _add_slices(
        self, name: str, whole: CheckedEinsum, slices: Slices, operands: Any, update: Any
    ) -> None:
        """`update` is the result, alpha and beta."""
        each, total, copying = whole.in_slices(slices)
        plans: dict[Any, list[PlannedStep]] = {}  # by shapes

        def contract(parts: list[Temporary], out: Any, alpha: Any, beta: Any, _: bool) -> None:
            if (shapes := tuple(part.shape for part in parts)) not in plans:
                plans[shapes] = CheckedEinsum(each, out, parts).plan_steps()
            self._recording.add(name, plans[shapes], parts, out, alpha, beta)

        def copy(sums: Temporary, out: Temporary, alpha: Any, beta: Any) -> None:
            steps = CheckedEinsum(copying, out, [sums]).plan_steps()
            self._recording.add(name, steps, [sums], out, alpha, beta)

        sums = update[0] if total is None else self._recording.new_temporary(total)
        slices.run(contract, copy, operands, sums, update, Temporary._part)

    def _sparse_matmul(
        self, a: Any, b: Any, out: Any, alpha: complex, beta: complex, options: Any
    ) -> Any:
        matrix, x = (a, b) if isinstance(a, BlockSparse) else (b, a)
        if isinstance(x, BlockSparse):
            raise TypeError(
                "in a graph, one operand of a product must be dense; to_dense() makes it so"
            )
        spec = a._spmm(False, None, *options) if matrix is a else b._spmm(True, -1, *options)
        if id(matrix._shared) not in self._values:
            self._values[id(matrix._shared)] = _Values(matrix, self._recording)
        values = self._values[id(matrix._shared)]
        values.follow_assignment(self._recording)
        operands = [values.bound, self._bind(x)]
        target = self._target(out, operands)
        step = PlannedStep(spec.plan(target, *operands), (0, 1))
        check_factors(step, alpha, beta)
        with self._writing(out, target, step.call, beta) as result:
            recorded = self._recording.add("sparse matmul", [step], operands, result, alpha, beta)
        values.readers.append((recorded, spec, target))
        return result if out is None else out

    def __repr__(self) -> str:
        return str(self._recording)
