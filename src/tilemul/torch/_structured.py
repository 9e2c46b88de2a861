"""`attention` and `grouped_matmul` on tensors."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tilemul._ops._attention import broadcast, checked_options
from tilemul._sparse._attention import layouts_of
from tilemul._sparse._layout import Layout
from tilemul.torch import _checks
from tilemul.torch._autocast import autocast, is_autocasting
from tilemul.torch._dispatch import NO_SHORTCUT, compute
from tilemul.torch._ops._attention import Attention
from tilemul.torch._ops._grouped import grouped_for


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
    """Compute `softmax(scale * q @ k.mT) @ v` over the keys that each query sees.

    This is `tilemul.attention` for tensors. It has first derivatives in `q`, `k` and `v`, and
    neither pass stores the matrix of scores.

    Query `i` stands at position `p = i + Tk - Tq`, so the last query lines up with the last key.
    PyTorch's `is_causal` lines up the first ones instead. A query sees key `j` if `layout`,
    `causal`, `window` and `key_mask` all allow it. One that sees no key gives zeros.

    Args:
        q: The queries, of shape `(batch, heads, Tq, D)`.
        k: The keys, of shape `(batch, kv_heads, Tk, D)`. `kv_heads` must divide `heads`, and
            consecutive query heads share a head of keys and values.
        v: The values, of shape `(batch, kv_heads, Tk, Dv)`.
        layout: A `tilemul.Layout` of shape `(Tq, Tk)`, or a list with one for each head. It allows
            only its stored blocks.
        causal: If true, allows only `j <= p`.
        window: Allows only `abs(p - j) < window`.
        key_mask: Bools of shape `(batch, Tk)`, which allow the keys where they are true.
        scale: The factor of the scores. The default is `D ** -0.5`.

    Returns:
        A tensor of shape `(batch, heads, Tq, Dv)`.

    Examples:
        >>> q = torch.linspace(-1, 1, 48).reshape(1, 2, 6, 4)
        >>> expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        >>> torch.allclose(tt.attention(q, q, q, causal=True), expected, atol=1e-5)
        True
    """
    if is_autocasting():
        q, k, v = autocast(q), autocast(k), autocast(v)
    are_tensors = isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)
    if not are_tensors or not (key_mask is None or isinstance(key_mask, Tensor)) or q.is_nested:
        _checks.check_tensors({"q": q, "k": k, "v": v, "key_mask": key_mask})
    # Autograd sums the gradient of an expanded operand, and the kernels read it with stride 0.
    q, k, v, key_mask = broadcast(q, k, v, key_mask, Tensor.expand)
    causal, window, scale = checked_options(causal, window, scale)
    if layout is None:
        operator = Attention(causal, window, scale, (), None)
    else:
        layouts = layouts_of(layout, q.shape, k.shape)
        operator = Attention(causal, window, scale, layouts, NO_SHORTCUT).with_shortcut(q, k)
    return compute(operator, (q, k, v) if key_mask is None else (q, k, v, key_mask))


def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """Compute one matrix product for each group of rows, as a mixture of experts does.

    It is differentiable in `a` and `b`, to any order and under every `torch.func` transform.

    Args:
        a: A matrix of shape `(rows, K)`, whose rows are sorted by group. If `b` is a matrix too,
            `a` has shape `(M, rows)`.
        b: One matrix for each group, of shape `(groups, K, N)`; or a matrix of shape `(rows, N)`.
        offsets: A tensor of integers. `offsets[g]` is the row at which group `g` ends, so the last
            one is `rows`. A group may be empty.

    Returns:
        A tensor of shape `(rows, N)`. If `b` is a matrix, one of shape `(groups, M, N)`.

    Raises:
        ValueError: If the offsets decrease, are negative or do not end at `rows`. Such offsets on
            a GPU fail a device-side assertion instead.

    Examples:
        >>> experts = torch.stack([torch.eye(2), 10 * torch.eye(2)])
        >>> tt.grouped_matmul(torch.ones(3, 2), experts, torch.tensor([1, 3])).tolist()
        [[1.0, 1.0], [10.0, 10.0], [10.0, 10.0]]
    """
    if is_autocasting():
        a, b = autocast(a), autocast(b)
    _checks.check_tensors({"a": a, "b": b})
    _checks.check_tensors({"offsets": offsets})
    return compute(grouped_for(b), (a, b, offsets))
