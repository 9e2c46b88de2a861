"""A model's dense layers, and what stands in the way of converting each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.parametrize import is_parametrized

from tilemul.torch._layers._dense import (
    CONVOLUTIONS,
    Accelerated,
    are_experts,
    base_of,
    is_transposed,
    plain_class,
    quantized_weight,
    weight_names,
    weight_of,
)
from tilemul.torch._models import _adapters
from tilemul.torch._ops._quantized import default_input_bits, is_vocabulary
from tilemul.torch._weights._convolving import has_usual_code
from tilemul.torch._weights._float import FLOATS

_SHOWN_NAMES = 3
_INPUT_BITS_OF_HEADS = 15  # with 8, GPT-2's predictions would move four times as far


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
    return ", ".join(name or "the model" for name in names[:_SHOWN_NAMES]) + more


class Survey:
    """Each `reason_against_*` is None if there is none."""

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
        self._modules = dict(model.named_modules())
        self.names = {module: name for name, module in self._modules.items()}
        self._owners: dict[int, list[nn.Module]] = {}
        for module in self.names:
            for parameter in module.parameters(recurse=False):
                self._owners.setdefault(id(parameter), []).append(module)
        self._adapters = _adapters.of_peft(self.names)
        self._trained = _adapters.trained_among_frozen(
            layer for layer, _ in self.dense_layers() if layer not in self._adapters
        )

    def dense_layers(self) -> list[tuple[nn.Module, str]]:
        return [(layer, name) for layer, name in self.names.items() if base_of(layer)]

    def convolutions(self) -> list[tuple[nn.Module, str]]:
        return [(x, name) for x, name in self.names.items() if isinstance(x, CONVOLUTIONS)]

    def sharers(self, layer: nn.Module, name: str = "weight") -> list[nn.Module]:
        """All that have its weight, in the model's order."""
        return self._owners[id(getattr(layer, name))]

    def is_vocabulary(self, layer: nn.Module, shape: Sequence[int]) -> bool:
        sharers = [] if are_experts(layer) else self.sharers(layer)
        is_head = any(isinstance(x, nn.Embedding) or x in self._heads for x in sharers)
        return is_head or is_vocabulary(*shape[-2:])

    def input_bits(self, layer: nn.Module, shape: Sequence[int]) -> int:
        """To which the layer's inputs may be rounded, once its weight is quantized."""
        is_head = self.is_vocabulary(layer, shape)
        return _INPUT_BITS_OF_HEADS if is_head else default_input_bits(*shape[-2:])

    @functools.cached_property
    def _routers(self) -> set[nn.Module]:
        """The layers that score the experts beside them. Rounding would flip their choices."""
        routers: set[nn.Module] = set()
        for parent in self.names:
            for name, experts in parent.named_children():
                if are_experts(experts):
                    count = len(weight_of(experts))
                elif "expert" in name and isinstance(experts, (nn.ModuleList, nn.ModuleDict)):
                    count = len(experts)
                else:
                    continue
                beside = set(parent.modules()) - set(experts.modules())
                routers |= {x for x in beside if getattr(x, "out_features", None) == count}
                # A router may have more outputs than the stack has experts, so its name counts too.
                for key, child in parent.named_children():
                    routers.update(child.modules() if key == "router" else ())
        return routers

    @functools.cached_property
    def _heads(self) -> set[nn.Module]:
        """The layers that give logits, according to Hugging Face's models."""
        heads: set[nn.Module] = set()
        for module in self.names:
            # It may have no such method, or no head.
            with contextlib.suppress(AttributeError, NotImplementedError):
                heads.update(module.get_output_embeddings().modules())
        return heads

    def _reason_to_keep_forward(self, layer: nn.Module) -> str | None:
        if isinstance(layer, LazyModuleMixin):
            return "it is lazy and has not run yet"
        if isinstance(self._modules[self.names[layer].rpartition(".")[0]], nn.MultiheadAttention):
            return "nn.MultiheadAttention reads the weight directly"
        base = base_of(layer) or next(x for x in CONVOLUTIONS if isinstance(layer, x))
        has_own = plain_class(type(layer)).forward is not base.forward or "forward" in vars(layer)
        if has_own or (base in CONVOLUTIONS and not has_usual_code(layer)):
            return "it has a forward of its own"
        return None

    def reason_against_running(self, layer: nn.Module) -> str | None:
        if isinstance(layer, Accelerated):
            return None
        if is_parametrized(layer):
            return "it is parametrized; accelerate it first"
        return self._reason_to_keep_forward(layer)

    def _reason_to_keep_weight(self, layer: nn.Module) -> str | None:
        if (weight := quantized_weight(layer)) is not None:
            return f"its weight is {weight.format} already"
        if layer in self._adapters:
            return "it is part of an adapter"
        return self._reason_to_keep_forward(layer)

    def reason_against_quantizing(self, layer: nn.Module) -> str | None:
        if reason := self._reason_to_keep_weight(layer):
            return reason
        for name in weight_names(layer):
            weight = layer._parameters.get(name)
            if type(weight) is not nn.Parameter or weight.layout != torch.strided:
                return "its weight is no plain parameter"
            if weight.dtype not in FLOATS or not weight.numel():
                return f"its weight is {weight.dtype if weight.numel() else 'empty'}"
            if not all(
                self._can_share_quantized(x, layer, name) for x in self.sharers(layer, name)
            ):
                return "its weight is tied to a module that cannot read a quantized one"
        if layer in self._trained:
            return "it trains, and most other layers are frozen"
        return "it is a router" if layer in self._routers else None

    def _can_share_quantized(self, other: nn.Module, layer: nn.Module, name: str) -> bool:
        if other._parameters.get(name) is not layer._parameters[name] or is_parametrized(other):
            return False
        if other in self._adapters or is_transposed(other) != is_transposed(layer):
            return False
        if isinstance(other, nn.Embedding):
            return other.max_norm is None and "forward" not in vars(other)
        return base_of(other) is not None and not self._reason_to_keep_forward(other)

    def reason_against_pruning(self, layer: nn.Module) -> str | None:
        if are_experts(layer):
            return "it is a stack of experts"
        if reason := self._reason_to_keep_weight(layer):
            return reason
        if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks:
            return "it has hooks, which may need its weight"
        if any(len(self._owners[id(each)]) > 1 for each in layer.parameters(recurse=False)):
            return "a parameter is tied to another module's"
        return None
