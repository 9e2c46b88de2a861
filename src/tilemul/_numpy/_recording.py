"""The steps of a graph and the memory that they use, on their way to a native program."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import may_share_memory
from numpy.typing import NDArray

from tilemul import _native
from tilemul._ops._calls import PlannedStep
from tilemul._rules import _types
from tilemul._rules._geometry import Geometry, Strided, geometry_of, nbytes, part_of
from tilemul._rules._labels import AxisLabels
from tilemul._rules._overlap import overlap


@dataclass(eq=False)
class Buffer:
    """Memory that steps use: an array of the user's, or else a temporary of `size` bytes."""

    name: str
    array: NDArray[Any] | None
    size: int = 0

    def overlaps(self, other: Buffer) -> bool:
        if self.array is None or other.array is None:
            return self is other
        return overlap(self.array, other.array)


class Temporary:
    """The result of a step of a `Graph` that was given no `out`.

    It can be an operand or the `out` of that graph's later steps, but its values cannot be read.
    Its memory is held only during `run`, and is reused after the last step that reads it.

    Attributes:
        shape: Its shape.
        dtype: Its type.

    Examples:
        >>> graph = tm.Graph()
        >>> hidden = graph.matmul(np.ones((2, 3)), np.ones((3, 4)))
        >>> hidden.shape, hidden.T.shape, hidden.ndim
        ((2, 4), (4, 2), 2)
    """

    # Internally it is any view of a buffer, and so stands for the user's arrays too.
    def __init__(self, graph: object, buffer: Buffer, geometry: Geometry, offset: int = 0) -> None:
        self._graph, self._buffer, self._offset = graph, buffer, offset
        self.shape, self.strides, self.dtype = geometry

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def T(self) -> Temporary:
        """The transpose, as a view."""
        return self._view(Geometry(self.shape[::-1], self.strides[::-1], self.dtype))

    def _view(self, geometry: Geometry, offset: int = 0) -> Temporary:
        return Temporary(self._graph, self._buffer, geometry, self._offset + offset)

    def _part(self, index: Sequence[Any]) -> Temporary:
        return self._view(*part_of(self, index))

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        raise TypeError("a graph's temporary cannot be read; give its step an out= instead")

    def __repr__(self) -> str:
        return f"<temporary {self._buffer.name}: {self.dtype} {self.shape}>"


@dataclass
class RecordedStep:
    call: _native.Call
    name: str
    reads: Sequence[Temporary]
    writes: Temporary
    alpha: complex = 1
    beta: complex = 0

    def for_program(self, number: dict[Buffer | None, int]) -> _native.Step:
        reads, writes = [number[x._buffer] for x in self.reads], number[self.writes._buffer]
        offsets = [x._offset for x in (*self.reads, self.writes)]
        return _native.Step(self.call, reads, writes, self.alpha, self.beta, offsets)


class Compiled(NamedTuple):
    program: _native.Call
    arrays: list[NDArray[Any]]
    after: list[list[int]]  # the steps that each waits for
    numbers: dict[Buffer | None, int]  # the program's number for each buffer
    written: list[NDArray[Any]]  # the arrays that some step writes


class Recording:
    def __init__(self) -> None:
        self.steps: list[RecordedStep] = []
        self._identity = object()  # held by temporaries; holding `self` would make a cycle
        self._arrays: list[Buffer] = []
        self._by_address: dict[tuple[int, Geometry], Buffer] = {}
        self._temporaries: list[Buffer] = []
        self._compiled: Compiled | None = None

    def owns(self, temporary: Temporary) -> bool:
        return temporary._graph is self._identity

    def bind(self, array: NDArray[Any], may_change: bool = False) -> Temporary:
        """Equal views share a buffer, unless this one `may_change`, by way of `rebind`."""
        key = array.ctypes.data, geometry_of(array)
        buffer = None if may_change else self._by_address.get(key)
        if buffer is None:
            # Hold a view, as the user may assign another shape to the array itself.
            self._arrays.append(buffer := Buffer(f"array{len(self._arrays)}", array.view()))
            if not may_change:
                self._by_address[key] = buffer
        return Temporary(self._identity, buffer, key[1])

    def rebind(self, bound: Temporary, array: NDArray[Any]) -> None:
        """Put another array in a buffer. The program is kept if its order of steps still holds."""
        compiled, is_alike = self._compiled, geometry_of(array) == geometry_of(bound)
        bound._buffer.array = view = array.view()
        bound.shape, bound.strides, bound.dtype = geometry_of(array)
        if compiled and is_alike and not any(may_share_memory(view, x) for x in compiled.written):
            compiled.arrays[compiled.numbers[bound._buffer]] = view
        else:
            self._compiled = None

    def new_temporary(self, like: Strided) -> Temporary:
        self._temporaries.append(Buffer(f"temp{len(self._temporaries)}", None, nbytes(like)))
        return Temporary(self._identity, self._temporaries[-1], geometry_of(like))

    def add(
        self,
        name: str,
        planned: Sequence[PlannedStep],
        operands: Sequence[Temporary],
        result: Temporary,
        alpha: complex = 1,
        beta: complex = 0,
    ) -> RecordedStep:
        """Record the steps of one product. Returns the last, which writes its result."""
        values = list(operands)
        for call, reads, _ in planned[:-1]:
            values.append(self.new_temporary(call))
            self.steps.append(RecordedStep(call, name, [values[i] for i in reads], values[-1]))
        call, reads, _ = planned[-1]
        self.steps.append(RecordedStep(call, name, [values[i] for i in reads], result, alpha, beta))
        self._compiled = None
        return self.steps[-1]

    def copy(self, source: Temporary, target: Temporary) -> None:
        labels, dtype = tuple(range(source.ndim)), _types.accumulator(source.dtype)
        axes = AxisLabels(labels, (), labels)
        problem = _native.GemmProblem(axes, source, None, target, dtype, None)
        self.add("copy", [PlannedStep(problem.copy(), (0,))], [source], target)

    def compiled(self) -> Compiled:
        if self._compiled is None:
            # In a program, the buffer after the arrays is `out`, which a graph has none of.
            number = {x: i for i, x in enumerate([*self._arrays, None, *self._temporaries])}
            arrays = [np.asarray(buffer.array) for buffer in self._arrays]
            steps = [step.for_program(number) for step in self.steps]
            _native.find_hazards(arrays, len(number), steps)
            program = _native.program(len(arrays), [x.size for x in self._temporaries], steps)
            targets = {step.writes._buffer for step in self.steps}
            written = [x.array for x in targets if x.array is not None]
            self._compiled = Compiled(program, arrays, [x.after for x in steps], number, written)
        return self._compiled

    def __str__(self) -> str:
        program, _, after, *_ = self.compiled()
        wave_of = {step: i for i, wave in enumerate(program.waves()) for step in wave}
        lines = [f"Graph of {program.describe()}"]
        for i, step in enumerate(self.steps):
            operands = ", ".join(operand._buffer.name for operand in step.reads)
            sign = "=" if step.beta == 0 else "+="
            waits = f"after {', '.join(map(str, after[i]))}" if after[i] else "no dependencies"
            lines.append(
                f"step {i}: {step.writes._buffer.name} {sign} {step.name} ({operands}), "
                f"shape {step.call.shape}; {waits}; wave {wave_of[i]}"
            )
        lines.append(f"peak memory of temporaries: {program.workspace_bytes} bytes")
        return "\n".join(lines)
