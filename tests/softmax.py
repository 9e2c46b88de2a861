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


def reference(q, k, v, upstream=None, **options):
    """The result; or with `upstream`, it and the three gradients."""
    q, k, v = wide(q), wide(k), wide(v)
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
    return result, slopes @ keys, by_key_head(d_k), by_key_head(d_v)
