"""Attention on arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilemul import _native
from tilemul._ops import _attention
from tilemul._ops._calls import CACHE
from tilemul._rules._operands import plain_array
from tilemul._sparse._layout import Layout, check_layout


def layouts_of(layout: Any, q: Sequence[int], k: Sequence[int]) -> Sequence[Layout]:
    """None, one, or one for each head, for a q and a k of these shapes."""
    if layout is None or len(q) != 4 or len(k) != 4:  # the core refuses such shapes
        return ()
    is_list = isinstance(layout, (list, tuple))
    layouts = layout if is_list else (layout,)
    for each in layouts:
        check_layout(each)
        if each._shape[0] != q[2] or each._shape[1] != k[2]:
            raise ValueError(
                f"the layout has shape {each._shape}, but needs (queries, keys) = {q[2], k[2]}"
            )
    if is_list and len(layouts) != q[1]:
        raise ValueError(f"there are {len(layouts)} layouts for {q[1]} heads")
    return layouts


def cache_and_indices(
    layouts: Sequence[Layout],
) -> tuple[_native.CallCache, tuple[_native.BlockIndex, ...]]:
    """Calls with layouts go to the first one's cache, as the shared one would keep them alive."""
    if not layouts:
        return CACHE, ()
    return layouts[0]._calls, tuple([each._index for each in layouts])


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    layout: Layout | Sequence[Layout] | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    key_mask: ArrayLike | None = None,
    scale: float | None = None,
) -> NDArray[Any]:
    """Compute scaled dot-product attention, `softmax(scale * q @ k.mT) @ v`, on NumPy arrays.

    The matrix of scores is never stored, and the cost follows the number of keys that the queries
    see. A query sees a key if `layout`, `causal`, `window` and `key_mask` all allow it. A query
    that sees no key gives zeros.

    Of `Tq` queries and `Tk` keys, query `i` stands at position `p = i + Tk - Tq`, so that the last
    query stands at the last key. With fewer queries than keys, `causal` therefore differs from
    PyTorch's `is_causal`, which puts the first query at the first key.

    The arrays may be float32, float64, float16 or bfloat16, with any strides. A batch or head axis
    of size 1 is broadcast without a copy.

    Args:
        q: The queries, of shape `(batch, heads, Tq, D)`.
        k: The keys, of shape `(batch, kv_heads, Tk, D)`. If `kv_heads` is less than `heads`, it
            must divide it, and consecutive heads of `q` share one head of `k` and `v`.
        v: The values, of shape `(batch, kv_heads, Tk, Dv)`.
        layout: A `Layout` of shape `(Tq, Tk)`, or a list with one for each head. Queries see only
            the keys in its stored blocks.
        causal: Whether a query sees only the keys `j <= p`.
        window: If given, a query sees only the keys with `abs(p - j) < window`.
        key_mask: Bools of shape `(batch, Tk)`, true for real keys and false for padding.
        scale: The factor on the scores. The default is `D ** -0.5`.

    Returns:
        A new array of shape `(batch, heads, Tq, Dv)`.

    Examples:
        >>> q = k = np.zeros((1, 1, 3, 8))  # equal scores, so each query averages what it sees
        >>> v = np.array([2.0, 4.0, 9.0]).reshape(1, 1, 3, 1)
        >>> tm.attention(q, k, v, causal=True).round(6).ravel().tolist()
        [2.0, 3.0, 5.0]
        >>> tm.attention(q, k, v, causal=True, window=2).round(6).ravel().tolist()
        [2.0, 3.0, 6.5]
    """
    q, k, v = plain_array(q), plain_array(k), plain_array(v)
    dtype = _attention.common_type(q.dtype, k.dtype, v.dtype)
    q, k, v = [x.astype(dtype, copy=False) for x in (q, k, v)]
    mask = None if key_mask is None else plain_array(key_mask)
    operands = _attention.broadcast(q, k, v, mask, np.broadcast_to)[: 3 if mask is None else 4]
    cache, indices = cache_and_indices(layouts_of(layout, operands[0].shape, operands[1].shape))
    spec = _attention.Attention(indices, *_attention.checked_options(causal, window, scale), False)
    result: NDArray[Any] = cache.arrays(None, 1, 0, spec, *operands)
    return result
