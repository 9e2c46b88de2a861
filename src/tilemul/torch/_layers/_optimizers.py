"""Keeps optimizers true to a parameter whose shape or blocks change."""

from __future__ import annotations

import gc
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

# Takes a tensor of an optimizer's state, and the value for new elements. Returns the tensor that
# fits the changed parameter, or None if there is none.
Change = Callable[[Tensor, float], Tensor | None]


def instances_of(*wanted: type) -> list[Any]:
    """A parameter does not know who holds it, so this asks the garbage collector."""
    # Frozen objects are not listed. Freezing again would take in newer ones too, and leak them.
    gc.unfreeze()
    objects = gc.get_objects()
    types = list(map(type, objects))
    kinds = {each for each in set(types) for kind in wanted if type.__subclasscheck__(kind, each)}
    return list(itertools.compress(objects, map(kinds.__contains__, types)))


def live_optimizers(among: Iterable[Any] | None = None) -> list[Optimizer]:
    """Without those that only wrap another's state, which would then be changed twice."""
    among = instances_of(Optimizer) if among is None else among
    optimizers = [x for x in among if isinstance(x, Optimizer)]
    found = {id(vars(x)["state"]): x for x in optimizers if "state" in vars(x)}
    return list(found.values())


def with_state_for(module: nn.Module, *names: str) -> list[Optimizer]:
    """At least all optimizers that have state for one of these parameters of the module.

    The search takes some hundredths of a second. Such an optimizer refers to a parameter twice, so
    the search is skipped if no parameter has two references beside its module's.
    """
    named, probe = module._parameters, {"": object()}
    counts = [sys.getrefcount(named[name]) for name in names if named.get(name) is not None]
    return live_optimizers() if max(counts, default=0) >= sys.getrefcount(probe[""]) + 2 else []


def _groups_with(
    optimizers: Iterable[Optimizer], parameter: Tensor
) -> Iterator[tuple[Optimizer, dict[str, Any]]]:
    for optimizer in optimizers:
        for group in getattr(optimizer, "param_groups", ()):
            if id(parameter) in map(id, group["params"]):
                yield optimizer, group


@torch.inference_mode(False)
def change_state(optimizers: Iterable[Optimizer], parameter: Tensor, change: Change) -> None:
    """If `change` gives None for one tensor, all of the parameter's state starts again."""
    for optimizer, group in _groups_with(optimizers, parameter):
        if parameter not in optimizer.state:
            continue
        state = dict(optimizer.state.pop(parameter))  # a state dict shares the old one
        # Rprop multiplies its step sizes, so one that started at zero would stay there.
        changed = {
            key: change(entry, float(group["lr"]) if key == "step_size" else 0)
            for key, entry in state.items()
            if isinstance(entry, Tensor) and entry.ndim
        }
        if all(entry is not None for entry in changed.values()):
            optimizer.state[parameter] = state | changed


def train_beside(optimizers: Iterable[Optimizer], new: Tensor, *known: Tensor | None) -> None:
    """Adds `new` to each parameter group that has `known[0]`. It goes after the last of `known`,
    as in `parameters()`, whose order a checkpoint relies on."""
    assert known[0] is not None
    for _, group in _groups_with(optimizers, known[0]):
        last = max(i for i, each in enumerate(group["params"]) if id(each) in map(id, known))
        group["params"].insert(last + 1, new)
        if "param_names" in group:
            group["param_names"].insert(last + 1, f"{group['param_names'][last]}+")
