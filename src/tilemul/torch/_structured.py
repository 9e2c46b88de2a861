"""`attention` and `grouped_matmul` on tensors."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tilemul import _native
from tilemul._rules._attention import checked_options
from tilemul._sparse._attention import layouts_of
from tilemul._sparse._layout import Layout
from tilemul.torch._autocast import autocast, is_autocasting
from tilemul.torch._ops import _attention, _checks, _cpu, _groups
from tilemul.torch._ops._backend import is_for_gpu
from tilemul.torch._ops._constants import for_attention
from tilemul.torch._ops._derivatives import compute, is_compiling


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout | Sequence[Layout] | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    key_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """As `tilemul.attention`. Differentiable once in q, k and v, in memory like theirs."""
    if is_autocasting():
        q, k, v = autocast(q), autocast(k), autocast(v)
    operands = q, k, v, key_mask
    is_plain = not is_compiling() and _native.need_no_operator(operands)
    if not is_plain or q is None or k is None or v is None:
        _checks.check_tensors({"q": q, "k": k, "v": v, "key_mask": key_mask})
    dtype = _checks.check_attention(*operands)
    layouts, options = layouts_of(layout, q.shape, k.shape), checked_options(causal, window, scale)
    if is_plain:
        given = _cpu.numpy_dtype(dtype), [each._index for each in layouts], *options
        result: Tensor = _native.attend_tensors(operands, given, False)
        return result
    indices = [for_attention(each, q.device) for each in layouts]
    blocks = [side for each in layouts for side in each._block]
    arguments = *operands, indices, blocks, *options
    if not is_compiling() and is_for_gpu(q.device):
        direct: Tensor | None = _attention.directly_on_gpu(*arguments)
        if direct is not None:
            return direct
    return _attention.forward(*arguments)[0]


def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """As `tilemul.grouped_matmul` with offsets, which are a tensor. Differentiable in a and b."""
    if is_autocasting():
        a, b = autocast(a), autocast(b)
    _checks.check_tensors({"a": a, "b": b})
    _checks.check_tensors({"offsets": offsets})
    return compute(_groups.product_of(b), a, b, offsets)
