"""Keeps an average of a layer's weights, in a deep copy of it, from mixing unrelated blocks."""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from tilemul.torch._ops._index import has_data

if TYPE_CHECKING:
    from tilemul.torch._nn._linear import BlockSparseLinear

# Copies that may turn out to be averages: each one's source, and a sample of its first values.
_copies: weakref.WeakKeyDictionary[BlockSparseLinear, tuple[weakref.ref[nn.Module], Tensor]]
_copies = weakref.WeakKeyDictionary()


def _sample(layer: BlockSparseLinear) -> Tensor:
    return layer.values.detach()[:4, :4, :4]


def note_copy(source: BlockSparseLinear, twin: BlockSparseLinear) -> None:
    values = twin._parameters.get("values")
    if type(values) is not nn.Parameter or values.ndim != 3 or not has_data(values):
        return
    _copies[twin] = weakref.ref(source), _sample(twin).clone()
    if values.requires_grad:  # one that is trained is no average
        reference = weakref.ref(twin)

        def on_gradient(_: Tensor) -> None:
            forget(reference())

        values.register_post_accumulate_grad_hook(on_gradient)


def forget(layer: BlockSparseLinear | None) -> None:
    """For a copy whose owner minds its layout."""
    if layer is not None:
        _copies.pop(layer, None)


def take_stray_averages(source: BlockSparseLinear) -> bool:
    """Whether a copy of it is written to, but not trained, loaded or given a layout. Once each."""
    strays = [
        twin
        for twin, (origin, sample) in list(_copies.items())
        if origin() is source and not torch.equal(now := _sample(twin), sample.to(now))
    ]
    for twin in strays:
        forget(twin)
    return bool(strays)


@functools.cache
def teach_averaged_model(kind: type[BlockSparseLinear]) -> None:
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
            for name in ("index", "geometry")
        ]
        try:
            for buffers, name, _ in hidden:
                buffers[name] = None
            update(self, model)
        finally:
            for buffers, name, buffer in hidden:
                buffers[name] = buffer

    AveragedModel.update_parameters = update_parameters  # type: ignore[method-assign]
