"""Turns one program's steps into a recipe, and into the lines of the replay that run it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from tilemul import _native
from tilemul._rules._geometry import Geometry
from tilemul.torch._backends.cpu import numpy_dtype
from tilemul.torch._fusion import _steps
from tilemul.torch._fusion._graph import Product, Rows, Term
from tilemul.torch._fusion._schedule import Step
from tilemul.torch._fusion._script import Script
from tilemul.torch._fusion._sizes import Extent, Size, source, symbols_in
from tilemul.torch._fusion._views import Buffer, View


def _in_bytes(view: View) -> tuple[Extent, ...]:
    return tuple(stride * view.dtype.itemsize for stride in view.strides)


def _geometry(view: View) -> tuple[Any, ...]:
    return view.shape, _in_bytes(view), numpy_dtype(view.dtype)


def _row_array(view: View) -> tuple[Any, ...]:
    *outer, step = _in_bytes(view)
    return str(view.dtype).removeprefix("torch."), tuple(outer), step


class _Instructions:
    """Of one row-wise step. It stores only what `is_needed` outside."""

    def __init__(self, nodes: Sequence[Rows], needed: set[Buffer]) -> None:
        self.reads: list[View] = []
        self.writes: list[View] = []
        self.items: list[tuple[Any, ...]] = []
        self._numbers: dict[Any, int] = {}  # by term, or by the key of a view that is loaded
        self._at_hand: dict[Any, Term] = {}  # by the key of a view that this step computes
        for node in nodes:
            out = node.out
            if out.buffer in needed:
                value = self._number(node.formula.unrounded(out.dtype))
                self.items.append(("store", out.shape[-1], (value, len(self.writes)), 0.0))
                self.writes.append(out)
            self._at_hand[out.key()] = node.formula

    def _number(self, term: Term) -> int:
        key = term.views[0].key() if term.name == "load" else term
        if key in self._at_hand:
            return self._number(self._at_hand[key])
        if key not in self._numbers:
            arguments = [*map(self._number, term.operands)]
            arguments += range(len(self.reads), len(self.reads) + len(term.views))
            self.reads += term.views
            self.items.append((term.name, term.length, tuple(arguments), term.value))
            self._numbers[key] = len(self.items) - 1
        return self._numbers[key]


def _stored_buffers(steps: Sequence[Step]) -> set[Buffer]:
    """All but those that one row-wise step computes for itself alone."""
    stored: set[Buffer] = set()
    earlier: set[Buffer] = set()
    for step in steps:
        written = {node.out.buffer for node in step.nodes}
        read = {view.buffer for node in step.nodes for view in node.inputs()}
        stored |= {buffer for buffer in written if buffer.variable or buffer not in read}
        stored |= earlier & (read | written)
        earlier |= written
    return stored


class Lowering:
    """`later` are the buffers that the programs after this one read."""

    def __init__(self, steps: Sequence[Step], later: set[Buffer], replay: Script) -> None:
        self._script = Script()
        self._sizes: list[Size] = []
        written = {node.out.buffer: None for step in steps for node in step.nodes}
        for buffer in later.intersection(written):
            buffer.variable = buffer.variable or replay.new_variable()
        needed = _stored_buffers(steps)
        planned = [self._plan(step, needed) for step in steps]

        used = {view.buffer: None for _, reads, writes in planned for view in (*reads, *writes)}
        self.inputs = [x for x in used if x not in written or x.is_given]
        self.outputs = [x for x in used if x.variable and x not in self.inputs]
        temporaries = [x for x in used if not x.variable]
        results = [_geometry(x.layout) for x in self.outputs]
        buffers: list[Buffer | None] = [*self.inputs, *self.outputs]
        if not results:  # a program that only appends to a cache still has to have one
            results.append(((0,), (1,), numpy_dtype(next(iter(used)).dtype)))
            buffers.append(None)
        buffers += temporaries
        self._numbers = {buffer: i for i, buffer in enumerate(buffers)}

        calls = [self._step(*each, step) for each, step in zip(planned, steps, strict=True)]
        room = tuple(math.prod(x.layout.shape) * x.dtype.itemsize for x in temporaries)
        arguments = [
            len(self.inputs),
            self._source(room),
            f"[{', '.join(calls)}]",
            len(results) - 1,
        ]
        geometries = f"[*map(geometry, {self._source(tuple(results))})]"
        body = f"return program({', '.join(map(str, arguments))}, {geometries})"
        self.sizes = [symbol.name for symbol in symbols_in(self._sizes)]
        make = self._script.compile(
            ", ".join(["circumstances", *self.sizes]),
            [body],
            program=_native.program,
            Step=_native.Step,
            geometry=Geometry._make,
        )
        fixed = {
            i: (x.dtype, x.layout.shape, x.layout.strides)
            for i, x in enumerate(self.inputs)
            if x.is_static
        }
        self.recipe = _steps.Recipe(make, fixed)

    def _source(self, value: Any) -> str:
        if type(value) is tuple:
            return f"({''.join(f'{self._source(item)}, ' for item in value)})"
        if type(value) is Size:
            self._sizes.append(value)
            return source(value)
        return repr(value) if type(value) in (int, float, str) else self._script.constant(value)

    def _plan(self, step: Step, needed: set[Buffer]) -> tuple[str, list[View], list[View]]:
        """An expression for its call, and the views that this reads and writes."""
        first = step.nodes[0]
        plan: Any
        if isinstance(first, Product):
            planners = [functools.partial(getattr(_steps, x.kind), **x.options) for x in step.nodes]
            plan = functools.partial(_steps.products, planners)
            sizes = [tuple(map(_geometry, (x.out, *x.operands))) for x in step.nodes]
            reads = first.operands[:1] + [view for x in step.nodes for view in x.operands[1:]]
            writes = [x.out for x in step.nodes]
        else:
            rows, plan = _Instructions(step.nodes, needed), _native.plan_rowwise
            reads, writes = rows.reads, rows.writes
            arrays = [tuple(map(_row_array, views)) for views in (reads, writes)]
            sizes = [first.out.shape[:-1], *arrays, tuple(rows.items)]
        function = self._script.constant(_steps.remembering(plan))
        return f"{function}(circumstances, {', '.join(map(self._source, sizes))})", reads, writes

    def _step(self, call: str, reads: list[View], writes: list[View], step: Step) -> str:
        inputs, (out, *others) = ([self._numbers[x.buffer] for x in xs] for xs in (reads, writes))
        offsets = self._source(tuple(x.offset * x.dtype.itemsize for x in (*reads, *writes)))
        return f"Step({call}, {inputs}, {out}, 1, 0, {offsets}, {others}, {sorted(step.after)})"

    def lines(self, replay: Script, can_fail: bool) -> list[str]:
        spec = f"Sized(({replay.constant(self.recipe)}, {', '.join(self.sizes)}))"
        operands = ", ".join(str(x.variable) for x in self.inputs)
        results = ", ".join(str(x.variable) for x in self.outputs) or "_"
        if not can_fail:
            return [f"{results} = on_tensors(None, 1, 0, {spec}, {operands})"]
        kind = "tuple" if len(self.outputs) > 1 else "Tensor"
        return [
            f"results = on_plain_tensors(None, 1, 0, {spec}, {operands})",
            f"if type(results) is not {kind}: return MISS if results is MISS else EAGER",
            f"{results} = results",
        ]
