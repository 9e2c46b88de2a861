"""Gives parameters other blocks. They stay the objects that optimizers know."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tilemul._sparse._blocks import common_places
from tilemul._sparse._layout import Layout


class Move:
    """From one layout to another, for any tensor with an entry for each block."""

    def __init__(self, source: Layout, target: Layout) -> None:
        self._count = target.nblocks
        self._places = torch.tensor(np.stack(common_places(source, target)), device="cpu")

    def __call__(self, tensor: Tensor, fill: float) -> Tensor:
        old, new = self._places.to(tensor.device)
        moved = tensor.new_full((self._count, *tensor.shape[1:]), fill)
        moved[new] = tensor.detach()[old]
        return moved


def owns_memory(parameter: Tensor) -> bool:
    """Not so if it is sharded, lies in an optimizer's flat buffer, or other processes use it."""
    if type(parameter.data) is not Tensor or (parameter.is_cpu and parameter.is_shared()):
        return False
    return parameter.untyped_storage().nbytes() == parameter.nbytes


def renew(parameter: nn.Parameter, shape: Sequence[int], fill: float) -> None:
    """Give it new memory, which holds `fill` if the shape changes."""
    with torch.inference_mode(False):
        old = parameter.detach()
        if old.shape == tuple(shape):
            parameter.data = old.clone()
            return
        parameter.grad = None
        # Autograd keeps the old shape for as long as any old graph lives, unless the type changes.
        other = torch.float32 if old.dtype == torch.float64 else torch.float64
        parameter.data = old.new_empty(0, dtype=other)
        parameter.data = old.new_full(tuple(shape), fill)
