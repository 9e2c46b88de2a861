"""Fuses the nodes of one program into few steps."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from tilemul._rules._labels import ACTIVATIONS
from tilemul.torch._fusion._graph import Node, Product, Rows
from tilemul.torch._fusion._sizes import all_same
from tilemul.torch._fusion._views import Buffer, View

_MOST_NODES = 64  # of a row-wise step, whose live values should stay in the cache


@dataclasses.dataclass(eq=False)
class Step:
    """Row-wise nodes over the same rows, layers with the same input, or one other product."""

    nodes: list[Any]
    after: set[int]  # the earlier steps whose results it reads


def live(nodes: Sequence[Node]) -> list[Node]:
    """Those on which a tensor of the replay depends, or an IndexError."""
    needed: set[Buffer] = set()
    kept = []
    for node in reversed(nodes):
        can_raise = isinstance(node, Rows) and node.formula.name == "gather"
        if can_raise or node.out.buffer.variable or node.out.buffer in needed:
            kept.append(node)
            needed.update(view.buffer for view in node.inputs())
    return kept[::-1]


def _activation_of(node: Node) -> tuple[str, View] | None:
    """Its name and its input, if the node is nothing else."""
    if not isinstance(node, Rows):
        return None
    formula = node.formula.unrounded(node.out.dtype)
    if formula.name not in ACTIVATIONS or formula.operands[0].name != "load":
        return None
    return formula.name, formula.operands[0].views[0]


def _can_write_instead(layer: Product, node: Node) -> bool:
    sums, out = layer.out, node.out
    is_alike = out.key()[1:] == sums.key()[1:] and out.dtype is sums.dtype
    is_free = sums.buffer.variable is None and not layer.options["activation"]
    return is_alike and is_free and layer.level == node.level


def with_post_ops(nodes: Sequence[Node]) -> list[Node]:
    """An activation that alone reads a layer's result becomes a post-op of that layer."""
    readers = collections.Counter(view.buffer for node in nodes for view in node.inputs())
    layers = {x.out.key(): x for x in nodes if isinstance(x, Product) and x.is_layer}
    kept = []
    for node in nodes:
        if activation := _activation_of(node):
            name, sums = activation
            layer = layers.get(sums.key())
            if layer and readers[sums.buffer] == 1 and _can_write_instead(layer, node):
                layer.out, layer.options["activation"] = node.out, name
                continue
        kept.append(node)
    return kept


def _can_join(node: Node, step: Step) -> bool:
    """If it reads nothing of any later step."""
    first, written = step.nodes[0], {each.out.buffer for each in step.nodes}
    if isinstance(node, Product):
        is_alike = isinstance(first, Product) and first.is_layer and node.is_layer
        reads_step = any(view.buffer in written for view in node.operands)
        return is_alike and not reads_step and node.operands[0].key() == first.operands[0].key()
    if not isinstance(first, Rows) or len(step.nodes) >= _MOST_NODES:
        return False
    # What the step computes can be passed on only within a row.
    at_hand = {each.out.key() for each in step.nodes}
    return all_same(node.out.shape[:-1], first.out.shape[:-1]) and all(
        view.buffer not in written or (load.name == "load" and view.key() in at_hand)
        for load in node.formula.loads(set())
        for view in load.views
    )


def steps_of(nodes: Sequence[Node]) -> list[Step]:
    """No buffer is written twice, so a node may move up to just after those that it reads."""
    steps: list[Step] = []
    writers: dict[Buffer, set[int]] = collections.defaultdict(set)
    for node in nodes:
        after = {i for view in node.inputs() for i in writers[view.buffer]}
        last = max(after, default=-1)
        later = range(len(steps) - 1, last, -1)
        candidates = [last, *later] if after else later
        place = next((i for i in candidates if _can_join(node, steps[i])), len(steps))
        if place == len(steps):
            steps.append(Step([], set()))
        steps[place].nodes.append(node)
        steps[place].after |= after - {place}
        writers[node.out.buffer].add(place)
    return steps
