"""The fast paths of PyTorch's transformer layers, as the operators that they consist of."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tilemul.torch._fusion._builtins import stands_for
from tilemul.torch._fusion._layer_rules import linear
from tilemul.torch._fusion._objects import wrap_constant
from tilemul.torch._fusion._script import refuse

_C: Any = torch._C


def _heads(x: Any, heads: Any) -> Any:
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


@stands_for(torch._native_multi_head_attention)
def _multi_head_attention(*arguments: Any) -> Any:
    """The fast path of `nn.MultiheadAttention`, for which q, k and v are one tensor."""
    x, _, _, _, heads, weight, bias, out_weight, out_bias, mask, needs_weights, averages, kind = (
        arguments
    )
    if x is not arguments[1] or x is not arguments[2]:
        refuse("it calls _native_multi_head_attention")
    q, k, v = (_heads(part, heads) for part in linear(x, weight, bias).chunk(3, -1))
    # It takes any mask for one of bools.
    shown = None if mask is None else (mask[:, None, None] if kind == 1 else mask) == 0
    weights = None
    if needs_weights:
        scores = q @ k.transpose(2, 3) * q.shape[-1] ** -0.5
        weights = (scores if shown is None else scores.masked_fill(~shown, -torch.inf)).softmax(-1)
        mixed = weights @ v
        weights = sum(weights.unbind(1)) / heads if averages else weights
    else:
        mixed = wrap_constant(_C._nn.scaled_dot_product_attention)(q, k, v, shown)
    return linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@stands_for(torch._transformer_encoder_layer_fwd)
def _encoder_layer(x: Any, width: Any, heads: Any, *arguments: Any) -> Any:
    """The fast path of `nn.TransformerEncoderLayer`."""
    projections, (is_gelu, norms_first, eps), rest = arguments[:4], arguments[4:7], arguments[7:]
    norms, up, down, (mask, kind) = rest[:4], rest[4:6], rest[6:8], rest[8:]
    activate = wrap_constant(_C._nn.gelu if is_gelu else torch.relu)

    def attend(x: Any) -> Any:
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, kind)[
            0
        ]

    for sublayer, affine in (
        (attend, norms[:2]),
        (lambda x: linear(activate(linear(x, *up)), *down), norms[2:]),
    ):
        normalize = functools.partial(
            wrap_constant(torch.layer_norm),
            normalized_shape=[width],
            weight=affine[0],
            bias=affine[1],
            eps=eps,
        )
        x = x + sublayer(normalize(x)) if norms_first else normalize(x + sublayer(x))
    return x
