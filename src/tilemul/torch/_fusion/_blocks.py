"""Which modules are fused, and the way from a module's call to its replay."""

from __future__ import annotations

import collections
import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tilemul import _native
from tilemul.torch._autocast import is_autocasting
from tilemul.torch._dispatch import is_compiling
from tilemul.torch._fusion._replay import Replay, trace
from tilemul.torch._fusion._steps import EAGER, MISS
from tilemul.torch._layers._block_sparse import BlockSparseLinear
from tilemul.torch._layers._dense import Accelerated, base_of

# `nn.Module.__call__` calls the first in place of `forward` and the hooks, if it is set.
_ENTRY, _MARK = "_compiled_call_impl", "_tilemul_fusion"
_UNSCRIPTED = "__jit_ignored_attributes__"  # TorchScript fails on the annotation of the entry

_RECENT_REPLAYS = 4  # that a module tries before those of its whole family
_LEAST_REPLAYS = 24  # that a family keeps; and one more for each of its modules
# Tracing as many as that puts a family in debt, and it then waits so many calls for each trace.
_CALLS_PER_TRACE = 500
# A trace that differs from the module's earlier one only in numbers promises many more, as when the
# code loops over the length. So many of those use up the allowance.
_MOST_SPECIALIZATIONS = 3
_CALLS_AFTER_MISS = 16  # for which a module that could not trace does not search either


class Family:
    """The modules of one class in a model, which share their replays."""

    def __init__(self) -> None:
        self.replays: tuple[Replay, ...] = ()  # the latest first
        self.allowance = _LEAST_REPLAYS
        self.calls = 0  # since `debt` was last reduced
        self._debt = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()  # for `_fusion_mark` to fill

    def may_trace(self) -> bool:
        self._debt, self.calls = max(self._debt - self.calls / _CALLS_PER_TRACE, 0), 0
        return self._debt + 1 <= self.allowance

    def add(self, replay: Replay, earlier: tuple[Replay, ...]) -> None:
        specializes = any(replay.outline == each.outline for each in earlier)
        self._debt += max(replay.cost, specializes * self.allowance / _MOST_SPECIALIZATIONS)
        self.replays = (replay, *self.replays)[: self.allowance]


class Entry:
    """What a fused module calls. Threads may race here: any replay is right for any call."""

    def __init__(self, module: nn.Module, family: Family) -> None:
        self.module, self.family = weakref.ref(module), family
        self.recent: tuple[Replay, ...] = ()  # the latest first
        self.latest: Replay | None = None  # of a call that needed no gradient
        self.is_throttled = False
        self._rest = 0
        self._trained: Callable[[], nn.Module | None] = lambda: None  # one of its layers
        family.allowance += 1

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if is_compiling():
            return module._call_impl(*args, **kwargs)
        # A replica, such as `nn.DataParallel` makes, has the entry of its original.
        caller = sys._getframe(1).f_locals.get("self")
        if caller is not module and isinstance(caller, nn.Module) and entry_of(caller) is self:
            module = caller
        result = EAGER
        if not (self._trains(args) or _native.is_watched() or is_autocasting()):
            self.family.calls += 1
            result = self.recent[0].run(module, args, kwargs) if self.recent else MISS
            if result is MISS:
                result = self._search(module, args, kwargs)
        return module._call_impl(*args, **kwargs) if result is EAGER else result

    def _trains(self, args: tuple[Any, ...]) -> bool:
        """A quick way out for most such calls. A replay's guards find the others."""
        if not torch.is_grad_enabled():
            return False
        if args and isinstance(args[0], Tensor) and args[0].requires_grad:
            return True
        return (layer := self._trained()) is not None and _has_trained_parameter(layer)

    def _search(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._rest > 0:
            self._rest -= 1
            return EAGER
        recent = self.recent
        for replay in self._candidates(module, args, kwargs):
            if (result := replay.run(module, args, kwargs)) is not MISS:
                self.recent = (replay, *[x for x in recent if x is not replay])[:_RECENT_REPLAYS]
                self.is_throttled = False
                if not (replay.refusal and torch.is_grad_enabled()):
                    self.latest = replay
                elif trained := [x for x in module.modules() if _has_trained_parameter(x)]:
                    self._trained = weakref.ref(trained[0])
                return result
        self._rest, self.is_throttled = _CALLS_AFTER_MISS, True
        return EAGER

    def _candidates(self, module: nn.Module, args: Any, kwargs: Any) -> Iterator[Replay]:
        recent, family = self.recent, self.family
        yield from recent[1:]
        yield from (x for x in family.replays if not any(x is each for each in recent))
        if not _native.is_diverted() and family.may_trace():  # programs do not run on Triton
            family.add(replay := trace(module, args, kwargs), recent)
            yield replay


def _has_trained_parameter(layer: nn.Module) -> bool:
    return any(x is not None and x.requires_grad for x in layer._parameters.values())


class Mark:
    """PyTorch leaves the entry out of a module's copies and pickles. This puts a new one in."""

    def __init__(self, module: nn.Module, family: Family) -> None:
        vars(module)[_ENTRY] = self.entry = Entry(module, family)
        vars(module).setdefault(_UNSCRIPTED, [*getattr(type(module), _UNSCRIPTED, ()), _ENTRY])

    def __reduce__(self) -> tuple[Any, ...]:
        return _fusion_mark, (self.entry.module(), self.entry.family)


def _fusion_mark(module: nn.Module | None, family: list[Family]) -> Mark | None:
    """The copies of one family's modules all get the same list, which is empty at first."""
    family += [] if family else [Family()]
    return None if module is None else Mark(module, family[0])


_fusion_mark.__module__ = "tilemul.torch"  # pickles name it


def entry_of(module: nn.Module) -> Entry | None:
    entry = vars(module).get(_ENTRY)
    return entry if isinstance(entry, Entry) else None


def _has_code_to_fuse(module: nn.Module) -> bool:
    kind: Any = type(module)
    if kind.__reduce__ is not object.__reduce__ or kind.__reduce_ex__ is not object.__reduce_ex__:
        return False  # it may pickle its attributes before itself, which a `Mark` cannot take
    if isinstance(module, (torch.jit.ScriptModule, BlockSparseLinear, nn.Embedding, Accelerated)):
        return False
    is_one_operator = kind.__module__.startswith("torch.nn.") and not module._modules
    return not (kind.forward is nn.Module.forward or is_one_operator or base_of(module))


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that have parts, and of whose class a list has several."""
    blocks: list[nn.Module] = []
    is_list = isinstance(model, (nn.ModuleList, nn.Sequential, nn.ModuleDict))
    alike = [x for x in model.children() if is_list and x._modules and _has_code_to_fuse(x)]
    counts = collections.Counter(map(type, alike))
    for child in model.children():
        blocks += [child] if child in alike and counts[type(child)] > 1 else repeated_blocks(child)
    return blocks


def fuse(model: nn.Module, left_out: set[nn.Module]) -> None:
    """Every module with code of its own gets an entry, so that the parts of one that is refused are
    still fused. Not so one that has a layer which is `left_out`, or that has repeated blocks, since
    those can share one trace."""
    excluding = left_out.union(repeated_blocks(model))
    families: dict[type, Family] = collections.defaultdict(Family)
    for module in model.modules():
        _, *parts = module.modules()
        is_free = vars(module).get(_ENTRY) is None  # or its owner has compiled it
        if is_free and _has_code_to_fuse(module) and excluding.isdisjoint(parts):
            vars(module)[_MARK] = Mark(module, families[type(module)])


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(_MARK, None)
        if _ENTRY in vars(module).get(_UNSCRIPTED, ()):
            del vars(module)[_UNSCRIPTED]
        if entry_of(module):
            del vars(module)[_ENTRY]


@contextlib.contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """Meanwhile each module runs its own code, even if it is fused or compiled."""
    entries = {x: vars(x).pop(_ENTRY) for x in model.modules() if _ENTRY in vars(x)}
    try:
        yield
    finally:
        for module, entry in entries.items():
            vars(module)[_ENTRY] = entry
