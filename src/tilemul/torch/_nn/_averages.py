"""Keeps an average of a layer's weights, in a copy of it, from mixing unrelated blocks."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.hooks import RemovableHandle

from tilemul._sparse._layout import Layout
from tilemul.torch._ops._index import has_data

if TYPE_CHECKING:
    from tilemul.torch._nn._stored_blocks import StoredBlocks


@dataclass
class _Watch:
    """On a layer that was copied or loaded, and so may turn out to be an average."""

    layout: Layout
    sample: Tensor
    hook: RemovableHandle | None = None
    # The layers whose layout it has had.
    follows: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)


_watches: weakref.WeakKeyDictionary[StoredBlocks, _Watch] = weakref.WeakKeyDictionary()


def _sample(layer: StoredBlocks) -> Tensor | None:
    values = layer._parameters.get("values")
    if type(values) is not nn.Parameter or values.ndim != 3 or not has_data(values):
        return None
    return values.detach()[:4, :4, :4]


def watch(layer: StoredBlocks) -> None:
    forget(layer)
    if (sample := _sample(layer)) is None:
        return
    _watches[layer] = new = _Watch(layer._layout, sample.clone())
    if layer.values.requires_grad:  # one that is trained is no average
        reference = weakref.ref(layer)
        new.hook = layer.values.register_post_accumulate_grad_hook(lambda _: forget(reference()))


def excuse(layer: StoredBlocks) -> None:
    """Its values have changed for a known reason."""
    if layer in _watches:
        watch(layer)


def forget(layer: StoredBlocks | None) -> None:
    if layer is not None and (old := _watches.pop(layer, None)) and old.hook:
        old.hook.remove()


def take_stray_averages(layer: StoredBlocks) -> bool:
    """Whether another that has had its layout is being written to. Each is reported once."""
    forget(layer)
    strays, layout = [], layer.layout
    for other, watched in list(_watches.items()):
        if watched.layout == layout:
            watched.follows.add(layer)
        now = _sample(other) if layer in watched.follows else None
        if now is not None and not torch.equal(now, watched.sample.to(now)):
            strays.append(other)
            forget(other)
    return bool(strays)


@functools.cache
def teach_averaged_model(kind: type[StoredBlocks]) -> None:
    """PyTorch's class pairs tensors by position, and has no hook. Other models see no change."""
    update = AveragedModel.update_parameters

    @functools.wraps(update)
    def update_parameters(self: AveragedModel, model: nn.Module) -> None:
        averages, layers = (
            [layer for layer in root.modules() if isinstance(layer, kind)]
            for root in (self.module, model)
        )
        for average, layer in zip(averages, layers, strict=False):
            average.layout = layer.layout
        # Out of its sight, since arithmetic would ruin them, and they are already equal.
        hidden: list[tuple[Any, str, Tensor | None]] = [
            (layer._buffers, name, layer._buffers[name])
            for layer in (*averages, *layers)
            for name in ("index", "geometry", "_tables")
            if name in layer._buffers
        ]
        try:
            for buffers, name, _ in hidden:
                buffers[name] = None
            update(self, model)
        finally:
            for buffers, name, buffer in hidden:
                buffers[name] = buffer

    AveragedModel.update_parameters = update_parameters  # type: ignore[method-assign]
