"""Attention against its definition. What a query does not see is often NaN."""

import math

import ml_dtypes
import numpy as np
from exact import BFLOAT16, bits, wide
from softmax import reference, visibility

import tilemul as tm
from fuzz.sparse import random_layout

_DTYPES = [*map(np.dtype, "fffdde"), BFLOAT16]


def _options(draw, batch, heads, queries, keys):
    def layout():
        block = [draw.choice([1, 2, 3, 8, 16, 16, 32, 50, 64]) for _ in range(2)]
        return random_layout(draw, (queries, keys), block)

    options = {"causal": draw.chance(0.5), "scale": draw.choice([None, None, None, 0.25, -0.3, 0])}
    if draw.chance(0.4):
        options["window"] = draw.choice([1, 2, draw.randint(1, keys + 2), 2**70])
    if draw.chance(0.4):
        options["layout"] = layout() if draw.chance(0.6) else [layout() for _ in range(heads)]
    if draw.chance(0.2):
        options["key_mask"] = draw.values((batch, keys), np.int8) > draw.choice([-2, 0])
    elif draw.chance(0.25):
        ends = np.array([sorted(draw.randint(0, keys) for _ in "ab") for _ in range(batch)])
        ends, at = ends.reshape(batch, 2), np.arange(keys)
        options["key_mask"] = (at >= ends[:, :1]) & (at < ends[:, 1:])
    return options


def problem(draw):
    """q, k, v, an upstream gradient, and the options."""
    draw.budget = min(draw.budget * 30, 20_000_000)
    batch, key_heads, group = (draw.choice([1, 1, 1, 2, 3]) for _ in range(3))
    batch *= draw.chance(0.98)
    features = [draw.choice([0, 1, 3, 8, 8, 16, 16, 20, 33, 64, 64, 130]) for _ in range(2)]
    most = math.isqrt(draw.budget // (key_heads * group * (sum(features) + 8))) + 1
    queries, keys = draw.randint(0, most), draw.randint(0, most)
    if draw.chance(0.3):
        queries, keys = draw.choice([1, 1, 2, 5]), draw.randint(0, min(most**2, 3000))
    elif draw.chance(0.5):
        keys = queries
    dtype, rng = draw.choice(_DTYPES), np.random.default_rng(draw.getrandbits(32))
    by_query, by_key = (batch, key_heads * group, queries), (batch, key_heads, keys)
    shapes = [(*by_query, features[0]), *[(*by_key, x) for x in features], (*by_query, features[1])]
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    options = _options(draw, *by_query, keys)
    draw.note(shapes=shapes, dtype=dtype, options=options)
    return arrays, options


def taint(draw, arrays, options):
    """Puts NaN in some tokens. Returns the queries, and the keys, whose results it may reach."""
    q, k, v, upstream = arrays
    sees, group = visibility(q.shape, k.shape, **options), q.shape[1] // k.shape[1]
    queries, keys = np.zeros(q.shape[:3], bool), np.zeros(k.shape[:3], bool)
    for tokens, targets in ((queries, [q, upstream]), (keys, [k, v])):
        if tokens.size and draw.chance(0.15):
            tokens.flat[draw.randrange(tokens.size)] = True
            draw.choice(targets)[tokens] = draw.choice([np.nan, np.inf])
    draw.note(tainted=[np.argwhere(x).tolist() for x in (queries, keys)])
    queries = (queries & sees.any(3)) | (sees & keys.repeat(group, 1)[:, :, None]).any(3)
    met = (sees & queries[..., None]).any(2)
    return queries, met.reshape(*k.shape[:2], group, k.shape[2]).any(2)


def _assert_close(found, expected, tainted, dtype, terms=1):
    assert found.shape == expected.shape
    assert found.dtype == dtype
    found, expected = wide(found)[~tainted], expected[~tainted]
    error = float(ml_dtypes.finfo(dtype).eps) * (2 if dtype.itemsize == 2 else 40) * terms
    np.testing.assert_allclose(found, expected, 0, error * abs(expected).max(initial=1), False)


def forward(draw):
    arrays, options = problem(draw)
    expected = reference(*arrays[:3], **options)
    tainted, _ = taint(draw, arrays, options)
    placed = [draw.placed(x) if draw.chance(0.6) else x for x in arrays[:3]]
    if "key_mask" in options:
        options["key_mask"] = draw.placed(options["key_mask"])
    draw.note(placed=placed)
    result = tm.attention(*placed, **options)
    _assert_close(result, expected, tainted, arrays[0].dtype)
    tm.set_num_threads(draw.choice([1, 2, 5]))
    assert bits(tm.attention(*placed, **options)) == bits(result), "the bits depend on the threads"


def backward(draw):
    import torch

    import tilemul.torch as tt

    def as_tensor(array):
        order = draw.choice([(0, 1, 2, 3), (0, 2, 1, 3), draw.shuffled(range(4))])
        stored = torch.tensor(wide(array).transpose(order).copy()).to(getattr(torch, dtype.name))
        return stored.permute(*np.argsort(order).tolist())

    arrays, options = problem(draw)
    dtype, expected = arrays[0].dtype, reference(*arrays, **options)
    queries, keys = taint(draw, arrays, options)
    if "key_mask" in options:
        options["key_mask"] = torch.tensor(options["key_mask"])
    *inputs, upstream = map(as_tensor, arrays)
    before, found = torch.get_num_threads(), []
    try:
        for threads in draw.sample([1, 2, 5], 2):
            torch.set_num_threads(threads)
            result = tt.attention(*[x.requires_grad_() for x in inputs], **options)
            tensors = result.detach(), *torch.autograd.grad(result, inputs, upstream)
            found.append([x.double().numpy().astype(dtype) for x in tensors])
    finally:
        torch.set_num_threads(before)
    for x, y, right, tainted in zip(*found, expected, [queries, queries, keys, keys], strict=True):
        _assert_close(x, right, tainted, dtype, terms=4)
        assert bits(x) == bits(y), "the bits depend on the threads"
