"""Products recorded once and replayed in one native call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilemul import _native
from tilemul._numpy import _dense, _einsum
from tilemul._planning._calls import Planned, check_factors
from tilemul._planning._einsum import Einsum
from tilemul._rules import _types
from tilemul._rules._geometry import Geometry, Strided, dense, geometry_of, memory_order, nbytes
from tilemul._rules._options import check_beta
from tilemul._rules._overlap import OverlapFinder, overlaps_itself
from tilemul._sparse import _products
from tilemul._sparse._matrix import BlockSparse, as_application


class _Buffer:
    """An array of the user's, or else a temporary, and the steps that used it last."""

    def __init__(self, name: str, array: NDArray[Any] | None, size: int = 0) -> None:
        self.name, self.array, self.size = name, array, size
        self.aliases = [self]  # buffers that share memory with it
        self.writer: int | None = None
        self.readers: list[int] = []  # since it was last written


class Temporary:
    """A result that a graph owns. It can be an operand or the `out` of that graph's later steps."""

    def __init__(self, graph: object, buffer: _Buffer, geometry: Geometry) -> None:
        self._graph, self._buffer = graph, buffer
        self.shape, self.strides, self.dtype = geometry

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Temporary:
        geometry = Geometry(self.shape[::-1], self.strides[::-1], self.dtype)
        return Temporary(self._graph, self._buffer, geometry)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        raise TypeError("a graph's temporary cannot be read; give its step an out= instead")

    def __repr__(self) -> str:
        return f"<temporary {self._buffer.name}: {self.dtype} {self.shape}>"


class _Recorded(NamedTuple):
    call: _native.Call
    name: str
    reads: list[_Buffer]
    writes: _Buffer
    alpha: complex
    beta: complex
    after: list[int]


class Graph:
    """Records products now, to run them later, as often as wanted.

    Arrays are bound by reference. The results equal those of the same calls made one by one.
    """

    def __init__(self) -> None:
        self._identity = object()
        self._bound: dict[tuple[int, Geometry], _Buffer] = {}  # by address and geometry
        self._overlaps: OverlapFinder[_Buffer] = OverlapFinder()
        self._temporaries: list[_Buffer] = []
        self._steps: list[_Recorded] = []
        self._program: tuple[_native.Call, list[NDArray[Any]]] | None = None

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
        """Record `tilemul.matmul`. Returns `out`, or else a temporary for later steps to use."""
        out = _dense.only_out(out)
        is_sparse = isinstance(a, BlockSparse) or isinstance(b, BlockSparse)
        if is_sparse:
            _, given, a, b = as_application(a, b, (dtype, casting, order))

        def plan(target: Strided | None, left: Strided, right: Strided) -> list[Planned]:
            if is_sparse:
                return [Planned(_products.describe(given, target, left, right), (0, 1))]
            step = _dense.plan_matmul(target, left, right, dtype, casting, order)
            if step is None:
                raise TypeError("a graph cannot hold bool, object or long double products")
            return [step]

        name = "sparse matmul" if is_sparse else "matmul"
        return self._record(name, plan, [self._bind(a), self._bind(b)], out, alpha, beta)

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
        """Record `tilemul.einsum`. Returns `out`, or else a temporary for later steps to use."""
        given, arrays = _einsum.options_of(
            operands, dtype, casting, order, optimize, conj, memory_limit
        )
        bound = [self._bind(array) for array in arrays]
        einsum = Einsum(given, None if out is None else self._bind_out(out), bound)
        if einsum.needs_numpy:
            raise TypeError("a graph cannot hold bool, object or long double products")
        if einsum.slices:
            raise ValueError("no order of contraction fits memory_limit, and a graph cannot slice")
        if (view := einsum.view()) is not None:
            if view.shape and _types.is_unscaled(alpha, beta):
                return Temporary(self._identity, bound[0]._buffer, view)
            given = given._replace(order=einsum.order)

        def plan(target: Strided | None, *geometries: Strided) -> list[Planned]:
            return Einsum(given, target, geometries).plan()

        return self._record(f"einsum {einsum.equation}", plan, bound, out, alpha, beta)

    def run(self) -> None:
        """Run all steps; independent ones may run side by side."""
        _native.run_program(*self._compiled())

    def _bind(self, operand: Any) -> Temporary:
        if isinstance(operand, Temporary):
            if operand._graph is not self._identity:
                raise ValueError("this temporary belongs to another graph")
            return operand
        array = np.asarray(operand).view()  # a view keeps its shape, whatever the user does
        key = array.ctypes.data, geometry_of(array)
        if (buffer := self._bound.get(key)) is None:
            buffer = _Buffer(f"array{len(self._bound)}", array)
            for other in self._overlaps.add(array, buffer):
                buffer.aliases.append(other)
                other.aliases.append(buffer)
            self._bound[key] = buffer
        return Temporary(self._identity, buffer, key[1])

    def _bind_out(self, out: Any) -> Temporary:
        if not isinstance(out, (np.ndarray, Temporary)):
            raise TypeError(f"out must be a NumPy array or a temporary, not {type(out).__name__}")
        bound = self._bind(out)
        array = out if isinstance(out, np.ndarray) else bound._buffer.array
        if array is not None and not array.flags.writeable:
            raise ValueError("out is read-only")
        return bound

    def _new_temporary(self, like: Strided) -> Temporary:
        self._temporaries.append(_Buffer(f"temp{len(self._temporaries)}", None, nbytes(like)))
        return Temporary(self._identity, self._temporaries[-1], geometry_of(like))

    def _record(
        self,
        name: str,
        plan: Callable[..., list[Planned]],
        operands: list[Temporary],
        out: Any,
        alpha: complex,
        beta: complex,
    ) -> Any:
        target = None if out is None else self._bind_out(out)
        detour = None
        if target is not None:
            shared = target._buffer.aliases
            if overlaps_itself(target) or any(x._buffer in shared for x in operands):
                detour = dense(target.shape, target.dtype, memory_order(target))
        steps = plan(detour or target, *operands)
        check_factors(steps[-1], alpha, beta)
        check_beta(beta, target)

        values = list(operands)
        for step in steps[:-1]:
            values.append(self._new_temporary(step.call))
            self._add(step.call, name, [values[i] for i in step.reads], values[-1])
        last = steps[-1]
        result = self._new_temporary(last.call) if target is None or detour else target
        if target is not None and detour and beta != 0:
            self._copy(target, result)
        self._add(last.call, name, [values[i] for i in last.reads], result, alpha, beta)
        if target is not None and detour:
            self._copy(result, target)
        return result if out is None else out

    def _copy(self, source: Temporary, target: Temporary) -> None:
        labels, dtype = range(source.ndim), _types.accumulator(source.dtype)
        pair = _native.Pair((labels, (), labels), source, None, target, dtype, None)
        self._add(pair.copy(), "copy", [source], target)

    def _add(
        self,
        call: _native.Call,
        name: str,
        operands: list[Temporary],
        result: Temporary,
        alpha: complex = 1,
        beta: complex = 0,
    ) -> None:
        reads, writes = [operand._buffer for operand in operands], result._buffer
        after = {alias.writer for buffer in (*reads, writes) for alias in buffer.aliases}
        after.update(reader for alias in writes.aliases for reader in alias.readers)
        for buffer in reads:
            buffer.readers.append(len(self._steps))
        writes.writer, writes.readers = len(self._steps), []
        waits_for = sorted(step for step in after if step is not None)
        self._steps.append(_Recorded(call, name, reads, writes, alpha, beta, waits_for))
        self._program = None

    def _compiled(self) -> tuple[_native.Call, list[NDArray[Any]]]:
        if self._program is None:
            bound = list(self._bound.values())
            number = {buffer: i for i, buffer in enumerate([*bound, None, *self._temporaries])}
            steps = [
                (s.call, [number[x] for x in s.reads], number[s.writes], s.alpha, s.beta, s.after)
                for s in self._steps
            ]
            program = _native.program(len(bound), [x.size for x in self._temporaries], steps)
            self._program = program, [x.array for x in bound if x.array is not None]
        return self._program

    def __repr__(self) -> str:
        program = self._compiled()[0]
        wave_of = {step: i for i, wave in enumerate(program.waves()) for step in wave}
        lines = [f"Graph of {program.describe()}"]
        for i, step in enumerate(self._steps):
            operands = ", ".join(buffer.name for buffer in step.reads)
            sign = "=" if step.beta == 0 else "+="
            after = f"after {', '.join(map(str, step.after))}" if step.after else "no dependencies"
            lines.append(
                f"step {i}: {step.writes.name} {sign} {step.name} ({operands}), "
                f"shape {step.call.shape}; {after}; wave {wave_of[i]}"
            )
        lines.append(f"peak memory of temporaries: {program.workspace_bytes} bytes")
        return "\n".join(lines)
