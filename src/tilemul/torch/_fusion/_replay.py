"""Traces one call of a module, and makes the function that replays it."""

from __future__ import annotations

import contextvars
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from tilemul import _native
from tilemul._ops._calls import CACHE
from tilemul.torch._fusion import (
    _caches,
    _convolution_steps,
    _graph,
    _module_rules,
    _objects,
    _schedule,
    _script,
    _steps,
    _wrapping,
)
from tilemul.torch._fusion._builtins import RULES, query
from tilemul.torch._fusion._functions import Escape
from tilemul.torch._fusion._graph import Graph, Product
from tilemul.torch._fusion._guards import NativeGuards
from tilemul.torch._fusion._lowering import Lowering
from tilemul.torch._fusion._objects import Traced, Tracer, wrap
from tilemul.torch._fusion._operators import is_from_signal_handler
from tilemul.torch._fusion._script import Refusal, Script, refuse
from tilemul.torch._fusion._tensors import TracedTensor, static_guard
from tilemul.torch._fusion._values import expression_of

# Without a product, a program must save so many operators, and so many for each that it leaves.
_LEAST_NODES, _NODES_PER_OPERATOR = 3, 3
_STEPS_OF_A_BLOCK = 3000


class Replay(NamedTuple):
    run: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]  # or returns MISS or EAGER
    refusal: str | None = None  # why it never does more than return EAGER
    programs: int = 0
    operators: tuple[str, ...] = ()  # that it leaves to PyTorch
    outline: int = 0  # a hash of its source, without the numbers
    cost: float = 1  # of tracing it, in traces of an ordinary block


def _mutable_parts(value: Any) -> Iterator[int]:
    if type(value) in (list, dict):
        yield id(value)
    if type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _mutable_parts(item)


class _Trace:
    def __init__(self, extends_caches: bool) -> None:
        self.script, self.graph = Script(), Graph(extends_caches)
        self.tracer = Tracer(_wrapping.wrap_any, _wrapping.call_any, RULES)

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replay:
        _script.CURRENT.set(self.script)
        _graph.CURRENT.set(self.graph)
        _objects.CURRENT.set(self.tracer)
        try:
            return self._replay_of(self._result(module, args, kwargs))
        except Refusal:
            return self._refusal(str(self.script.refusal))
        except (Exception, Escape) as caught:
            error = caught.args[0] if isinstance(caught, Escape) else caught
            if is_from_signal_handler(error):
                raise error from None
            return self._refusal(self.script.refusal or f"it raises {type(error).__name__}")
        finally:  # proxies form cycles, which would keep the call's tensors alive
            for traced in self.tracer.known.values():
                if isinstance(traced, TracedTensor) and (buffer := traced.buffer_if_looked_at()):
                    buffer.example = None
                vars(traced).clear()
            for buffer in self.graph.given:
                buffer.example = None

    def _result(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        query(torch.is_grad_enabled)
        self.script.require(f"tuple(kwargs) == {tuple(kwargs)!r}")
        named = {name: wrap(value, f"kwargs[{name!r}]") for name, value in kwargs.items()}
        result = _module_rules.call_module(wrap(module, "module"), *wrap(args, "args"), **named)
        for check in self.tracer.final_checks:
            check()
        if self.script.refusal:
            refuse(self.script.refusal)
        if not _caches.are_all_replaced(result):
            refuse("it keeps a tensor as well as a longer copy of it")
        parts = [*_mutable_parts((result, *[values for _, values in self.tracer.changes]))]
        if len(parts) > len(set(parts)):
            refuse("it keeps a list or a dictionary in two places")
        return result

    def _replay_of(self, result: Any) -> Replay:
        def name_of(traced: Traced) -> str:
            if not isinstance(traced, TracedTensor):
                return traced.name
            return traced.variable()

        self.graph.end_program()
        ending = [
            line.format(*[expression_of(value, name_of) for value in values])
            for line, values in (*self.tracer.changes, ("return {}", (result,)))
        ]
        _wrapping.require_distinct()
        nodes = _schedule.with_post_ops(_schedule.live(self.graph.nodes))
        nodes = _convolution_steps.with_post_ops(nodes)
        _convolution_steps.choose_layouts(nodes)
        operators = tuple(self.graph.operators)
        has_product = any(isinstance(node, Product) for node in nodes)
        if not has_product and len(nodes) < max(_LEAST_NODES, _NODES_PER_OPERATOR * len(operators)):
            refuse("there is too little in it to fuse")

        levels, committed = self.script.levels, self.script.committed_level
        unchecked, count = dict.fromkeys(self.graph.given), 0
        for level in sorted({node.level for node in nodes}):
            steps = _schedule.steps_of([node for node in nodes if node.level == level])
            later = {view.buffer for x in nodes if x.level > level for view in x.inputs()}
            program = Lowering(steps, later, self.script)
            levels[level] += program.lines(self.script, committed is None or level < committed)
            if committed is None:
                unchecked = {x: None for x in unchecked if x not in program.inputs}
            count += 1
        self._guard(unchecked)
        run = self._compile(
            levels[: committed or len(levels)], levels[committed or len(levels) :], ending
        )
        return Replay(run, None, count, operators)

    def _guard(self, buffers: Any) -> None:
        """Those that no program checks while the module's own code can still take over."""
        for buffer in buffers:
            if buffer.is_static:
                self.script.require(static_guard(buffer))

    def _refusal(self, reason: str) -> Replay:
        """It has the guards up to that point, so that other calls are traced again."""
        self.script.committed_level = None
        self._guard(self.graph.given)
        return Replay(self._compile(self.script.levels[:1], [], ["return EAGER"]), reason)

    def _compile(
        self, tentative: list[list[str]], committed: list[list[str]], ending: list[str]
    ) -> Any:
        def guarded(levels: list[list[str]], outcome: str) -> list[str]:
            # Only a signal's handler, or the planner, adds a frame to the traceback.
            handler = [
                "except Exception as error:",
                " if error.__traceback__.tb_next and is_from_signal_handler(error): raise",
                f" return {outcome}",
            ]
            return ["try:", " pass", *[f" {line}" for level in levels for line in level], *handler]

        guards = NativeGuards(self.script)
        lines = [*guarded([guards.lines], "MISS"), *guarded(tentative[1:], "EAGER")]
        lines += [line for level in committed for line in level] + ending
        lines = guarded([guards.opening(lines)], "MISS") + lines
        return self.script.compile("module, args, kwargs", lines, **_NAMES)


_NAMES = {
    "MISS": _steps.MISS,
    "EAGER": _steps.EAGER,
    "Sized": _steps.Sized,
    "Tensor": torch.Tensor,
    "sizes_of": _native.sizes_of,
    "on_plain_tensors": CACHE.plain_tensors,
    "on_tensors": CACHE.tensors,
    "alias": _caches.alias,
    "extended": _caches.extended,
    "is_from_signal_handler": is_from_signal_handler,
}


def trace(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Replay:
    """It changes nothing that the module or its caller could see."""
    for extends_caches in True, False:
        attempt = _Trace(extends_caches)
        replay = contextvars.copy_context().run(attempt.run, module, args, kwargs)
        if not (replay.refusal and attempt.graph.extended):
            break
    outline = hash(re.sub(r"\d+", "", str(attempt.script.levels)))
    return replay._replace(outline=outline, cost=max(attempt.tracer.steps / _STEPS_OF_A_BLOCK, 1))
