"""Attention and its gradients by their definitions, in float64, with all scores stored."""

import numpy as np
from exact import wide


def visibility(q, k, layout=None, causal=False, window=None, key_mask=None, scale=None):
    """Bools of (batch, heads, Tq, Tk), for a q and a k of these shapes."""
    queries, keys = q[2], k[2]
    distance = np.arange(queries)[:, None] + keys - queries - np.arange(keys)
    sees = np.ones((*q[:3], keys), bool)
    if causal:
        sees &= distance >= 0
    if window is not None:
        sees &= abs(distance) < window
    if key_mask is not None:
        sees &= np.asarray(key_mask)[:, None, None]
    layouts = layout if isinstance(layout, list) else [layout] * q[1] if layout else []
    for head, each in enumerate(layouts):
        rows, columns = np.arange(queries) // each.block[0], np.arange(keys) // each.block[1]
        sees[:, head] &= each.mask[np.ix_(rows, columns)]
    return sees


def stretched(q, k, v, key_mask=None, **_):
    """Copies with one batch, in which q has at least the heads of k and v."""
    masks = [] if key_mask is None else [np.shape(key_mask)[:1]]
    batch = np.broadcast_shapes(q.shape[:1], k.shape[:1], v.shape[:1], *masks)
    key_heads = np.broadcast_shapes(k.shape[1:2], v.shape[1:2])
    heads = key_heads if q.shape[1] == 1 else q.shape[1:2]
    pairs = (q, heads), (k, key_heads), (v, key_heads)
    return [np.broadcast_to(x, batch + count + x.shape[2:]).copy() for x, count in pairs]


def summed_to(x, shape):
    """Over the batch and head axes that have size 1 in `shape`."""
    return x.sum(tuple(axis for axis in (0, 1) if shape[axis] == 1), keepdims=True)


def reference(q, k, v, upstream=None, **options):
    """The result; or with `upstream`, it and the three gradients."""
    shapes = q.shape, k.shape, v.shape
    q, k, v = stretched(wide(q), wide(k), wide(v), **options)
    scale = options.get("scale")
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else scale
    group = q.shape[1] // max(k.shape[1], 1)
    keys, values = k.repeat(group, 1), v.repeat(group, 1)
    scores = np.where(
        visibility(q.shape, k.shape, **options), q @ keys.swapaxes(2, 3) * scale, -np.inf
    )
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    result = weights @ values
    if upstream is None:
        return result

    def by_key_head(x):
        return x.reshape(*k.shape[:2], group, *x.shape[2:]).sum(2)

    upstream = wide(upstream)
    slopes = upstream @ values.swapaxes(2, 3)
    slopes = scale * weights * (slopes - (weights * slopes).sum(-1, keepdims=True))
    d_k, d_v = slopes.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ upstream
    return result, *map(summed_to, (slopes @ keys, by_key_head(d_k), by_key_head(d_v)), shapes)
