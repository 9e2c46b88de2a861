"""What keeps transformers from loading a sparse or int8 layer as a dense one with random weights.

It only reports a missing weight, but refuses one of the wrong shape. So in one of its models, such
a layer saves a stub as its `weight`. Beside that goes a label: the layer's path in the model, by
which `from_pretrained` finds it, since transformers may rename the keys.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

KEY = "saved_by_tilemul"
_MARK = "_saves_a_label"


def is_of_transformers(model: nn.Module) -> bool:
    kinds = {base for module in model.modules() for base in type(module).__mro__}
    return any(kind.__module__.startswith("transformers.") for kind in kinds)


def mark(layer: nn.Module) -> None:
    vars(layer)[_MARK] = True


def unmark(layer: nn.Module) -> None:
    vars(layer).pop(_MARK, None)


def stub_shape(shape: Sequence[int]) -> tuple[int, int]:
    """It has the weight's rows, by which transformers sizes a tied bias and splits fused layers."""
    return shape[0], 1 + (shape[1] == 1)


def save(layer: nn.Module, shape: Sequence[int], state: dict[str, Any], prefix: str) -> None:
    if _MARK in vars(layer):
        state[prefix + "weight"] = torch.zeros(
            stub_shape(shape), dtype=torch.bfloat16, device="cpu"
        )
        path = f"{prefix[:-1]}\n".encode()
        state[prefix + KEY] = torch.tensor(list(path), dtype=torch.uint8, device="cpu")


def paths_in(label: Tensor) -> list[str]:
    """Several if transformers has saved some layers as one, by joining each of their tensors."""
    return bytes(label.tolist()).decode().splitlines()


def discard(state: dict[str, Any], prefix: str) -> None:
    if state.pop(prefix + KEY, None) is not None:
        state.pop(prefix + "weight", None)
