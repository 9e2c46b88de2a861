"""What keeps transformers from loading a sparse or int8 layer as a dense one with random weights.

It only reports a missing weight, but refuses one of the wrong shape. So in one of its models, such
a layer saves a label as its `weight`: its own path in the model, by which `from_pretrained` finds
it, since transformers may rename the keys.
"""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

_MARK = "_saves_a_label"


def is_of_transformers(model: nn.Module) -> bool:
    kinds = {base for module in model.modules() for base in type(module).__mro__}
    return any(kind.__module__.startswith("transformers.") for kind in kinds)


def mark(layer: nn.Module) -> None:
    vars(layer)[_MARK] = True


def unmark(layer: nn.Module) -> None:
    vars(layer).pop(_MARK, None)


def save(layer: nn.Module, state: MutableMapping[str, Any], prefix: str) -> None:
    if _MARK in vars(layer):
        path = list(prefix.encode())
        state[prefix + "weight"] = torch.tensor(path, dtype=torch.uint8, device="cpu")


def is_label(weight: Any) -> bool:
    return isinstance(weight, Tensor) and weight.dtype == torch.uint8 and weight.ndim == 1


def path_in(label: Tensor) -> str:
    return bytes(label.tolist()).decode().removesuffix(".")


def discard(state: MutableMapping[str, Any], prefix: str) -> None:
    if is_label(state.get(prefix + "weight")):
        del state[prefix + "weight"]
