"""Replacing a model's linear layers."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping

from torch import nn

from tilemul._rules._blocks import PairLike, as_block, count_at_density
from tilemul.torch._nn._accelerated import plain_class
from tilemul.torch._nn._linear import BlockSparseLinear


def sparsify(
    model: nn.Module,
    density: float,
    block: PairLike = 32,
    *,
    filter: Callable[[str, nn.Linear], bool] | None = None,
    gated: bool = False,
) -> nn.Module:
    """Replace, in place, each `nn.Linear` by its strongest blocks, and return the model.

    `filter(name, layer)` chooses the layers. One that cannot be replaced stays dense, and a
    warning names it.
    """
    count_at_density(density, as_block(block))  # refuse bad arguments even if no layer is chosen
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    replacements: dict[nn.Module, BlockSparseLinear] = {}
    left_dense: dict[str, list[str]] = {}
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear) or (filter is not None and not filter(name, layer)):
            continue
        parent = model.get_submodule(name.rpartition(".")[0])
        if reason := _reason_to_stay(layer, parent, owners):
            left_dense.setdefault(reason, []).append(name)
        else:
            replacements[layer] = BlockSparseLinear.from_linear(layer, density, block, gated=gated)

    for reason, names in left_dense.items():
        warnings.warn(f"sparsify left {', '.join(names)} dense: {reason}", stacklevel=2)
    if not replacements and not left_dense:
        warnings.warn("sparsify found no nn.Linear layer to replace", stacklevel=2)
    model = replace_layers(model, replacements)
    for encoder in model.modules():
        # It looks only at its first layer before it packs a padded batch into a nested tensor.
        if isinstance(encoder, nn.TransformerEncoder) and _has_sparse_layer(encoder):
            encoder.use_nested_tensor = False
    return model


def replace_layers(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Under every name that each has. The model itself may be one of them."""
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if name and layer in replacements:
            parent_name, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(parent_name), attribute, replacements[layer])
    return replacements.get(model, model)


def _has_sparse_layer(model: nn.Module) -> bool:
    return any(isinstance(module, BlockSparseLinear) for module in model.modules())


def reason_to_keep_forward(
    layer: nn.Module, base: type[nn.Module], parent: nn.Module
) -> str | None:
    if isinstance(parent, nn.MultiheadAttention):
        return "nn.MultiheadAttention reads the weight directly"
    if plain_class(type(layer)).forward is not base.forward or "forward" in vars(layer):
        return "it has a forward of its own"
    return None


def _reason_to_stay(layer: nn.Linear, parent: nn.Module, owners: Counter[int]) -> str | None:
    if reason := reason_to_keep_forward(layer, nn.Linear, parent):
        return reason
    if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks:
        return "its hooks would be lost"
    if any(owners[id(parameter)] > 1 for parameter in layer.parameters(recurse=False)):
        return "a parameter is tied to another module's"
    return None
