"""The rule of `scaled_dot_product_attention`."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tilemul.torch._fusion import _builtins
from tilemul.torch._fusion._graph import FLOATS, Product, graph
from tilemul.torch._fusion._operators import rule
from tilemul.torch._fusion._sizes import all_same, same
from tilemul.torch._fusion._tensors import TracedTensor, view_of
from tilemul.torch._fusion._views import View, memory_order, need

_C: Any = torch._C
_LARGEST_SCALE = 1e30


def _before_copying(view: View, may_repeat_heads: bool) -> View:
    """Attention reads any strides, and lets heads share their keys. So it needs no copy that was
    made only to have them contiguous, or one for each head."""
    original, layout = view.buffer.original, view.buffer.layout
    if original is None or not same(original.strides[-1], 1):
        return view
    if view.key() == layout.key():
        return original
    if may_repeat_heads and original.rank == 5 and same(original.strides[2], 0):
        batch, heads, repeats, *rest = original.shape
        merged = layout.reshaped((batch, heads * repeats, *rest))
        if merged is not None and view.key() == merged.key():
            return original.selected(2, 0)
    return view


def _check_shapes(q: View, k: View, v: View, has_groups: bool) -> None:
    need(q.dtype in FLOATS and q.dtype is k.dtype is v.dtype)
    need(q.rank == k.rank == v.rank and q.rank in (3, 4))
    need(q.shape[-1] == k.shape[-1] and k.shape[:-1] == v.shape[:-1])
    need(q.rank == 3 or q.shape[0] == k.shape[0] or k.shape[0] == 1)
    heads, shared = q.shape[-3], k.shape[-3]
    need(heads == shared or shared == 1 or (has_groups and shared > 0 and heads % shared == 0))


@functools.cache
def _flash_kernel_shares_keys(among_batch: bool, among_heads: bool, has_groups: bool) -> bool:
    """Versions of PyTorch differ in this, so it is tried."""
    q = torch.zeros(2, 2, 2, 2, device="cpu").transpose(1, 2)
    k = q[: 2 - among_batch, : 2 - among_heads]
    result = _C._nn.scaled_dot_product_attention(q, k, k, enable_gqa=has_groups)
    return bool(result.stride() == q.stride())


def _takes_flash_kernel(q: View, k: View, v: View, mask: View | None, has_groups: bool) -> bool:
    """That kernel of PyTorch's lays its result out like the queries, and the other in C order."""
    return bool(
        q.rank == 4
        and q.shape[3] == v.shape[3]
        and all(x.strides[3] == 1 for x in (q, k, v))
        and (mask is None or mask.rank != 3)
        and _builtins.query(_C._get_flash_sdp_enabled)
        and _flash_kernel_shares_keys(
            bool(q.shape[0] != k.shape[0]), bool(q.shape[1] != k.shape[1]), bool(has_groups)
        )
    )


def _operands(q: View, k: View, v: View, is_causal: bool) -> list[View]:
    """Each with the axes batch, head, position and feature."""
    shorter = [_before_copying(x, may_repeat_heads=True) for x in (k, v)]
    if all_same(shorter[0].shape[:-1], shorter[1].shape[:-1]):
        k, v = shorter
    q, k, v = map(_with_batch, (_before_copying(q, may_repeat_heads=False), k, v))
    batch, _, queries, _ = q.shape
    k, v = (x.expanded((batch, *x.shape[1:])) for x in (k, v))
    if is_causal:  # PyTorch puts the first query at the first key, and we the last at the last
        need(queries <= k.shape[2])
        k, v = (x.narrowed(2, 0, queries) for x in (k, v))
    return [q, k, v]


def _with_batch(view: View) -> View:
    return view if view.rank == 4 else view.unsqueezed(0)


@rule("scaled_dot_product_attention")
def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> View:
    q, k, v = view_of(query), view_of(key), view_of(value)
    mask = None if attn_mask is None else view_of(attn_mask)
    need(type(dropout_p) is not TracedTensor and dropout_p == 0)
    scale = None if scale is None else float(scale)
    need(scale is None or 0 < scale < _LARGEST_SCALE)
    _check_shapes(q, k, v, enable_gqa)
    operands = _operands(q, k, v, is_causal)
    if mask is not None:
        need(not is_causal and mask.dtype in (torch.bool, q.dtype) and mask.rank >= 2)
        operands.append(_with_batch(mask.expanded((*q.shape[:-1], k.shape[-2]))))

    order = memory_order(q.shape, [q]) if _takes_flash_kernel(q, k, v, mask, enable_gqa) else None
    out = graph().new((*q.shape[:-1], v.shape[-1]), q.dtype, order)
    options = {"causal": is_causal, "scale": scale}
    graph().add(Product(_with_batch(out), "attention", operands, options))
    return out
