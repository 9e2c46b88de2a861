"""Gives a program's convolutions their post-ops, and the temporaries between them their layouts."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from tilemul._rules._convolution import axes_of_format
from tilemul._rules._labels import ACTIVATIONS
from tilemul.torch._backends.cpu import numpy_dtype
from tilemul.torch._fusion import _steps
from tilemul.torch._fusion._graph import Node, Product, Rows, Term, graph, load
from tilemul.torch._fusion._sizes import all_same, hint, same
from tilemul.torch._fusion._views import Buffer, View, dense_strides

_LEAST_GAIN = 0.99  # of another layout's estimated time


def _loaded(formula: Term) -> View | None:
    return formula.views[0] if formula.name == "load" else None


def _has_bound(formula: Term, name: str, bound: float) -> bool:
    if formula.name != name:
        return False
    other = formula.operands[1]
    other = other.operands[0] if other.name.startswith("round_") else other
    return other.name == "constant" and type(other.value) is float and other.value == bound


def _activation(formula: Term) -> tuple[str, View | None]:
    """Its name and its input, which is None unless the formula is an activation of a tensor."""
    if _has_bound(formula, "minimum", 6) and _has_bound(formula.operands[0], "maximum", 0):
        return "relu6", _loaded(formula.operands[0].operands[0])
    return formula.name, _loaded(formula.operands[0]) if formula.name in ACTIVATIONS else None


def _lies_as(view: View | None, out: View) -> bool:
    return view is not None and view.dtype is out.dtype and view.key()[2:] == out.key()[2:]


def _absorb(layer: Product, node: Rows, before: list[Node]) -> bool:
    """Makes the node a post-op of the layer, whose result it alone reads. They come in the order
    of scale, bias, residual and activation. A node that they need is added to `before`."""
    sums, options, formula = layer.out, layer.options, node.formula.unrounded(node.out.dtype)
    (own,) = [view for view in node.inputs() if view.buffer is sums.buffer]
    is_whole = own.covers_buffer() and node.out.covers_buffer() and _lies_as(own, node.out)
    if not is_whole or options["activation"]:
        return False
    name, activated = _activation(formula)
    if activated is own:
        options["activation"] = name
    elif options.get("has_residual"):
        return False
    elif node.by_channel:
        result = node.out.buffer.layout
        if options.get("has_scale") or result.key()[1:] != sums.key()[1:]:
            return False
        scale, shift = node.by_channel
        for bias in layer.operands[2:]:
            terms = load(bias) * load(scale) + load(shift)
            shift = graph().new(scale.shape, torch.float32)
            before.append(Rows(shift, terms, level=node.level))
        layer.operands[2:], options["has_scale"] = [scale, shift], True
    elif formula.name == "add" and own in (terms_of_sum := [*map(_loaded, formula.operands)]):
        other = terms_of_sum[terms_of_sum[0] is own]
        if other is None or not _lies_as(other, node.out):
            return False
        layer.operands.append(other.like(sums.shape, sums.strides))
        options["has_residual"] = True
    else:
        return False
    layer.out = node.out.like(sums.shape, sums.strides)
    return True


def with_post_ops(nodes: Sequence[Node]) -> list[Node]:
    """A convolution moves down to the last node that it absorbs, where all its inputs exist."""
    readers = collections.Counter(view.buffer for node in nodes for view in node.inputs())
    layers: dict[Buffer, Product] = {}  # by their results, if one node reads those and no tensor
    kept: list[Node] = []

    def absorber_of(node: Node) -> Product | None:
        for view in node.inputs():
            layer = layers.get(view.buffer)
            if (
                layer
                and layer.level == node.level
                and isinstance(node, Rows)
                and _absorb(layer, node, kept)
            ):
                return layer
        return None

    for node in nodes:
        if layer := absorber_of(node):
            kept.remove(layer)
        kept.append(last := layer or node)
        is_private = readers[last.out.buffer] == 1 and last.out.buffer.variable is None
        if isinstance(last, Product) and last.kind == "convolution" and is_private:
            layers[last.out.buffer] = last
    return kept


def _traced_geometry(view: View) -> tuple[Any, ...]:
    strides = tuple(hint(stride) * view.dtype.itemsize for stride in view.strides)
    return tuple(map(hint, view.shape)), strides, numpy_dtype(view.dtype)


@functools.lru_cache(maxsize=1024)
def _cycles(kind: str, options: tuple[Any, ...], *arrays: tuple[Any, ...]) -> float:
    return float(getattr(_steps, kind)(*arrays, **dict(options)).cycles)


def _free_temporaries(nodes: Sequence[Node]) -> dict[Buffer, list[Product]]:
    """Those of one program that only windows read and write, whole, and no residual must match."""
    users: dict[Buffer, list[Product]] = collections.defaultdict(list)
    fixed: set[Buffer] = set()
    for node in nodes:
        views = [node.out, *node.inputs()]
        if isinstance(node, Product) and node.kind in ("convolution", "pooling"):
            for view in views[bool(node.options.get("has_residual")) : 2]:
                layout = view.buffer.layout
                if all_same(view.shape, layout.shape) and view.key() == layout.key():
                    users[view.buffer].append(node)
                    views.remove(view)
        fixed.update(view.buffer for view in views)
    return {
        buffer: products
        for buffer, products in users.items()
        if not (buffer in fixed or buffer.variable or products[0].level != products[-1].level)
    }


def _swap_format(buffer: Buffer, users: Sequence[Product]) -> None:
    shape = buffer.layout.shape
    axes = axes_of_format(len(shape), not same(buffer.layout.strides[1], 1))
    buffer.layout = View(buffer, shape, dense_strides(shape, axes))
    for node in users:
        if node.out.buffer is buffer:
            node.out = buffer.layout
        else:
            node.operands[0] = buffer.layout


def choose_layouts(nodes: Sequence[Node]) -> None:
    """Gives a temporary the other memory format if the planner expects that to be faster, for the
    traced sizes. Two neighbours may gain only together."""
    free = _free_temporaries(nodes)

    def cost(buffers: Sequence[Buffer]) -> float:
        users = dict.fromkeys(node for buffer in buffers for node in free[buffer])
        return sum(
            _cycles(x.kind, (*x.options.items(),), *map(_traced_geometry, (x.out, *x.operands)))
            for x in users
        )

    pairs = [(a, b) for a, b in itertools.pairwise(free) if not set(free[a]).isdisjoint(free[b])]
    for buffers in *pairs, *zip(free):
        before = cost(buffers)
        for buffer in buffers:
            _swap_format(buffer, free[buffer])
        if cost(buffers) > _LEAST_GAIN * before:
            for buffer in buffers:
                _swap_format(buffer, free[buffer])
