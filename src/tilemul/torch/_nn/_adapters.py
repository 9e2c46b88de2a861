"""The layers that a user trains over a frozen model. Converting them would freeze or ruin them."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn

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


def trained_among_frozen(layers: Iterable[nn.Module]) -> set[nn.Module]:
    """If most of these layers' weights are frozen, the others are adapters or heads."""
    weights = {x: weight for x in layers if (weight := x._parameters.get("weight")) is not None}
    sizes = [
        weight.numel() * (1 if weight.requires_grad else -1)
        for weight in weights.values()
        if not nn.parameter.is_lazy(weight)
    ]
    return {x for x, weight in weights.items() if weight.requires_grad} if sum(sizes) < 0 else set()
