"""The layers that a user trains over a frozen model. Converting them would freeze or ruin them."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

from tilemul.torch._layers._dense import quantized_weight, weight_names

# The names under which PEFT's modules hold what they adapt.
_ADAPTED = "base_layer", "base_model", "model", "original_module"


def of_peft(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """All that PEFT has added, whether it is being trained or was loaded for inference."""
    return {
        added
        for module in modules
        if type(module).__module__.startswith("peft.")
        for name, child in module.named_children()
        if name not in _ADAPTED
        for added in child.modules()
    }


def _size_and_trains(layer: nn.Module) -> tuple[int, bool]:
    """A quantized layer counts as what it was, so a model may be converted in several calls."""
    if (quantized := quantized_weight(layer)) is not None:
        return quantized.numel(), quantized.role.was_trainable
    weight = layer._parameters.get(weight_names(layer)[0])
    if weight is None or nn.parameter.is_lazy(weight):
        return 0, False
    return weight.numel(), weight.requires_grad


def trained_among_frozen(layers: Iterable[nn.Module]) -> set[nn.Module]:
    """If most of these layers' weights are frozen, the others are adapters or heads."""
    found = {layer: _size_and_trains(layer) for layer in layers}
    if sum(size if trains else -size for size, trains in found.values()) >= 0:
        return set()
    return {layer for layer, (_, trains) in found.items() if trains}
