"""What a trace computes natively: row-wise formulas and products, in the order of the code."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from tilemul.torch._fusion._script import script
from tilemul.torch._fusion._sizes import Extent, same, source, tuple_source
from tilemul.torch._fusion._views import Buffer, Extents, View, dense_strides, need

FLOATS = torch.float32, torch.bfloat16, torch.float16
LOADED = *FLOATS, torch.bool, torch.int64, torch.int32

_ROUNDING = {torch.bfloat16: "round_bfloat16", torch.float16: "round_float16"}
_LONGEST_ROW, _MOST_AXES = 65536, 8


@dataclasses.dataclass(eq=False, frozen=True)
class Term:
    """One instruction of the row-wise operation: so many float32 numbers for each row."""

    name: str
    length: Extent
    operands: tuple[Term, ...] = ()
    views: tuple[View, ...] = ()  # that it loads
    value: Any = 0.0

    def __add__(self, other: Any) -> Term:
        return term("add", self, other)

    def __sub__(self, other: Any) -> Term:
        return term("subtract", self, other)

    def __mul__(self, other: Any) -> Term:
        return term("multiply", self, other)

    def __truediv__(self, other: Any) -> Term:
        return term("divide", self, other)

    def reduced(self, name: str) -> Term:
        return Term(name, 1, (self,))

    def mean(self) -> Term:
        return self.reduced("sum") / self.length

    def rounded(self, dtype: torch.dtype) -> Term:
        """To a half type, as each of PyTorch's operators rounds its result."""
        is_exact = self.name == "load" and self.views[0].dtype in (dtype, torch.bool)
        return term(_ROUNDING[dtype], self) if dtype in _ROUNDING and not is_exact else self

    def unrounded(self, dtype: torch.dtype) -> Term:
        """Without the rounding that a store of this type does anyway."""
        return self.operands[0] if self.name == _ROUNDING.get(dtype) else self

    def loads(self, seen: set[Term]) -> Iterator[Term]:
        if self not in seen:
            seen.add(self)
            if self.views:
                yield self
            for operand in self.operands:
                yield from operand.loads(seen)


def constant(value: Any) -> Term:
    return Term("constant", 1, value=value)


def term(name: str, *operands: Any) -> Term:
    """An elementwise one. Numbers become constants."""
    terms = tuple(x if isinstance(x, Term) else constant(x) for x in operands)
    return Term(name, next((x.length for x in terms if not same(x.length, 1)), 1), terms)


def load(view: View) -> Term:
    """Its last axis is the row."""
    need(view.dtype in LOADED)
    return Term("load", view.shape[-1], views=(view,))


@dataclasses.dataclass(eq=False)
class Rows:
    out: View
    formula: Term
    level: int = 0
    by_channel: tuple[View, View] | None = None  # a scale and a shift, if it only applies those

    def inputs(self) -> list[View]:
        return [view for each in self.formula.loads(set()) for view in each.views]


@dataclasses.dataclass(eq=False)
class Product:
    out: View
    kind: str  # the name of its function in `_steps`
    operands: list[View]
    options: dict[str, Any]
    is_layer: bool = False  # whether it can have an activation, and share its first operand
    level: int = 0

    def inputs(self) -> list[View]:
        return self.operands


Node = Rows | Product


@dataclasses.dataclass
class Graph:
    extends_caches: bool
    nodes: list[Node] = dataclasses.field(default_factory=list)
    level: int = 1  # of the script, at whose end the next node will run
    operators: list[str] = dataclasses.field(default_factory=list)  # that PyTorch runs
    given: list[Buffer] = dataclasses.field(default_factory=list)  # those that have examples
    passed: list[Any] = dataclasses.field(default_factory=list)  # the tensors that those get
    # For each cache that grows in place: its tensor as the code found it, and the longer buffer.
    extended: list[tuple[Any, Buffer]] = dataclasses.field(default_factory=list)

    def new(self, shape: Extents, dtype: torch.dtype, order: Sequence[int] | None = None) -> View:
        """A temporary."""
        need(dtype in (*FLOATS, torch.bool))
        buffer = Buffer(dtype, level=self.level)
        strides = dense_strides(shape, range(len(shape)) if order is None else order)
        buffer.layout = View(buffer, shape, strides)
        return buffer.layout

    def add(self, node: Node) -> View:
        for view in node.out, *node.inputs():
            need(view.rank <= _MOST_AXES and all(size > 0 for size in view.shape))
        if isinstance(node, Rows):
            need(all(view.shape[-1] <= _LONGEST_ROW for view in (node.out, *node.inputs())))
            length = node.out.shape[-1]
            if not same(node.formula.length, length):  # a later node may sum it
                node.formula = Term("multiply", length, (node.formula, constant(1.0)))
        node.level = self.level
        self.nodes.append(node)
        return node.out

    def is_pending(self, buffer: Buffer) -> bool:
        return any(node.out.buffer is buffer for node in self.nodes if node.level == self.level)

    def end_program(self) -> None:
        """What follows in the script can read all that the nodes so far compute."""
        self.level += 1
        script().levels.append([])

    def variable_for(self, view: View) -> str:
        """A tensor of the replay, another for each call. A temporary becomes an output."""
        buffer = view.buffer
        if buffer.variable is None:
            buffer.variable = script().new_variable()
            buffer.original = buffer.original if view is buffer.layout else None
            buffer.layout = view if view.covers_buffer() else buffer.layout
        if not buffer.is_claimed and view.key() == buffer.layout.key():
            buffer.is_claimed = True
            return buffer.variable
        sizes = f"{tuple_source(view.shape)}, {tuple_source(view.strides)}"
        if any(buffer is each for _, each in self.extended):
            expression = f"alias({buffer.variable}, {sizes}, {source(view.offset)})"
        else:
            offset = f"{buffer.variable}.storage_offset() + {source(view.offset)}"
            expression = f"{buffer.variable}.as_strided({sizes}, {offset})"
        return script().assign(expression, self.level)


CURRENT: ContextVar[Graph] = ContextVar("graph")
graph = CURRENT.get


def rows_along(view: View, axis: int) -> View:
    """With that axis as the last. A single number makes a row of one."""
    return view.with_last(axis) if view.rank else view.unsqueezed(0)


def copy_into(out: View, original: View, axis: int = -1) -> None:
    """`axis` is that of the rows."""
    axis = out.rank - 1 if axis < 0 else axis
    graph().add(Rows(rows_along(out, axis), load(rows_along(original, axis)).rounded(out.dtype)))


def copied(view: View, order: Sequence[int] | None = None) -> View:
    out = graph().new(view.shape, view.dtype, order)
    copy_into(out, view, row_axis(out))
    out.buffer.original = view
    return out


def row_axis(out: View) -> int:
    """The last, unless another is the innermost."""
    is_innermost = [
        same(x, 1) and not same(n, 1) for n, x in zip(out.shape, out.strides, strict=True)
    ]
    return is_innermost.index(True) if True in is_innermost else out.rank - 1
