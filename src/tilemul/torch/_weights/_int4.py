"""int4 weights: a value from -8 to 7, and a bfloat16 scale of either sign for each block."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from tilemul.torch._weights._quantized import QuantizedWeight


class Int4Weight(QuantizedWeight):
    """A state has two values in each byte, the first in its low half, and each with 8 added."""

    format = "int4"

    @staticmethod
    def saved_values(values: Tensor) -> Tensor:
        halves = nn.functional.pad(values, (0, values.shape[-1] % 2)).add_(8).to(torch.uint8)
        return halves[..., ::2].add(halves[..., 1::2], alpha=16)

    @staticmethod
    def loaded_values(saved: Tensor, inputs: int) -> Tensor:
        halves = torch.stack([saved & 15, saved >> 4], -1).flatten(-2)[..., :inputs]
        return halves.to(torch.int8).sub_(8)
