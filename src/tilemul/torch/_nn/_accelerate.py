"""Moving a model's dense layers onto tilemul, and back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from tilemul.torch._hugging_face import _in_place_of_sdpa as _sdpa
from tilemul.torch._nn import _accelerated
from tilemul.torch._nn._accelerated import Accelerated
from tilemul.torch._nn._linear import BlockSparseLinear
from tilemul.torch._nn._sparsify import reason_to_keep_forward, replace_layers

Model = TypeVar("Model", bound=nn.Module)

_SHOWN_NAMES = 3


def _dense_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str | None]]:
    """Each with its name, and any reason why it cannot be converted."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    modules = dict(model.named_modules())
    for name, layer in modules.items():
        if (base := _accelerated.base_of(layer)) is None:
            continue
        if isinstance(layer, Accelerated):
            reason = None
        elif is_parametrized(layer):
            reason = "it is parametrized; accelerate it first"
        elif isinstance(layer, LazyModuleMixin):
            reason = "it is lazy and has not run yet"
        else:
            reason = reason_to_keep_forward(layer, base, modules[name.rpartition(".")[0]])
        yield name, layer, reason


@functools.cache
def _keep_freed_memory() -> None:
    """Otherwise each large activation gets fresh pages, which cost a tenth of a model's time.

    Once glibc has freed a block of nearly 32 MB, it keeps up to twice that for later ones.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def accelerate(
    model: Model,
    *,
    weights: str | None = None,
    filter: Callable[[str, Any], bool] | None = None,
) -> Model:
    """Run each `nn.Linear` on tilemul; in a Hugging Face model also `Conv1D`, stacked experts, and
    attention where that wins. In place; returns the model.

    The layers stay the same objects, with the same parameters and hooks. `filter(name, layer)`
    chooses among them, and attention goes with the layers inside it. `report` tells the outcome,
    and `densify` undoes it.

    weights: None, which reads them as they are.
    """
    if weights is not None:
        raise ValueError(f"weights must be None, not {weights!r}")
    chosen = [
        layer
        for name, layer, reason in _dense_layers(model)
        if not (reason or isinstance(layer, Accelerated)) and (not filter or filter(name, layer))
    ]
    _keep_freed_memory()
    for layer in chosen:
        layer.__class__ = _accelerated.accelerated_class(type(layer))  # type: ignore[arg-type]
    for module in model.modules():
        if _sdpa.attends_by_sdpa(module) and (
            not filter or any(isinstance(layer, Accelerated) for layer in module.modules())
        ):
            _sdpa.mark(module)
    return model


accelerate.__module__ = "tilemul.torch"  # pickles name it


def _as_linear(layer: BlockSparseLinear) -> nn.Linear:
    dense = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    with torch.no_grad():
        dense.weight = nn.Parameter(layer.to_dense(), layer.values.requires_grad)
    dense.register_parameter("bias", layer.bias)
    return dense.train(layer.training)


def densify(model: nn.Module) -> nn.Module:
    """Undo `accelerate`, and make each `BlockSparseLinear` an `nn.Linear`.

    In place; returns the model.
    """
    for _, layer, _ in _dense_layers(model):
        layer.__class__ = _accelerated.plain_class(type(layer))
    for module in model.modules():
        _sdpa.unmark(module)
    sparse = [layer for layer in model.modules() if isinstance(layer, BlockSparseLinear)]
    return replace_layers(model, {layer: _as_linear(layer) for layer in sparse})


def _reason_not_to_run(layer: Any) -> str | None:
    if not isinstance(layer, Accelerated):
        return "it has not been accelerated"
    weight = _accelerated.weight_of(layer)
    if type(weight) not in _accelerated.PLAIN_TENSORS or weight.layout != torch.strided:
        return "its weight is no plain tensor"
    if not weight.is_cpu:
        return f"its weight is on {weight.device.type}"
    return None if weight.dtype in _accelerated.FLOATS else f"its weight is {weight.dtype}"


def report(model: nn.Module) -> str:
    """How many of a model's dense layers run on tilemul, and why the others do not."""
    names: dict[str | None, list[str]] = {}
    for name, layer, reason in _dense_layers(model):
        names.setdefault(reason or _reason_not_to_run(layer), []).append(name or "the model")
    total = sum(map(len, names.values()))
    lines = [f"{len(names.pop(None, []))} of {total} dense layers run on tilemul."]
    for reason, left in names.items():
        more = f" and {len(left) - _SHOWN_NAMES} more" if len(left) > _SHOWN_NAMES else ""
        lines.append(f"Not {', '.join(left[:_SHOWN_NAMES])}{more}: {reason}.")
    if attending := [_sdpa.is_marked(x) for x in model.modules() if _sdpa.attends_by_sdpa(x)]:
        lines.append(f"{sum(attending)} of {len(attending)} attention layers do, where it wins.")
    return "\n".join(lines)
