"""Which modules are fused, and the way from a module's call to its replay."""

from __future__ import annotations

import collections
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tilemul import _native
from tilemul.torch._autocast import is_autocasting
from tilemul.torch._dispatch import is_compiling
from tilemul.torch._fusion._replay import Replay, trace
from tilemul.torch._fusion._steps import EAGER, MISS
from tilemul.torch._layers._block_sparse import BlockSparseLinear
from tilemul.torch._layers._dense import base_of

# `nn.Module.__call__` calls this attribute in place of `forward` and the hooks, if it is set.
_ENTRY, _MARK = "_compiled_call_impl", "_tilemul_fusion"

_RECENT_REPLAYS = 4  # that a module tries before those of its whole family
# A family keeps so many replays, and one more for each module. It may trace twice as often at first,
# and from then on once in so many calls. So code that specializes without end costs little.
_LEAST_REPLAYS, _CALLS_PER_TRACE = 16, 500
_CALLS_AFTER_MISS = 16  # for which a module that could not trace does not search either


class Family:
    """The modules of one class in a model, which share their replays."""

    def __init__(self) -> None:
        self.replays: tuple[Replay, ...] = ()
        self.size = 0
        self.calls = 0
        self.traces = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _fusion_family, ()

    def may_trace(self) -> bool:
        allowance = 2 * (_LEAST_REPLAYS + self.size)
        self.traces = max(self.traces, self.calls // _CALLS_PER_TRACE)  # unused ones do not pile up
        return self.traces < allowance + self.calls // _CALLS_PER_TRACE

    def add(self, replay: Replay) -> None:
        self.traces += 1
        self.replays = (replay, *self.replays)[: _LEAST_REPLAYS + self.size]


class Entry:
    """It holds no module: a shallow copy or a replica of one has the same entry."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.recent: tuple[Replay, ...] = ()  # the latest first
        self.latest: Replay | None = None
        self._rest = 0
        family.size += 1

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = sys._getframe(1).f_locals["self"]
        if is_compiling() or _native.is_watched() or is_autocasting():
            return module._call_impl(*args, **kwargs)
        trains = (
            torch.is_grad_enabled() and args and type(args[0]) is Tensor and args[0].requires_grad
        )
        result = EAGER if trains else self._replayed(module, args, kwargs)
        return module._call_impl(*args, **kwargs) if result is EAGER else result

    def _replayed(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.family.calls += 1
        recent = self.recent
        if recent and (result := recent[0].run(module, args, kwargs)) is not MISS:
            return result
        if self._rest > 0:
            self._rest -= 1
            return EAGER
        for replay in self._others(module, args, kwargs, recent):
            if (result := replay.run(module, args, kwargs)) is not MISS:
                self.recent = (replay, *[x for x in recent if x is not replay])[:_RECENT_REPLAYS]
                return result
        self._rest = _CALLS_AFTER_MISS
        return EAGER

    def _others(
        self, module: nn.Module, args: Any, kwargs: Any, recent: tuple[Replay, ...]
    ) -> Iterator[Replay]:
        yield from recent[1:]
        yield from (x for x in self.family.replays if not any(x is each for each in recent))
        if self.family.may_trace():
            self.family.add(replay := trace(module, args, kwargs))
            yield replay


class Mark:
    """PyTorch leaves the entry out of a module's copies and pickles. This puts a new one in."""

    def __init__(self, module: nn.Module, family: Family) -> None:
        self.module, self.entry = weakref.ref(module), Entry(family)
        vars(module)[_ENTRY] = self.entry

    def __reduce__(self) -> tuple[Any, ...]:
        return _fusion_mark, (self.module(), self.entry.family)


def _fusion_family() -> Family:
    return Family()


def _fusion_mark(module: nn.Module | None, family: Family) -> Mark | None:
    return None if module is None else Mark(module, family)


_fusion_family.__module__ = _fusion_mark.__module__ = "tilemul.torch"  # pickles name them


def entry_of(module: nn.Module) -> Entry | None:
    entry = vars(module).get(_ENTRY)
    return entry if isinstance(entry, Entry) else None


def _has_code_to_fuse(module: nn.Module) -> bool:
    kind = type(module)
    if kind.forward is nn.Module.forward or isinstance(
        module, (torch.jit.ScriptModule, BlockSparseLinear)
    ):
        return False
    is_single_operator = kind.__module__.startswith("torch.nn.") and not module._modules
    return not (is_single_operator or isinstance(module, nn.Embedding) or base_of(module))


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules of which a list has several of one class, each with layers of its own."""
    blocks: list[nn.Module] = []
    children = [*model.children()]
    is_list = isinstance(model, (nn.ModuleList, nn.Sequential, nn.ModuleDict))
    counts = collections.Counter(type(x) for x in children if x._modules and _has_code_to_fuse(x))
    for child in children:
        is_repeated = is_list and counts[type(child)] > 1 and child._modules
        blocks += [child] if is_repeated else repeated_blocks(child)
    return blocks


def fuse(model: nn.Module, left_out: set[nn.Module]) -> None:
    """Every module with code of its own gets an entry, so that where one is refused, its parts are
    fused. But not one that has repeated blocks, since these can share a trace; nor one that has a
    layer which is `left_out`."""
    blocks = set(repeated_blocks(model))
    families: dict[type, Family] = collections.defaultdict(Family)
    for module in model.modules():
        inside = [*module.modules()][1:]
        is_free = vars(module).get(_ENTRY) is None
        if (
            is_free
            and _has_code_to_fuse(module)
            and blocks.isdisjoint(inside)
            and left_out.isdisjoint(inside)
        ):
            vars(module)[_MARK] = Mark(module, families[type(module)])


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_MARK, None)
        if entry_of(module):
            del vars(module)[_ENTRY]
