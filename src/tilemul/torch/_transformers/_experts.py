"""The stacked experts of Hugging Face's models, as two grouped products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilemul.torch._structured import grouped_matmul

# From the experts, the name of a weight, rows that are sorted by expert, and where each one's end.
Grouped = Callable[[Any, str, Tensor, Tensor], Tensor]


def are_stacked_experts(kind: type[nn.Module]) -> bool:
    """Whether its forward is the one by which `transformers` chooses how to run experts."""
    module = getattr(kind.forward, "__globals__", {}).get("__name__")
    return module == "transformers.integrations.moe"


def _has_gate(experts: Any) -> bool:
    return getattr(experts, "has_gate", True)


def weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if _has_gate(experts) else "up_proj", "down_proj"


def _grouped(experts: Any, name: str, rows: Tensor, offsets: Tensor) -> Tensor:
    weight = getattr(experts, name)
    if hasattr(weight, "grouped"):  # it is quantized
        return weight.grouped(rows, offsets)  # type: ignore[no-any-return]
    return grouped_matmul(rows, weight if experts.is_transposed else weight.mT, offsets)


def mix(
    experts: Any, x: Tensor, chosen: Tensor, shares: Tensor, grouped: Grouped = _grouped
) -> Tensor:
    """x is (tokens, features). For each token, `chosen` lists experts and `shares` weighs them."""
    owners, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(len(experts.down_proj), device=owners.device)
    offsets = torch.searchsorted(owners, numbers, right=True)

    def project(rows: Tensor, name: str) -> Tensor:
        result = grouped(experts, name, rows, offsets)
        return result + getattr(experts, f"{name}_bias")[owners] if experts.has_bias else result

    rows = x.index_select(0, order // chosen.shape[1])
    if _has_gate(experts):
        rows = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = experts.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, owners)
    by_token = rows.index_select(0, order.argsort()).unflatten(0, chosen.shape)
    return torch.sum(by_token * shares[..., None], 1).to(x.dtype)
